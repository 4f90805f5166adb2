"""The kinds of store and load. Each chooses the chunks to copy, and turns the outcome into the caller's result."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import ClassVar, Generic, NamedTuple, TypeVar

from kvplug.client.blocks import BlockTable, ChunkBlocks
from kvplug.client.connections.access import ServiceAccess
from kvplug.client.copiers import Copy
from kvplug.client.copy_queue import Continuation, Task
from kvplug.client.groups import GroupMemory
from kvplug.client.interrupts import SafeFuture
from kvplug.client.paths import DataPath, Moved, Selection
from kvplug.client.results import Loaded, Stored
from kvplug.client.sources import Sources
from kvplug.core.calls import Presence
from kvplug.core.faults import Faults
from kvplug.core.namespace import Registration
from kvplug.core.prefix import longest_end

T = TypeVar("T")


class Owner(NamedTuple):
    """The registered rank that a transfer works for."""

    number: int
    registration: Registration
    service: ServiceAccess
    faults: Faults
    engine_waits: threading.Event
    """Set while the engine is blocked on its stores. The stores then do not wait for backing tiers."""


class Transfer(ABC, Generic[T]):
    """One load or store of the tokens [start, end) of a prompt.

    A transfer is created on the engine's thread, so bad blocks raise there, and its copies follow the work that the
    engine has queued by then. It runs on a copy queue. Each `Presence` here begins at the chunk that contains `start`.
    """

    to_host: ClassVar[bool]
    is_prompt: ClassVar[bool] = True
    is_urgent: ClassVar[bool] = False

    def __init__(
        self,
        owner: Owner,
        memory: Mapping[str, GroupMemory],
        tables: Mapping[str, BlockTable],
        digests: Sequence[bytes],
        tenant: str,
        start: int,
        end: int,
    ) -> None:
        self.digests, self.start, self._asked_at, self._tenant = digests, start, time.monotonic(), tenant
        self._owner, self._memory, self._tables = owner, memory, tables
        self._layouts, self._chunk_tokens = owner.registration.groups, owner.registration.chunk_tokens
        self._first, self._asked_end = start // self._chunk_tokens, end
        self.on_result: Callable[[T, Sources], None] | None = None
        """Called on the copy queue before the future is done, with the result and the tiers that were read."""
        self.stop_at(end)
        self._fences = {group: memory[group].fence or memory[group].copier.fence() for group in tables}

    @abstractmethod
    def result(self, present: Presence) -> T:
        """Returns the caller's result, given which chunks were copied or cached. `{}` means that none was."""

    @abstractmethod
    def _select(self, table: BlockTable) -> ChunkBlocks: ...

    def new_future(self) -> SafeFuture[T]:
        return SafeFuture()

    def stop_at(self, end: int) -> None:
        self.end = end
        self._blocks = {group: self._select(table) for group, table in self._tables.items() if end > self.start}
        sizes = (self._layouts[group].chunk_bytes(self._chunk_tokens) * len(own) for group, own in self._blocks.items())
        self.task = Task(sum(sizes), self.is_urgent)

    def run(self) -> T | Continuation[T]:
        selection = Selection(
            owner=self._owner.number,
            registration=self._owner.registration,
            prompt=self.digests,
            first=self._first,
            count=-(-self.end // self._chunk_tokens) - self._first,
            chunks={group: [chunk - self._first for chunk in own] for group, own in self._blocks.items()},
            is_prompt=self.is_prompt,
            to_host=self.to_host,
            copy_of=self._copy_of,
            may_overlap=all(self._memory[group].copier.queues_copies for group in self._blocks),
            task=self.task,
            asked_at=self._asked_at,
            engine_waits=self._owner.engine_waits,
            tenant=self._tenant,
        )
        moved = self._on_the_data_path(partial(self._move, selection))
        if moved.is_final:
            return self._conclude(moved)

        def finish(path: DataPath) -> Moved:
            return Moved(path.finish(selection, moved.present))

        return Continuation(lambda: self._conclude(self._on_the_data_path(finish)))

    def _conclude(self, moved: Moved) -> T:
        result = self.result(moved.present)
        if self.on_result:
            with self._owner.faults.contained("counting a load"):
                self.on_result(result, Sources(backing=dict(moved.sources)))
        return result

    def _on_the_data_path(self, move: Callable[[DataPath], Moved]) -> Moved:
        """Runs `move`. If it fails, the fault is counted, and the result has no chunks."""
        with (
            self._owner.faults.contained("store" if self.to_host else "retrieve"),
            self._owner.service.data_path() as path,
        ):
            return move(path)
        return Moved({})

    def _move(self, selection: Selection, path: DataPath) -> Moved:
        if self.to_host:
            return path.store(selection)
        # A `get` has had no lookup, so its chunks may still have to be fetched from backing tiers.
        return path.load(
            selection, 0 if self.is_prompt else self._owner.service.config.lookup_seconds, self._useful_chunks
        )

    def _useful_chunks(self, leased: Presence) -> int:
        return len(self.digests)

    def _copy_of(self, group: str, chunks: Iterable[int]) -> Copy:
        memory, own = self._memory[group], self._blocks[group]
        blocks = chain.from_iterable([own[self._first + chunk] for chunk in chunks])
        return Copy(memory.copier, memory.kv, list(blocks), self.to_host, self._fences[group])

    def _restorable_end(self, present: Presence) -> int:
        offset, parts = self._first * self._chunk_tokens, [(self._layouts[g], flags) for g, flags in present.items()]
        return longest_end(parts, self.start, self._chunk_tokens, offset)


class Store(Transfer[Stored]):
    to_host = True

    def result(self, present: Presence) -> Stored:
        return Stored(self.start, self._restorable_end(present))

    def _select(self, table: BlockTable) -> ChunkBlocks:
        return table.to_store(self.start, self.end)


class Retrieve(Transfer[Loaded]):
    to_host = False

    def result(self, present: Presence) -> Loaded:
        if present and all(present[group][chunk - self._first] for group, own in self._blocks.items() for chunk in own):
            return Loaded(self.start, self.end)
        # The blocks were chosen for the window or state at the load's end, so a part of such a load is useless.
        needs_end = any(layout.kind != "full" for layout in self._layouts.values())
        return Loaded(self.start, self.start if needs_end else self._restorable_end(present))

    def _select(self, table: BlockTable) -> ChunkBlocks:
        return table.to_load(self.start, self.end)

    def _useful_chunks(self, leased: Presence) -> int:
        loaded = self.result(leased)
        return -(-loaded.end // self._chunk_tokens) - self._first if loaded.tokens else 0


class _PerKey(Transfer[list[bool]]):
    is_prompt = False

    def result(self, present: Presence) -> list[bool]:
        (group,) = self._tables
        flags = present.get(group, [])
        return flags + [False] * (len(self.digests) - len(flags))

    def _select(self, table: BlockTable) -> ChunkBlocks:
        chunks = table.for_keys(len(self.digests), loading=not self.to_host)
        return {chunk: ids for chunk, ids in chunks.items() if chunk < self.end // self._chunk_tokens}


class Put(_PerKey):
    to_host = True


class Get(_PerKey):
    to_host = False
