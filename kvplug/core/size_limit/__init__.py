"""Adds a size limit and eviction to a plugin's backing tier, if its store has none."""

from kvplug.core.size_limit.limit import SizeLimit
from kvplug.core.size_limit.listed import ListedTier, ListedValue

__all__ = ["ListedTier", "ListedValue", "SizeLimit"]
