"""Eviction for a plugin's backing tier whose store has none of its own."""

from kvplug.core.size_limit.limit import SizeLimit
from kvplug.core.size_limit.listed import ListedTier, ListedValue

__all__ = ["ListedTier", "ListedValue", "SizeLimit"]
