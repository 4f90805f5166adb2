"""Measures a process's memory and descriptors, and judges whether they stay level."""

import ctypes
import gc
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

# Connections to Valkey come and go with the load, so they are counted apart. Each has a thread and nine descriptors.
DESCRIPTORS_A_CONNECTION = 9


class Usage(NamedTuple):
    objects: int
    """Python's live allocations."""
    heap_bytes: int
    """What `malloc` has given out, which includes Python's larger objects."""
    resident_bytes: int
    """Private memory. It includes what the allocators have got back and keep."""
    descriptors: int
    threads: int
    valkey_connections: int

    def __str__(self):
        return (
            f"{self.objects:,.0f} objects, {self.heap_bytes / 2**20:.1f} MiB of heap, "
            f"{self.resident_bytes / 2**20:.1f} MiB resident, {self.descriptors:g} descriptors, {self.threads:g} threads"
        )


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in [
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        ]
    )


_mallinfo2 = ctypes.CDLL(None).mallinfo2
_mallinfo2.restype = _MallocInfo


def measure_this_process():
    resident = 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    gc.collect()
    heap, threads, connections = _mallinfo2(), os.listdir("/proc/self/task"), 0
    for thread in threads:
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:  # it may have just ended
            connections += name.read().startswith("Valkey-GLIDE")
    descriptors = len(os.listdir("/proc/self/fd")) - DESCRIPTORS_A_CONNECTION * connections
    return Usage(
        sys.getallocatedblocks(), heap.uordblks + heap.hblkhd, resident, descriptors, len(threads), connections
    )


def early_and_late(samples):
    """The medians of the first third and of the last."""
    third = max(len(samples) // 3, 1)
    return [Usage(*map(median, zip(*part, strict=True))) for part in (samples[:third], samples[-third:])]
