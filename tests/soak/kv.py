"""KV whose every byte can be checked, and which says when it was computed.

A block begins with that time. Its other bytes are a function of the time, the block's position and its owner. So a
check needs no copy of what was stored, and it also notices a chunk that should have been erased or should have expired.
"""

import hashlib
import time
from typing import NamedTuple

import numpy as np

_MICROSECONDS = 1e6


class Cutoffs(NamedTuple):
    """No KV that was computed before these times may be served to a request. They are read before its lookup."""

    erased: float = 0
    expired: float = 0


def seed_of(*owner):
    """It shares no code with the product's keys, so a hole in those shows."""
    return np.uint64(int.from_bytes(hashlib.blake2b(ascii(owner).encode(), digest_size=8).digest(), "little"))


def compute(seeds, positions, block_bytes):
    """Bytes, as [block, byte]."""
    return _blocks(seeds, positions, np.full(len(positions), time.time() * _MICROSECONDS, np.uint64), block_bytes)


def check(found, seeds, positions, cutoffs, what):
    times = found.view(np.uint64)[:, 0]
    wrong = (found != _blocks(seeds, positions, times, found.shape[1])).any(axis=1)
    assert not wrong.any(), f"wrong bytes were delivered in blocks {positions[wrong]} of {what}"
    oldest = times.min() / _MICROSECONDS
    assert oldest >= cutoffs.erased, f"an erased chunk was served: {what}, computed at {oldest}; {cutoffs}"
    assert oldest >= cutoffs.expired, f"an expired chunk was served: {what}, computed at {oldest}; {cutoffs}"


def _blocks(seeds, positions, times, block_bytes):
    starts = _mix(_mix(seeds + positions.astype(np.uint64)) + times)
    words = _mix(starts[:, None] + np.arange(block_bytes // 8, dtype=np.uint64))
    words[:, 0] = times
    return words.view(np.uint8)


def _mix(words):
    """Different numbers stay different, and near ones end far apart."""
    words = words * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))
