"""What every copier does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from kvplug._native import HostMemory, Plan
from kvplug.client.paged import PagedKV

Extents: TypeAlias = Sequence[Sequence[tuple[int, int]]]


class Copier(ABC):
    """Serves one device, from several threads."""

    @abstractmethod
    def fence(self) -> Any:
        """Called on the engine's thread: marks the work that it has queued so far, which a copy must follow."""

    @abstractmethod
    def execute(self, copy: "Copy", plan: Plan, memory: HostMemory, chunks: Extents) -> None:
        """When this returns or raises, nothing touches either memory any more."""


@dataclass(frozen=True)
class Copy:
    """The `BlockCopy` that a tier's mover is given."""

    copier: Copier
    kv: PagedKV
    blocks: list[int]
    to_host: bool
    fence: Any

    def run(self, memory: HostMemory, chunks: Extents) -> None:
        self.kv._check_in_place()
        plan = Plan(self.kv._memory, self.blocks, memory, chunks, self.to_host)
        self.copier.execute(self, plan, memory, chunks)
