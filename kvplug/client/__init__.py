"""The front door, and the copies behind it."""
