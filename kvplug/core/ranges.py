"""Block lists as they travel between processes."""

from collections.abc import Iterable
from typing import TypeAlias

from kvplug.core.errors import InputError

MAX_BLOCKS = 2**24

Ranges: TypeAlias = list[tuple[int | None, int]]
"""Runs of consecutive block ids, each a first id and a count. A first id of None is a run of absent blocks."""


def to_ranges(blocks: Iterable[int | None]) -> Ranges:
    ranges: Ranges = []
    for block in blocks:
        first, count = ranges[-1] if ranges else (None, 0)
        if count and block == (None if first is None else first + count):
            ranges[-1] = (first, count + 1)
        else:
            ranges.append((block, 1))
    return ranges


def from_ranges(ranges: Ranges) -> list[int | None]:
    if any(count < 1 for _, count in ranges) or sum(count for _, count in ranges) > MAX_BLOCKS:
        raise InputError(f"block ranges must have positive counts, and at most {MAX_BLOCKS} blocks in all")
    blocks: list[int | None] = []
    for first, count in ranges:
        blocks += [None] * count if first is None else range(first, first + count)
    return blocks
