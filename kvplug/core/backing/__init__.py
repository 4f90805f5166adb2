"""Runs the backing tiers: brings chunks from them into the pool, and writes the pool's chunks to them."""
