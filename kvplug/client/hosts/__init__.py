"""Lookups for an engine whose ranks use several servers. The connector carries their messages."""
