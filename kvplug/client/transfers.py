"""Stores and loads: lease, copy, and give the lease back."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Generic, TypeVar

from kvplug.client.blocks import BlockTable, ChunkBlocks
from kvplug.client.copiers import Copier, Copy
from kvplug.client.direct import Chunk
from kvplug.client.lanes import Later, Task
from kvplug.client.paged import PagedKV
from kvplug.client.results import Loaded, Stored
from kvplug.client.session import Session
from kvplug.core import calls
from kvplug.core.keys import Keys
from kvplug.core.prefix import longest_end
from kvplug.core.service import Presence
from kvplug.core.tiers import Location, Mover

T = TypeVar("T")

# How long a store waits for another rank that is writing the same replicated chunks, and how often it looks.
_WAIT_FOR_WRITER_SECONDS, _POLL_SECONDS = 3.0, 0.02


@dataclass(frozen=True)
class Source:
    """One group's memory, and the copier for its device."""

    kv: PagedKV
    copier: Copier
    fence: Any = None
    """Set where the copy is asked for from another thread than the one that computed the blocks."""


class Transfer(ABC, Generic[T]):
    """The tokens [start, end) of a prompt on their way.

    It is made on the engine's thread, where bad blocks raise and the engine's queued work is fenced, and run on a lane.
    """

    to_host: ClassVar[bool]

    def __init__(
        self,
        session: Session,
        sources: Mapping[str, Source],
        tables: Mapping[str, BlockTable],
        keys: Keys,
        start: int,
        end: int,
    ) -> None:
        self.keys, self.start, self._asked_at = keys, start, time.monotonic()
        self._session, self._sources, self._tables = session, sources, tables
        self.stop_at(end)
        self._fences = {group: sources[group].fence or sources[group].copier.fence() for group in tables}

    @abstractmethod
    def result(self, through: Presence) -> T:
        """What it means to the caller that these chunks got through. With `{}`, none did."""

    @abstractmethod
    def _select(self, table: BlockTable) -> ChunkBlocks: ...

    def stop_at(self, end: int) -> None:
        self.end = end
        self._blocks = {group: self._select(table) for group, table in self._tables.items() if end > self.start}
        layouts, tokens = self._session.registration.groups, self.keys.chunk_tokens
        self.task = Task(
            sum(layouts[group].chunk_bytes(tokens) * len(chunks) for group, chunks in self._blocks.items())
        )

    def run(self) -> T | Later[T]:
        digests = self.keys.digests[: -(-self.end // self.keys.chunk_tokens)]
        positions = {group: list(chunks) for group, chunks in self._blocks.items()}
        return self._outcome(partial(self._store if self.to_host else self._load, digests, positions))

    def _outcome(self, move: Callable[[], Presence | Later[Presence]]) -> T | Later[T]:
        """A failure is counted, and nothing gets through."""
        with self._session.faults.contained("store" if self.to_host else "retrieve"):
            through = move()
            return Later(partial(self._outcome, through.work)) if isinstance(through, Later) else self.result(through)
        return self.result({})

    def _store(self, digests: Sequence[bytes], positions: dict[str, list[int]]) -> Presence | Later[Presence]:
        cached, other_rank_writes = self._store_once(digests, positions)

        def wait_for_the_writer() -> Presence:
            # By storing again, so that this rank takes over if the other fails.
            while True:
                time.sleep(_POLL_SECONDS)
                cached, other_rank_writes = self._store_once(digests, positions)
                if not other_rank_writes or time.monotonic() > deadline:
                    return cached

        deadline = time.monotonic() + _WAIT_FOR_WRITER_SECONDS
        return Later(wait_for_the_writer) if other_rank_writes else cached

    def _store_once(self, digests: Sequence[bytes], positions: dict[str, list[int]]) -> tuple[Presence, bool]:
        owner = self._session.owner
        with self._session.backend.copying() as route:
            if route.direct and route.direct.writes:
                keys = self._keys(digests)
                used = [key for together in zip(*keys.values(), strict=True) for key in together]
                kept = route.direct.store(route.link, owner, self._chunks(keys, positions), used, self._asked_at)
                return {group: [key in kept for key in own] for group, own in keys.items()}, False
            lease = route.link.call(calls.Reserve(owner, digests, positions))
            try:
                self._move(route.mover, lease.locations)
                # Commits stay in order, so that this one sees the chunks that the store before it was writing.
                self.task.wait_for_earlier()
                cached: Presence = route.link.call(calls.Commit(owner, digests, positions, lease.ticket))
            except BaseException:
                route.link.send(calls.Release(owner, lease.ticket))
                raise
        return {group: cached[group] for group in positions}, lease.other_rank_writes

    def _load(self, digests: Sequence[bytes], positions: dict[str, list[int]]) -> Presence | Later[Presence]:
        def presence(chunks: Mapping[str, Container[int]]) -> Presence:
            return {group: [chunk in found for chunk in range(len(digests))] for group, found in chunks.items()}

        with self._session.backend.copying() as route:
            read = self._read(digests, positions)
            lease = route.link.call(read)
            direct = route.direct if read.promised else None
            try:
                stop = len(digests) if direct else self._useful_chunks(presence(lease.locations))
                useful = {g: {c: at for c, at in found.items() if c < stop} for g, found in lease.locations.items()}
                self._move(route.mover, useful)
            finally:
                route.link.send(calls.Release(self._session.owner, lease.ticket))
        rest = {group: [c for c in chunks if c not in useful[group]] for group, chunks in positions.items()}
        if not (direct and any(rest.values())):
            return presence(useful)

        def read_the_rest() -> Presence:
            keys = self._keys(digests)
            with self._session.backend.copying() as route:
                arrived = route.direct.load(route.link, self._chunks(keys, rest)) if route.direct else set()
            return presence({g: {*useful[g], *(c for c in rest[g] if keys[g][c] in arrived)} for g in useful})

        return Later(read_the_rest)

    def _keys(self, digests: Sequence[bytes]) -> dict[str, list[bytes]]:
        namespaces = {group: self._session.registration.namespace(group) for group in self._blocks}
        return {group: [namespace + digest for digest in digests] for group, namespace in namespaces.items()}

    def _chunks(self, keys: Mapping[str, Sequence[bytes]], positions: Mapping[str, Sequence[int]]) -> list[Chunk]:
        """Head first."""
        places = sorted((chunk, group) for group, chunks in positions.items() for chunk in chunks)
        sizes = {group: self._sources[group].kv.layout.chunk_bytes(self.keys.chunk_tokens) for group in positions}
        return [Chunk(keys[group][chunk], sizes[group], self._copy(group, [chunk])) for chunk, group in places]

    def _read(self, digests: Sequence[bytes], positions: dict[str, list[int]]) -> calls.Read:
        return calls.Read(self._session.owner, digests, positions, promised=True, seconds=0)

    def _useful_chunks(self, leased: Presence) -> int:
        return len(self.keys)

    def _move(self, mover: Mover, locations: Mapping[str, Mapping[int, Location]]) -> None:
        if all(self._sources[group].copier.queues_copies for group in locations):
            self.task.let_next_start()
        for group, found in locations.items():
            if found:
                mover.move(self._copy(group, found), [*found.values()])

    def _copy(self, group: str, chunks: Iterable[int]) -> Copy:
        source, blocks = self._sources[group], chain.from_iterable(map(self._blocks[group].__getitem__, chunks))
        return Copy(source.copier, source.kv, list(blocks), self.to_host, self._fences[group])

    def _restorable(self, present: Presence) -> int:
        groups = self._session.registration.groups
        return longest_end([(groups[g], flags) for g, flags in present.items()], self.start, self.keys.chunk_tokens)


class Store(Transfer[Stored]):
    to_host = True

    def result(self, through: Presence) -> Stored:
        return Stored(self.start, self._restorable(through))

    def _select(self, table: BlockTable) -> ChunkBlocks:
        return table.to_store(self.start, self.end)


class Retrieve(Transfer[Loaded]):
    to_host = False

    def result(self, through: Presence) -> Loaded:
        if through and all(through[group][chunk] for group, chunks in self._blocks.items() for chunk in chunks):
            return Loaded(self.start, self.end)
        # Blocks were picked for the window or state at the very end, so such a load is all or nothing.
        needs_end = any(layout.kind != "full" for layout in self._session.registration.groups.values())
        return Loaded(self.start, self.start if needs_end else self._restorable(through))

    def _select(self, table: BlockTable) -> ChunkBlocks:
        return table.to_load(self.start, self.end)

    def _useful_chunks(self, leased: Presence) -> int:
        loaded = self.result(leased)
        return -(-loaded.end // self.keys.chunk_tokens) if loaded.tokens else 0


class _PerKey(Transfer[list[bool]]):
    def result(self, through: Presence) -> list[bool]:
        (group,) = self._tables
        flags = through.get(group, [])
        return flags + [False] * (len(self.keys) - len(flags))

    def _select(self, table: BlockTable) -> ChunkBlocks:
        chunks = table.for_keys(len(self.keys), loading=not self.to_host)
        return {chunk: ids for chunk, ids in chunks.items() if chunk < self.end // self.keys.chunk_tokens}


class Put(_PerKey):
    to_host = True


class Get(_PerKey):
    to_host = False

    def _read(self, digests: Sequence[bytes], positions: dict[str, list[int]]) -> calls.Read:
        """No lookup has brought the chunks up from backing tiers."""
        seconds = self._session.backend.config.lookup_seconds
        return calls.Read(self._session.owner, digests, positions, promised=False, seconds=seconds)
