import math
import mmap

import torch

import kvplug
from kvplug.client.copiers.native import CudaCopier
from kvplug.testing import MockEngine

PIECE = 64 * 1024
# A copier's `kernel_below` and `strided_from`.
DMA, KERNEL, STRIDED = (0, math.inf), (math.inf, math.inf), (0, None)


def noise(gpu, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 256, shape, dtype=torch.uint8, generator=generator).to(gpu.device)


def host_memory(gpu, size, pinned=True, piece=PIECE):
    memory = kvplug.HostMemory(mmap.mmap(-1, size), piece)
    while pinned and memory.pinned_bytes < size:
        memory.pin_next_piece(gpu.device.index)
    return memory


class _AlwaysStrided(CudaCopier):
    def execute(self, copy, plan, memory, chunks):
        self._executors[copy.to_host].run_dma(plan, copy.fence.cuda_event, True)


def copier(gpu, method, **config):
    made = (_AlwaysStrided if method is STRIDED else CudaCopier)(
        gpu.device, kvplug.CopyConfig(kernel_blocks=2, **config)
    )
    made.kernel_below, made.strided_from = method
    return made


def engine(gpu, cache, **options):
    with torch.device(gpu.home):
        return MockEngine(cache, blocks=64, **options)
