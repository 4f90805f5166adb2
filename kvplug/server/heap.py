"""Sets up `malloc` and the garbage collector for a process that runs for months and must not pause."""

import ctypes
import gc
import os

_M_ARENA_MAX = -8
# More objects than a large job has at once. Python's default is 700 or 2,000.
_NEW_OBJECTS_BEFORE_A_COLLECTION = 20_000


def use_one_malloc_arena() -> None:
    """Call it before the tiers start their threads.

    glibc spreads threads over up to eight arenas for each core, and each arena keeps the memory of its own busiest
    moment. With the tiers' many threads, that adds up for hours. They mostly allocate while they hold the GIL, so they
    hardly compete for a single arena.
    """
    is_chosen = "MALLOC_ARENA_MAX" in os.environ or "arena_max" in os.environ.get("GLIBC_TUNABLES", "")
    if not is_chosen and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)


def keep_collections_short_and_rare() -> None:
    """Call it once the service exists. Every client waits while the garbage collector runs.

    What exists now is never looked at again, such as the modules and the eviction policy's table of all chunks. And the
    temporary objects of a large job start no collection, which in turn would lead to full ones.
    """
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS_BEFORE_A_COLLECTION)
