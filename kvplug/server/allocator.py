"""Keeps the server's resident memory close to what it uses."""

import ctypes
import os

_M_ARENA_MAX = -8


def use_one_malloc_arena() -> None:
    """Call it before the tiers start their threads.

    glibc spreads threads over up to eight arenas for each core, and each arena keeps the memory of its own busiest
    moment. With the tiers' many threads, that adds up for hours. They mostly allocate while they hold the GIL, so they
    hardly compete for a single arena.
    """
    if "MALLOC_ARENA_MAX" not in os.environ and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)
