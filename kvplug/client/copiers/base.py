"""What every copier does."""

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
    """Serves one device, from several threads."""

    queues_copies = False
    """Whether its device works through a queue, which the next transfer should join before this one has ended."""

    @abstractmethod
    def fence(self) -> Any:
        """Called on the engine's thread: marks the work that it has queued so far, which a copy must follow."""

    @abstractmethod
    def execute(self, copy: "Copy", plan: Plan, memory: HostMemory, chunks: Extents) -> None:
        """When this returns or raises, nothing touches either memory any more."""

    def layer_progress(self, layers: int) -> LayerProgress:
        """For one load by layer. If `execute` does not advance it, the engine waits for the whole load."""
        return LayerProgress()

    def make_engine_wait(self, progress: LayerProgress, layer: int) -> None:  # noqa: B027
        """Called on the engine's thread once the layer is reached. The work queued next must follow the copy."""

    def try_memory(self, kv: PagedKV) -> None:  # noqa: B027
        """Called when an engine registers its memory. It writes nothing, and raises LayoutError if a copy fails."""

    def buffer(self, size: int, *, on_device: bool) -> Buffer:
        """A staging buffer; on the device if that is wanted and can be had."""
        return Buffer.on_host(size)

    def checksum(self, buffer: Buffer, length: int, *, to_host: bool) -> int:
        assert buffer.view is not None
        return checksum([buffer.view[:length]])

    def close(self) -> None:  # noqa: B027
        """No copy is running."""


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
