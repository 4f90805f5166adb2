"""For adapters that reuse documents at any position of a prompt. It needs torch; docs/segments.md has the method."""

from kvplug.segments.ranges import checked_segments, gaps, marked_segments, part_to_load
from kvplug.segments.rotation import Rotation, find_rotations, probe_starts
from kvplug.segments.store import Batch, Piece, SegmentStore

__all__ = [
    "Batch",
    "Piece",
    "Rotation",
    "SegmentStore",
    "checked_segments",
    "find_rotations",
    "gaps",
    "marked_segments",
    "part_to_load",
    "probe_starts",
]
