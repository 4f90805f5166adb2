"""Baselines: the fastest that this machine does each kind of work without kvplug."""

import ctypes
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

_BESIDE_SECONDS = 0.3


class Limit(NamedTuple):
    name: str
    store: Callable[[], object]
    retrieve: Callable[[], object]
    before_store: Callable[[], object] = lambda: None


def memory_limit(device: torch.device, size: int) -> Limit:
    theirs = torch.ones(size, dtype=torch.uint8, device=device)
    host = torch.ones(size, dtype=torch.uint8, pin_memory=device.type == "cuda")

    def copy(target: torch.Tensor, source: torch.Tensor) -> None:
        if device.type == "cpu":
            ctypes.memmove(target.data_ptr(), source.data_ptr(), size)
        else:
            target.copy_(source)

    name = "memcpy" if device.type == "cpu" else "one pinned copy"
    return Limit(name, lambda: copy(host, theirs), lambda: copy(theirs, host))


@contextmanager
def file_limit(folder: str, chunks: int, chunk_bytes: int, threads: int) -> Iterator[Limit]:
    """Reads and writes one file for each chunk, with direct I/O where the file system allows it."""
    data = memoryview(mmap.mmap(-1, chunks * chunk_bytes))
    for at in range(0, len(data), chunk_bytes):
        data[at : at + chunk_bytes] = os.urandom(4096) * (chunk_bytes // 4096)

    def move(number: int, writing: bool) -> None:
        path, flags = f"{scratch}/{number}", os.O_WRONLY | os.O_CREAT if writing else os.O_RDONLY
        try:
            descriptor = os.open(path, flags | os.O_DIRECT, 0o600)
        except OSError:
            descriptor = os.open(path, flags, 0o600)
        (os.writev if writing else os.readv)(descriptor, [data[number * chunk_bytes :][:chunk_bytes]])
        os.close(descriptor)

    def remove() -> None:
        for number in range(chunks):
            with suppress(FileNotFoundError):
                os.unlink(f"{scratch}/{number}")

    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(threads) as pool:
        yield Limit(
            "plain files",
            lambda: list(pool.map(move, range(chunks), [True] * chunks)),
            lambda: list(pool.map(move, range(chunks), [False] * chunks)),
            remove,
        )


def beside_matmul(device: torch.device, copy: Callable[[], object]) -> tuple[float, float]:
    """How many times as long a matmul takes beside the copies, and the seconds that each copy then takes.

    The copies' fences go on another stream, or they would wait for the matmuls.
    """
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device=device)
    # A CUDA graph, as in an engine, so that Python's cost of a launch is not measured.
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        matrix @ matrix.T
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        for _ in range(50):
            matrix @ matrix.T

    def seconds_each(going_on: Callable[[int], bool]) -> float:
        count, began = 0, time.perf_counter()
        with torch.cuda.stream(stream):
            while not count or going_on(count):
                graph.replay()
                stream.synchronize()
                count += 1
        return (time.perf_counter() - began) / count

    def copy_for_a_while() -> float:
        count, began = 0, time.perf_counter()
        while time.perf_counter() - began < _BESIDE_SECONDS:
            copy()
            count += 1
        return (time.perf_counter() - began) / count

    # A GPU slows down as it nears its power limit, so it is warmed up, and timed alone both before and after.
    seconds_each(lambda count: count < 30)
    before = seconds_each(lambda count: count < 15)
    with ThreadPoolExecutor(1) as thread:
        copies = thread.submit(copy_for_a_while)
        beside = seconds_each(lambda _: not copies.done())
    after = seconds_each(lambda count: count < 15)
    return 2 * beside / (before + after), copies.result()
