"""What runs on a tier's threads: its methods, with chunks sealed on the way out and verified on the way in."""

import mmap
import operator
from collections.abc import Sequence
from typing import Any

from kvplug.core.envelope import HEADER_BYTES, DamagedError, seal, verify
from kvplug.core.tiers import BackingTier, Buffers


def contains(tier: BackingTier, keys: Sequence[bytes]) -> list[bool]:
    return [bool(flag) for flag in _one_each(tier.contains(list(keys)), keys)]


def read(tier: BackingTier, keys: Sequence[bytes], chunks: Sequence[Buffers]) -> list[bool | DamagedError]:
    """For each key: True if its chunk arrived, False if it is absent, or what is wrong with it."""
    headers = _headers(len(keys))
    lengths = tier.read(list(keys), [[header, *chunk] for header, chunk in zip(headers, chunks, strict=True)])
    results: list[bool | DamagedError] = []
    for key, header, chunk, length in zip(keys, headers, chunks, _one_each(lengths, keys), strict=True):
        try:
            if length is not None:
                verify(header, key, chunk, operator.index(length))
            results.append(length is not None)
        except DamagedError as error:
            results.append(error.with_traceback(None))
    return results


def write(tier: BackingTier, chunks: dict[bytes, Buffers], distrusted: set[bytes]) -> dict[bytes, bool]:
    """Writes what the tier lacks or holds damaged, and says for each of those keys whether that worked."""
    present = contains(tier, list(chunks))
    keys = [key for key, found in zip(chunks, present, strict=True) if not found or key in distrusted]
    if not keys:
        return {}
    values = []
    for key, header in zip(keys, _headers(len(keys)), strict=True):
        seal(header, key, chunks[key])
        values.append([piece.toreadonly() for piece in (header, *chunks[key])])
    return dict(zip(keys, map(bool, _one_each(tier.write(list(keys), values), keys)), strict=True))


def _headers(count: int) -> list[memoryview]:
    """Page-aligned, like the pool's chunks, for direct I/O."""
    memory = memoryview(mmap.mmap(-1, count * HEADER_BYTES, mmap.MAP_PRIVATE))
    return [memory[at : at + HEADER_BYTES] for at in range(0, len(memory), HEADER_BYTES)]


def _one_each(answers: Any, keys: Sequence[bytes]) -> list[Any]:
    if len(listed := list(answers)) != len(keys):
        raise ValueError(f"it gave {len(listed)} answers for {len(keys)} keys")
    return listed
