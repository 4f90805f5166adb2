"""Before a copier is trusted on an accelerator, a pattern makes a round trip through it."""

import logging
import math
import mmap

import torch

from kvplug._native import SKIP_BLOCK, HostMemory
from kvplug.client.copiers.base import Copier, Copy
from kvplug.client.copiers.native import CudaCopier
from kvplug.client.paged import PagedKV

log = logging.getLogger("kvplug")

_PIECE_BYTES = 64 * 1024
# One for each width of the kernel's accesses. Two blocks of them cross from one pinned piece into the next.
_RUN_BYTES = (40 * 1024, 1028, 37)
_BLOCKS = 6
_SOURCES, _DESTINATIONS = [4, 1], [SKIP_BLOCK, 2]


def host_memory() -> HostMemory:
    return HostMemory(mmap.mmap(-1, 2 * _PIECE_BYTES), _PIECE_BYTES)


def tested_cuda_copier(copier: CudaCopier, device: torch.device) -> CudaCopier:
    """Raises unless both executors pass."""
    memory, kernel_below = host_memory(), copier.kernel_below
    try:
        _pin(memory, device)
    except RuntimeError as error:
        log.warning("host memory cannot be pinned for %s, so copies will be slower: %s", device, error)
        kernel_below = 0
    for forced in (0, math.inf) if kernel_below else (0,):
        copier.kernel_below = forced
        round_trip(copier, device, memory)
    copier.kernel_below = kernel_below
    return copier


def round_trip(copier: Copier, device: torch.device, memory: HostMemory) -> None:
    """Checks the bytes half-way too: two equal mistakes would cancel, and poison the pool for other readers."""
    generator = torch.Generator().manual_seed(0)
    patterns = [
        torch.randint(256, (_BLOCKS, length), dtype=torch.uint8, generator=generator, device="cpu")
        for length in _RUN_BYTES
    ]
    tensors = [pattern.to(device, copy=True) for pattern in patterns]
    kv = PagedKV(tensors, block_size=1)
    expected = torch.cat([pattern[_SOURCES].flatten() for pattern in patterns])
    host = torch.frombuffer(memory.buffer, dtype=torch.uint8).zero_()

    Copy(copier, kv, _SOURCES, True, copier.fence()).run(memory, [[(0, len(expected))]])
    if not torch.equal(host[: len(expected)], expected) or host[len(expected) :].any():
        raise RuntimeError("a pattern reached host memory changed")

    Copy(copier, kv, _DESTINATIONS, False, copier.fence()).run(memory, [[(0, len(expected))]])
    for pattern, tensor in zip(patterns, tensors, strict=True):
        pattern[_DESTINATIONS[1]] = pattern[_SOURCES[1]]
        if not torch.equal(tensor.cpu(), pattern):
            raise RuntimeError("a pattern came back from host memory changed")


def _pin(memory: HostMemory, device: torch.device) -> None:
    while memory.pinned_bytes < memory.size:
        memory.pin_next_piece(device.index)
