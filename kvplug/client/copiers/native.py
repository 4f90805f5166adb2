"""The copiers that use the C++ extension, for CPUs and for CUDA."""

import logging
import math
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from kvplug import _native
from kvplug.client.copiers.base import Copier, Copy, Extents
from kvplug.client.copiers.staging import Buffer
from kvplug.client.copy_queue import LOAD_THREADS, STORE_THREADS
from kvplug.client.paged import PagedKV
from kvplug.config import CopyConfig

if TYPE_CHECKING:
    import torch

log = logging.getLogger("kvplug")

# An engine on a CPU needs its cores too.
_MAX_DEFAULT_THREADS = 4
_DEVICE_PAGE_BYTES = 64 * 1024
# Each strided copy is a separate driver call, which takes about as long as copying this many bytes.
_MIN_STRIDED_BYTES = 256 * 1024


class CpuCopier(Copier):
    def __init__(self, threads: int | None) -> None:
        self._threads = threads or min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_THREADS)
        self._instruction_set = _native.instruction_sets()[0]
        self._schedulers = {to_host: _native.SliceScheduler() for to_host in (False, True)}

    def fence(self) -> None:
        return None

    def execute(self, copy: Copy, plan: _native.Plan, memory: _native.HostMemory, chunks: Extents) -> None:
        # The engine is blocked on a load by layer, so such a load does not take turns with other loads.
        scheduler = None if copy.progress else self._schedulers[copy.to_host]
        plan.run_on_cpu(self._threads, self._instruction_set, scheduler, copy.progress)


class CudaCopier(Copier):
    """Copies by DMA when the pieces are large, since DMA takes no SM from the engine.

    Small pieces are copied by a kernel on a few SMs.
    """

    queues_copies = True

    def __init__(self, device: "torch.device", config: CopyConfig) -> None:
        self.kernel_below: float = config.kernel_below
        self.strided_from: float = _MIN_STRIDED_BYTES if config.strided_dma else math.inf
        self.can_checksum = True
        self._kernel_blocks = config.kernel_blocks
        self._device = device
        # A stream each way, so that loads and stores overlap.
        self._executors = {
            to_host: _native.GpuExecutor(device.index, max_runs, config.batched_dma)
            for to_host, max_runs in ((False, LOAD_THREADS), (True, STORE_THREADS))
        }
        self._layer_executor = _native.GpuExecutor(device.index, 1, config.batched_dma)

    def fence(self) -> "torch.cuda.Event":
        import torch

        # Blocking, so that the thread which waits for it sleeps.
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def execute(self, copy: Copy, plan: _native.Plan, memory: _native.HostMemory, chunks: Extents) -> None:
        executor = self._layer_executor if copy.progress else self._executors[copy.to_host]
        method = self.method_for(plan)
        if method == "a kernel":
            executor.run_kernel(plan, copy.fence.cuda_event, self._kernel_blocks, copy.progress)
        else:
            executor.run_dma(plan, copy.fence.cuda_event, method == "strided DMA", copy.progress)
        if method == "strided DMA" and self.method_for(plan) != method:
            log.warning("the driver refuses strided copies of this KV, so they are made by %s", self.method_for(plan))

    def layer_progress(self, layers: int) -> _native.LayerProgress:
        return _native.LayerEvents(self._device.index, layers)

    def make_engine_wait(self, progress: _native.LayerProgress, layer: int) -> None:
        import torch

        assert isinstance(progress, _native.LayerEvents)
        progress.hold_stream(layer, torch.cuda.current_stream(self._device).cuda_stream)

    def method_for(self, plan: _native.Plan) -> Literal["strided DMA", "DMA", "a kernel"]:
        fragment_bytes = plan.mean_fragment_bytes
        if fragment_bytes < self.strided_from <= plan.mean_strided_bytes:
            return "strided DMA"
        return "DMA" if fragment_bytes >= self.kernel_below else "a kernel"

    def try_memory(self, kv: PagedKV) -> None:
        from kvplug.client.copiers import selftest

        plan = selftest.read_first_block(self, kv)
        log.info("scattered blocks of this KV on %s are copied by %s", self._device, self.method_for(plan))

    def buffer(self, size: int, *, on_device: bool) -> Buffer:
        if on_device and self.can_checksum:
            try:
                # cuFile registers whole GPU pages.
                return Buffer(_native.DeviceMemory(self._device.index, size + -size % _DEVICE_PAGE_BYTES))
            except RuntimeError as error:
                log.warning("%s has no room for a staging buffer, so host memory serves: %s", self._device, error)
        buffer = Buffer.on_host(size)
        assert isinstance(buffer.memory, _native.HostMemory)
        with suppress(RuntimeError):  # without pinning, copies are only slower
            buffer.memory.pin_next_piece(self._device.index)
        return buffer

    def checksum(self, buffer: Buffer, length: int, *, to_host: bool) -> int:
        if isinstance(buffer.memory, _native.HostMemory):
            return super().checksum(buffer, length, to_host=to_host)
        return self._executors[to_host].checksum(buffer.memory, length, self._kernel_blocks)

    def close(self) -> None:
        for executor in (*self._executors.values(), self._layer_executor):
            executor.close()
