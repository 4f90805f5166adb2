"""The pool, in host memory."""

import os
import re
import struct
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from fractions import Fraction
from itertools import starmap

import msgspec

import kvplug
from kvplug import forks
from kvplug._native import create_sealed_memory
from kvplug.builtin.cpu import numa
from kvplug.builtin.cpu.allocator import Allocator, Extent
from kvplug.builtin.cpu.mapping import PoolMapping
from kvplug.builtin.cpu.pinning import Pinner
from kvplug.memory import memory_limit

# Chunks start on page boundaries, as direct I/O needs.
_ALIGNMENT = 4096
_EXTENT = struct.Struct("<QQ")


class _PoolSize(kvplug.Size):
    """A size, or a percentage of the memory that the process may use."""

    @classmethod
    def parse(cls, value: object) -> kvplug.Size:
        if not (isinstance(value, str) and "%" in value):
            return super().parse(value)
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", value.strip())
        if match is None or not 0 < Fraction(match[1]) <= 100:
            raise ValueError(f"{value!r} is not a share of memory; give one above 0 and up to 100, like '40%'")
        return cls(Fraction(match[1]) * memory_limit() / 100)


class Options(msgspec.Struct, frozen=True):
    size: _PoolSize = _PoolSize(1024**3)
    prefault: bool = True
    numa_nodes: tuple[int, ...] = ()


def _extents(location: kvplug.Location) -> list[Extent]:
    return list(_EXTENT.iter_unpack(location))


class CpuTier(kvplug.PoolTier):
    """The pool is a memfd: /dev/shm's size does not limit it, and it cannot outlive the processes that map it."""

    def __init__(self, options: Options) -> None:
        size = kvplug.format_size(options.size)
        if options.size < _ALIGNMENT:
            raise kvplug.ConfigError(f"a size of {size} holds nothing; give a unit, as in '8GiB'")
        if options.size > (limit := memory_limit()):
            raise kvplug.ConfigError(f"a size of {size} exceeds the memory limit of {kvplug.format_size(limit)}")
        self._capacity = options.size - options.size % _ALIGNMENT
        self._allocator = Allocator(self._capacity)
        with ExitStack() as cleanup:
            self._descriptor = create_sealed_memory("kvplug-pool", self._capacity)
            cleanup.callback(os.close, self._descriptor)
            forks.close_in_children(self._descriptor)
            cleanup.callback(forks.forget, self._descriptor)
            self._mapping = PoolMapping(self._descriptor)
            cleanup.callback(self._mapping.close)
            numa.place(self._mapping.memory, options.numa_nodes)
            if options.prefault:
                self._mapping.fault_in(allocate=True)
            self._cleanup = cleanup.pop_all()

    @property
    def capacity(self) -> int:
        return self._capacity

    def footprint(self, size: int) -> int:
        return size + -size % _ALIGNMENT

    def allocate(self, footprint: int) -> kvplug.Location:
        return b"".join(starmap(_EXTENT.pack, self._allocator.allocate(footprint)))

    def footprint_of(self, location: kvplug.Location) -> int:
        return sum(length for _, length in _extents(location))

    def free(self, location: kvplug.Location) -> None:
        self._allocator.free(_extents(location))

    def mover(self) -> kvplug.Mover:
        return _PoolMover(self._mapping)

    def share(self) -> list[int]:
        return [self._descriptor]

    def buffers(self, location: kvplug.Location, size: int) -> kvplug.Buffers:
        pool, pieces = self.memory(), []
        for offset, length in _extents(location):
            pieces.append(pool[offset : offset + min(length, size)])
            size -= len(pieces[-1])
        return pieces

    def memory(self) -> memoryview:
        return memoryview(self._mapping.memory.buffer)

    def memory_descriptor(self) -> int:
        return self._descriptor

    def details(self) -> dict[str, int]:
        return {"faulted_in_bytes": self._mapping.faulted_bytes, "gpu_pinned_bytes": self._mapping.memory.pinned_bytes}

    def close(self) -> None:
        self._cleanup.close()


class _PoolMover(kvplug.Mover):
    def __init__(self, mapping: PoolMapping) -> None:
        self._mapping = mapping
        self._pinner: Pinner | None = None
        self._preparing = threading.Lock()

    def prepare(self, device: str) -> None:
        self._mapping.fault_in(allocate=False)

    def pin(self, device: int, context: kvplug.PinningContext) -> None:
        # Once pinned, memory is pinned for every GPU.
        with self._preparing:
            self._pinner = self._pinner or Pinner(self._mapping, device, context)

    def close(self) -> None:
        if self._pinner:
            self._pinner.close()

    def move(self, copy: kvplug.BlockCopy, locations: Sequence[kvplug.Location]) -> None:
        copy.run(self._mapping.memory, [_extents(location) for location in locations])


class _AttachedMover(_PoolMover):
    def close(self) -> None:
        super().close()
        self._mapping.close()


def attach(descriptors: list[int]) -> kvplug.Mover:
    (descriptor,) = descriptors
    return _AttachedMover(PoolMapping(descriptor))
