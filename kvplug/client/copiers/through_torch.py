"""Copies on any device that torch drives. The bytes are ordered as the extension orders them."""

from typing import Any

import torch

from kvplug._native import SKIP_BLOCK, HostMemory, Plan
from kvplug.client.copiers.base import Copier, Copy, Extents
from kvplug.client.paged import PagedKV, runs_of


class TorchCopier(Copier):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._runtime = torch.get_device_module(device)
        # Without streams, as on a CPU, torch's calls finish before they return.
        self._stream = None if device.type == "cpu" else self._runtime.Stream(device)

    def fence(self) -> Any:
        return None if self._stream is None else self._runtime.current_stream(self._device).record_event()

    def execute(self, copy: Copy, plan: Plan, memory: HostMemory, chunks: Extents) -> None:
        if self._stream is None:
            self._copy(copy, memory, chunks)
            return
        with self._runtime.device(self._device), self._runtime.stream(self._stream):
            try:
                self._stream.wait_event(copy.fence)
                self._copy(copy, memory, chunks)
            finally:
                self._stream.synchronize()

    def _copy(self, copy: Copy, memory: HostMemory, chunks: Extents) -> None:
        host = torch.frombuffer(memory.buffer, dtype=torch.uint8)
        regions = regions_as_bytes(copy.kv)
        width = len(copy.blocks) // len(chunks)
        # A chunk at a time, which bounds the device memory that is borrowed from the engine.
        for index, extents in enumerate(chunks):
            blocks = copy.blocks[index * width : (index + 1) * width]
            pieces = _host_pieces(host, extents, width * copy.kv.layout.block_bytes)
            (self._save if copy.to_host else self._load)(regions, blocks, pieces)

    def _save(self, regions: list[torch.Tensor], blocks: list[int], pieces: list[torch.Tensor]) -> None:
        ids = torch.tensor(blocks, device=self._device)
        # Through unpinned memory: CUDA refuses one copy that spans two of the pool's pinned pieces.
        chunk = torch.cat([region[ids].flatten() for region in regions]).cpu()
        for piece, source in zip(pieces, chunk.split([len(piece) for piece in pieces]), strict=True):
            piece.copy_(source)

    def _load(self, regions: list[torch.Tensor], blocks: list[int], pieces: list[torch.Tensor]) -> None:
        wanted = [(slot, block) for slot, block in enumerate(blocks) if block != SKIP_BLOCK]
        slots, ids = torch.tensor(wanted, dtype=torch.long, device=self._device).reshape(-1, 2).unbind(1)
        chunk = torch.cat(pieces).to(self._device)
        sources = chunk.split([len(blocks) * region.shape[1] for region in regions])
        for region, source in zip(regions, sources, strict=True):
            region[ids] = source.view(len(blocks), -1)[slots]


def regions_as_bytes(kv: PagedKV) -> list[torch.Tensor]:
    """Returns each region as a tensor of bytes with a row for each block, since torch cannot index every dtype."""
    return [
        torch.empty(0, dtype=torch.uint8, device=kv.device).set_(storage, offset, (kv.block_count, length), (stride, 1))
        for storage, offset, stride, length in runs_of(kv)
    ]


def _host_pieces(host: torch.Tensor, extents: Any, size: int) -> list[torch.Tensor]:
    pieces = []
    for offset, length in extents:
        pieces.append(host[offset : offset + min(length, size)])
        size -= len(pieces[-1])
    return pieces
