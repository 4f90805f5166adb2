"""The interface of a copier, which moves bytes between one device's blocks and host memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from kvplug._native import HostMemory, LayerProgress, Plan, checksum
from kvplug.client.copiers.staging import Buffer
from kvplug.client.paged import PagedKV, check_in_place, layer_order, native_memory
from kvplug.client.tracing import begin_range

Extents: TypeAlias = Sequence[Sequence[tuple[int, int]]]


class Copier(ABC):
    """Copies to and from one device. Several threads may use it at once."""

    queues_copies = False
    """Whether the device queues its copies. If so, the next transfer should be queued before this one has ended."""

    @abstractmethod
    def fence(self) -> Any:
        """Marks the work that the engine has queued so far, which a copy must follow. Called on the engine's thread."""

    @abstractmethod
    def execute(self, copy: "Copy", plan: Plan, memory: HostMemory, chunks: Extents) -> None:
        """Runs the copy. When this returns or raises, the copy no longer touches the blocks or the host memory."""

    def layer_progress(self, layers: int) -> LayerProgress:
        """Returns the progress marker for one load by layer.

        If `execute` does not advance the marker, the engine waits for the whole load.
        """
        return LayerProgress()

    def make_engine_wait(self, progress: LayerProgress, layer: int) -> None:  # noqa: B027
        """Makes the work that the engine queues next wait for a layer's copy.

        Called on the engine's thread, once `progress` has reached that layer.
        """

    def try_memory(self, kv: PagedKV) -> None:  # noqa: B027
        """Tries a copy from the memory that an engine registers, and raises LayoutError if that fails.

        It writes nothing to the engine's memory.
        """

    def buffer(self, size: int, *, on_device: bool) -> Buffer:
        """Allocates a staging buffer: on the device if `on_device` is set and that is possible, else on the host."""
        return Buffer.on_host(size)

    def checksum(self, buffer: Buffer, length: int, *, to_host: bool) -> int:
        assert buffer.view is not None
        return checksum([buffer.view[:length]])

    def close(self) -> None:  # noqa: B027
        """Frees the copier's resources. The caller has made sure that no copy is running."""


@dataclass(frozen=True)
class Copy:
    """The `BlockCopy` that a tier's mover is given."""

    copier: Copier
    kv: PagedKV
    blocks: list[int]
    to_host: bool
    fence: Any
    progress: LayerProgress | None = None
    """Set for a load by layer."""

    def run(self, memory: Any, chunks: Extents) -> None:
        check_in_place(self.kv)
        end_range = begin_range("copy out" if self.to_host else "copy in")
        try:
            plan = Plan(native_memory(self.kv), self.blocks, memory, chunks, self.to_host)
            if self.progress:
                plan.order_by_layer(layer_order(self.kv).parts)
            self.copier.execute(self, plan, memory, chunks)
        finally:
            end_range()
