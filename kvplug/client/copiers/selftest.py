"""Before a copier is trusted on an accelerator, a pattern makes a round trip through it."""

import logging
import math
import os
import random
from collections.abc import Callable
from contextlib import suppress

import torch

from kvplug._native import SKIP_BLOCK, HostMemory, Plan, checksum, create_sealed_memory, map_aligned
from kvplug.client.copiers.base import Copier, Copy
from kvplug.client.copiers.native import CudaCopier
from kvplug.client.copiers.through_torch import regions_as_bytes
from kvplug.client.paged import PagedKV, native_memory
from kvplug.core.errors import LayoutError
from kvplug.core.faults import Faults

log = logging.getLogger("kvplug")

_PIECE_BYTES = 64 * 1024
# One length for each access width of the kernel. Two such blocks cross from one pinned piece into the next.
_RUN_BYTES = (40 * 1024, 1028, 37)
# Evenly spaced layers, for strided copies.
_LAYERS, _LAYER_RUN_BYTES = 3, 2048
_OFFSET = 4096
_BLOCKS = 6
_SOURCES, _DESTINATIONS = [4, 1], [SKIP_BLOCK, 2]


def host_memory(size: int = 2 * _PIECE_BYTES, piece_bytes: int = _PIECE_BYTES) -> HostMemory:
    """Allocates host memory of the same kind as the pool."""
    descriptor = create_sealed_memory("kvplug-self-test", size)
    try:
        return HostMemory(map_aligned(descriptor, size), piece_bytes)
    finally:
        os.close(descriptor)


def tested_cuda_copier(copier: CudaCopier, device: torch.device, faults: Faults) -> CudaCopier:
    """Tests each copy method, and turns off those that fail. Raises if plain DMA fails, since there is no other."""
    memory, kernel_below, strided_from = host_memory(), copier.kernel_below, copier.strided_from
    copier.kernel_below, copier.strided_from = 0, math.inf
    # The first requests meet a pool that is not pinned, or only partly.
    round_trip(copier, device, memory)
    copier.can_checksum = _passes(
        lambda: _staged_round_trip(copier, device), f"staging on {device} (host memory takes its place)", faults
    )
    for _ in range(memory.size // _PIECE_BYTES):
        try:
            memory.pin_next_piece(device.index)
        except RuntimeError as error:
            log.warning("host memory cannot be pinned for %s, so copies will be slower: %s", device, error)
            break
        round_trip(copier, device, memory)

    if strided_from < math.inf:
        copier.strided_from = _LAYERS * _LAYER_RUN_BYTES
        if not _passes(lambda: _layers_round_trip(copier, device, memory), f"strided DMA on {device}", faults):
            strided_from = math.inf
    copier.kernel_below, copier.strided_from = math.inf, math.inf
    name = f"the copy kernel on {device} (DMA takes its place)"
    if kernel_below and not _passes(lambda: round_trip(copier, device, memory), name, faults):
        kernel_below = 0
    copier.kernel_below, copier.strided_from = kernel_below, strided_from
    return copier


def read_first_block(copier: Copier, kv: PagedKV) -> Plan:
    """Copies the engine's first block to the host and checks it, so that a fault shows before the engine serves.

    The other self-tests use torch's memory, and an engine's may be different, as vLLM's growable cache is.
    """

    def through_torch() -> torch.Tensor:
        return torch.cat([region[0].cpu() for region in regions_as_bytes(kv)])

    size = kv.layout.block_bytes
    piece_bytes = size + -size % _PIECE_BYTES
    memory = host_memory(piece_bytes, piece_bytes)
    try:
        with suppress(RuntimeError):  # the self-test has already warned that pinning fails
            memory.pin_next_piece(kv.device.index)
        before = through_torch()
        Copy(copier, kv, [0], True, copier.fence()).run(memory, [[(0, size)]])
        copied = torch.frombuffer(memory.buffer, dtype=torch.uint8)[:size]
        # An engine that is already running may have written the block meanwhile.
        if not torch.equal(copied, before) and torch.equal(before, through_torch()):
            raise RuntimeError("its first block reached host memory changed")
        return Plan(native_memory(kv), [0], memory, [[(0, size)]], True)
    except RuntimeError as error:
        remedy = "try copy.strided_dma = false, copy.kernel_below = 0 or copy.batched_dma = false"
        raise LayoutError(f"kvplug cannot copy this KV on {kv.device} ({error}); {remedy}") from error
    finally:
        memory.unpin()


def round_trip(copier: Copier, device: torch.device, memory: HostMemory) -> None:
    patterns = [_noise(_BLOCKS, length) for length in _RUN_BYTES]
    _round_trip(copier, patterns, [pattern.to(device, copy=True) for pattern in patterns], memory)


def _layers_round_trip(copier: Copier, device: torch.device, memory: HostMemory) -> None:
    pattern = _noise(_LAYERS, _BLOCKS, _LAYER_RUN_BYTES)
    _round_trip(copier, list(pattern), list(pattern.to(device, copy=True)), memory)


def _passes(test: Callable[[], None], name: str, faults: Faults) -> bool:
    with faults.contained(f"the self-test of {name}"):
        test()
        return True
    return False


def _noise(*shape: int) -> torch.Tensor:
    return torch.randint(
        256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(shape[-1]), device="cpu"
    )


def _round_trip(copier: Copier, patterns: list[torch.Tensor], tensors: list[torch.Tensor], memory: HostMemory) -> None:
    """Copies patterns to the host and back.

    The bytes are checked on the host too: two equal mistakes would cancel out here, and still leave wrong bytes in the
    pool for other readers.
    """
    kv = PagedKV(tensors, block_size=1)
    expected = torch.cat([pattern[_SOURCES].flatten() for pattern in patterns])
    host = torch.frombuffer(memory.buffer, dtype=torch.uint8).zero_()

    Copy(copier, kv, _SOURCES, True, copier.fence()).run(memory, [[(_OFFSET, len(expected))]])
    if not torch.equal(host[_OFFSET:][: len(expected)], expected) or host.count_nonzero() != expected.count_nonzero():
        raise RuntimeError("a pattern reached host memory changed")

    Copy(copier, kv, _DESTINATIONS, False, copier.fence()).run(memory, [[(_OFFSET, len(expected))]])
    for pattern, tensor in zip(patterns, tensors, strict=True):
        pattern[_DESTINATIONS[1]] = pattern[_SOURCES[1]]
        if not torch.equal(tensor.cpu(), pattern):
            raise RuntimeError("a pattern came back from host memory changed")


def _staged_round_trip(copier: Copier, device: torch.device) -> None:
    pattern = random.Random(0).randbytes(_RUN_BYTES[0] + 37)
    tensor = torch.frombuffer(bytearray(pattern + bytes(len(pattern))), dtype=torch.uint8).view(2, -1).to(device)
    kv, buffer = PagedKV(tensor, block_size=1), copier.buffer(len(pattern), on_device=True)
    try:
        for block, to_host in enumerate((True, False)):
            Copy(copier, kv, [block], to_host, copier.fence()).run(buffer.memory, [[(0, len(pattern))]])
        if copier.checksum(buffer, len(pattern), to_host=False) != checksum([pattern]) or (tensor != tensor[0]).any():
            raise RuntimeError("a pattern or its checksum came back changed")
    finally:
        buffer.free()
