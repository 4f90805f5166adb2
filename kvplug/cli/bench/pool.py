"""Measures how long a pool takes to set up, and how much the set-up and copies delay an engine's kernel launches."""

import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cache

import torch

import kvplug
from kvplug._native import create_sealed_memory
from kvplug.builtin.cpu.mapping import PoolMapping
from kvplug.builtin.cpu.pinning import Pinner
from kvplug.cli.bench.report import Report, Step
from kvplug.cli.shapes import BLOCK_TOKENS, SHAPES
from kvplug.client.copiers import Copier, Copy, choose_copier
from kvplug.core.faults import Faults

_SHAPE = SHAPES["llama-3.1-70b-tp8"]
_CHUNK_BLOCKS, _MAX_CHUNKS = 16, 16
_STALL_SECONDS = 0.0005
# About 0.2 s.
_STEP_CYCLES = 400_000_000


def measure_pool(config: kvplug.CopyConfig, size: int, device: torch.device, report: Report) -> None:
    on_gpu = device.type == "cuda" and kvplug.with_cuda

    def step(name: str, nbytes: int, work: Callable[[], object]) -> None:
        report.steps.append(_beside_launches(name, nbytes, work, device) if on_gpu else _alone(name, nbytes, work))

    with _new_pool(size) as pool:
        step("faulting in, on one thread", size, lambda: _fault_in(pool, threads=1))
    with _new_pool(size) as pool:
        step("faulting in", size, lambda: _fault_in(pool, threads=None))
        if not on_gpu:
            return
        with closing(choose_copier(device, config, Faults())) as copier:
            copies, context = _Copies(copier, device, pool), _OneWorker(config.min_free_gpu_memory)
            copies.measure("not pinned", step)
            free, pinner = torch.cuda.mem_get_info(device)[0], Pinner(pool, device.index, context)
            try:
                step("pinning", size, context.wait_for_the_end)
                taken = free - torch.cuda.mem_get_info(device)[0]
                report.pinning_gpu_bytes_per_gib = taken * 1024**3 // max(pool.memory.pinned_bytes, 1)
                if context.state != "pinned":
                    report.notes.append("Pinning stopped before the pool's end; the log says why.")
                copies.measure("pinned", step)
            finally:
                step("unpinning", size, pinner.close)


class _OneWorker:
    """A `kvplug.PinningContext`."""

    def __init__(self, min_free_gpu_bytes: int) -> None:
        self.min_free_gpu_bytes = min_free_gpu_bytes
        self.state: kvplug.PinningState = "pinning"

    def report(self, device: str, pinned_bytes: int, state: kvplug.PinningState) -> None:
        self.state = state

    def count_workers(self, state: kvplug.PinningState | None = None) -> int:
        return 1

    def is_serving(self) -> bool:
        return True

    def wait_for_the_end(self) -> None:
        while self.state == "pinning":
            time.sleep(0.005)


class _Copies:
    def __init__(self, copier: Copier, device: torch.device, pool: PoolMapping) -> None:
        self._copier, self._device, self._pool = copier, device, pool
        chunk_bytes = _CHUNK_BLOCKS * _SHAPE.tensors * _SHAPE.fragment_bytes
        count = min(pool.memory.size // chunk_bytes, _MAX_CHUNKS)
        self._size, self._chunks = count * chunk_bytes, [[(n * chunk_bytes, chunk_bytes)] for n in range(count)]
        blocks = 2 * _MAX_CHUNKS * _CHUNK_BLOCKS
        layers = torch.ones(_SHAPE.tensors, blocks, _SHAPE.fragment_bytes, dtype=torch.uint8, device=device)
        self._kv = kvplug.PagedKV(layers.unbind(), BLOCK_TOKENS)
        self._blocks = random.Random(0).sample(range(blocks), count * _CHUNK_BLOCKS)

    def measure(self, state: str, step: Callable[[str, int, Callable[[], object]], None]) -> None:
        for to_host, name in (True, "store"), (False, "retrieve"):
            self._copy(to_host)()  # warms up
            step(f"{name}, {state}", self._size, self._copy(to_host))
            with torch.cuda.device(self._device):
                torch.cuda._sleep(_STEP_CYCLES)  # noqa: SLF001
            step(f"{name}, {state}, behind a long kernel", self._size, self._copy(to_host))

    def _copy(self, to_host: bool) -> Callable[[], None]:
        copy = Copy(self._copier, self._kv, self._blocks, to_host, self._copier.fence())
        return lambda: copy.run(self._pool.memory, self._chunks)


@contextmanager
def _new_pool(size: int) -> Iterator[PoolMapping]:
    with ExitStack() as cleanup:
        descriptor = create_sealed_memory("kvplug-bench", size)
        cleanup.callback(os.close, descriptor)
        yield cleanup.enter_context(closing(PoolMapping(descriptor)))


def _fault_in(pool: PoolMapping, threads: int | None) -> None:
    pool.fault_in(allocate=True, threads=threads)
    while pool.faulted_bytes < pool.memory.size and not pool.has_failed:
        time.sleep(0.005)


def _alone(name: str, size: int, work: Callable[[], object]) -> Step:
    began = time.perf_counter()
    work()
    seconds = time.perf_counter() - began
    return Step(name, seconds, size / seconds / 1e9)


@cache
def _launcher(device: torch.device) -> tuple[torch.cuda.Stream, torch.Tensor]:
    """Created only once. Otherwise its GPU memory would be counted as a cost of pinning."""
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        return stream, torch.zeros(1, device=device).add_(1)


def _beside_launches(name: str, size: int, work: Callable[[], object], device: torch.device) -> Step:
    launches: list[float] = []
    stream, counter = _launcher(device)
    with ThreadPoolExecutor(1) as thread, torch.cuda.stream(stream):
        done = thread.submit(_alone, name, size, work)
        while not (launches and done.done()):
            began = time.perf_counter()
            counter.add_(1)
            launches.append(time.perf_counter() - began)
            time.sleep(0.0002)
    step = done.result()
    stalled = sum(seconds for seconds in launches if seconds > _STALL_SECONDS)
    return Step(name, step.seconds, step.gb_per_second, max(launches), stalled / step.seconds)
