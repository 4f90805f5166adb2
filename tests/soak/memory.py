"""Measures a process's memory and descriptors.

Resident memory rises for many minutes without any leak: a process keeps the memory of its busiest moment.
So what is really in use is measured too, which even a short run can judge.
"""

import ctypes
import gc
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

# Connections to the stores come and go with the load, so they are counted apart.
DESCRIPTORS_FOR_VALKEY, DESCRIPTORS_FOR_MOONCAKE = 9, 2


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
    mooncake_connections: int

    def __str__(self):
        heap, resident = self.heap_bytes / 2**20, self.resident_bytes / 2**20
        memory = f"{self.objects:,} objects, {heap:.1f} MiB of heap, {resident:.1f} MiB resident"
        return f"{memory}, {self.descriptors} descriptors, {self.threads} threads"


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
    heap, objects = _mallinfo2(), sys.getallocatedblocks()
    threads = _describe("/proc/self/task", lambda path: Path(path, "comm").read_text())
    files = _describe("/proc/self/fd", os.readlink)
    valkey = sum(name.startswith("Valkey-GLIDE") for name in threads)
    mooncake = sum("mooncake-staging" in name for name in files)
    descriptors = len(files) - DESCRIPTORS_FOR_VALKEY * valkey - DESCRIPTORS_FOR_MOONCAKE * mooncake
    return Usage(objects, heap.uordblks + heap.hblkhd, resident, descriptors, len(threads), valkey, mooncake)


def _describe(folder, read):
    descriptions = []
    for name in os.listdir(folder):
        with suppress(OSError):  # it has just gone
            descriptions.append(read(f"{folder}/{name}"))
    return descriptions


def early_and_late(samples):
    """The medians of the first third and of the last."""
    third = max(len(samples) // 3, 1)
    return [Usage(*map(median, zip(*part, strict=True))) for part in (samples[:third], samples[-third:])]
