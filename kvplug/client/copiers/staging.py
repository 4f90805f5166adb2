"""A worker's own buffers, for chunks that do not pass through the pool."""

import mmap
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvplug._native import HostMemory

if TYPE_CHECKING:
    from kvplug._native import DeviceMemory


@dataclass(frozen=True, eq=False)
class Buffer:
    """A staging buffer in host or device memory. It implements `kvplug.Staging`."""

    memory: "HostMemory | DeviceMemory"

    @classmethod
    def on_host(cls, size: int) -> "Buffer":
        size += -size % mmap.PAGESIZE
        return cls(HostMemory(mmap.mmap(-1, size), size))

    @property
    def address(self) -> int:
        return self.memory.address

    @property
    def size(self) -> int:
        return self.memory.size

    @property
    def view(self) -> memoryview | None:
        return memoryview(self.memory.buffer) if isinstance(self.memory, HostMemory) else None

    def make_current(self) -> None:
        if not isinstance(self.memory, HostMemory):
            self.memory.make_current()

    def free(self) -> None:
        if isinstance(self.memory, HostMemory):
            self.memory.unpin()
        else:
            self.memory.free()
