"""The data paths, which move a transfer's bytes. The main one leases room in the pool, copies, and ends the lease."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from kvplug._native import with_cuda
from kvplug.client.connections.base import Connection
from kvplug.client.copiers import Copy
from kvplug.client.copy_queue import Task
from kvplug.core import calls
from kvplug.core.calls import Presence
from kvplug.core.namespace import Registration
from kvplug.core.tiers import Location, Mover, PinningContext

# How long a store waits for another rank that is writing the same replicated chunks, and how often it looks.
_WAIT_FOR_WRITER_SECONDS, _POLL_SECONDS = 3.0, 0.02
# How long a store that is too long for the pool may keep the engine's blocks, while the backing tiers take it.
_PASSING_SECONDS = 20.0
_MAX_UNFINISHED = 256


@dataclass(slots=True)
class Selection:
    """The chunks that one transfer moves. Indices in `chunks` and in every `Presence` count from the chunk `first`."""

    owner: int
    registration: Registration
    prompt: Sequence[bytes]
    """The digests from the prompt's first chunk on."""
    first: int
    count: int
    chunks: dict[str, list[int]]
    is_prompt: bool
    to_host: bool
    copy_of: Callable[[str, Iterable[int]], Copy]
    """Makes the `Copy` for some chunks of one group."""
    may_overlap: bool
    """Whether the next transfer may start once this one's copies are about to be queued."""
    task: Task
    asked_at: float
    engine_waits: threading.Event
    tenant: str
    is_too_long: bool = False
    """Set by a store if the pool has refused some chunks because the prompt is too long for the pool."""

    def context(self) -> calls.Context:
        return calls.Context(self.tenant, time.monotonic() - self.asked_at if self.to_host else 0)

    def span(self, start: int, stop: int) -> calls.Span:
        at, chunks = self.first + start, self.chunks
        if stop - start < self.count:
            chunks = {group: [chunk - start for chunk in own if start <= chunk < stop] for group, own in chunks.items()}
        previous = self.prompt[at - 1] if at else None
        return calls.Span(self.prompt[at : self.first + stop], chunks, at, previous, self.is_prompt, self.context())


class Moved(NamedTuple):
    """The chunks that were loaded or are cached now. Unless `is_final`, `DataPath.finish` has slow work left to do."""

    present: Presence
    is_final: bool = True
    sources: Mapping[int, str] = {}
    """For a load without a lookup, the backing tier from which each chunk was fetched."""


class DataPath(ABC):
    """A way to move chunks between the engine and the cache.

    Stores and loads run on a copy queue's threads, and block. When one returns, no copy touches the engine's blocks.
    """

    @abstractmethod
    def prepare(self, device: str) -> None:
        """Called before the first copy on a device."""

    @abstractmethod
    def store(self, selection: Selection) -> Moved:
        """Stores the chunks. The result marks every chunk that is cached now, including those cached before."""

    @abstractmethod
    def load(self, selection: Selection, seconds: float, useful: Callable[[Presence], int]) -> Moved:
        """Loads the chunks, and waits at most `seconds` for backing tiers.

        `useful` is given the chunks that were found, and says how many leading chunks are worth copying.
        """

    @abstractmethod
    def finish(self, selection: Selection, present: Presence) -> Presence:
        """Completes a store or load whose result was not final. Later transfers do not wait for this call."""

    def is_ready(self) -> bool:
        """Whether the path has warmed up, so that a benchmark may begin."""
        return True

    stores_through_pool = True


class PoolPath(DataPath):
    def __init__(self, connection: Connection, mover: Mover, pinning: PinningContext) -> None:
        self.connection, self.pinning, self._mover = connection, pinning, mover
        # The owner and last digest of each store that could not pass all its chunks to the backing tiers.
        self._unfinished: dict[tuple[int, bytes], None] = {}

    def prepare(self, device: str) -> None:
        self._mover.prepare(device)
        kind, _, index = device.partition(":")
        if kind == "cuda" and with_cuda:
            self._mover.pin(int(index), self.pinning)

    def store(self, selection: Selection) -> Moved:
        present: Presence = {group: [] for group in selection.chunks}
        leases: list[calls.Lease] = []
        for start in range(0, selection.count, calls.STORED_SPAN_CHUNKS):
            span = selection.span(start, min(start + calls.STORED_SPAN_CHUNKS, selection.count))
            leases.append(lease := self._reserve(selection, span))
            if lease.clears != leases[0].clears:  # a clear discards the whole of a store that is under way
                self.connection.start(calls.Release(selection.owner, lease.ticket))
                return Moved({})
            for group, flags in self._copy_and_commit(selection, span, lease).items():
                present[group] += flags
        # Otherwise the first keys, being the oldest, would be evicted first.
        if len(leases) > 1 and not selection.is_prompt:
            self.connection.start(calls.Touch(selection.owner, selection.prompt))
        selection.is_too_long = any(lease.is_too_long for lease in leases)
        return Moved(present, is_final=not (selection.is_too_long or any(lease.other_rank_writes for lease in leases)))

    def load(self, selection: Selection, seconds: float, useful: Callable[[Presence], int]) -> Moved:
        def presence(locations: Mapping[str, Mapping[int, Location]]) -> Presence:
            return {group: list(map(found.__contains__, range(selection.count))) for group, found in locations.items()}

        read = calls.Read(selection.owner, selection.span(0, selection.count), selection.is_prompt, seconds)
        lease: calls.Lease = self.connection.call(read)
        try:
            locations, present = lease.locations, presence(lease.locations)
            if (stop := useful(present)) < selection.count:
                locations = {group: {c: at for c, at in own.items() if c < stop} for group, own in locations.items()}
                present = presence(locations)
            self._copy(selection, 0, locations, is_last=True)
        finally:
            self.connection.start(calls.Release(selection.owner, lease.ticket))
        return Moved(present, sources=lease.sources)

    def finish(self, selection: Selection, present: Presence) -> Presence:
        """Waits for another rank that is writing replicated chunks, or passes a long prompt to the backing tiers.

        It waits by storing again and again, so this rank takes over if the other fails.
        """
        deadline = time.monotonic() + _WAIT_FOR_WRITER_SECONDS
        while not selection.is_too_long:
            time.sleep(_POLL_SECONDS)
            moved = self.store(selection)
            present = moved.present
            if moved.is_final or time.monotonic() > deadline:
                return present
        passed = self._pass_through(selection)
        return {
            group: [flag or (chunk < passed and chunk in offered) for chunk, flag in enumerate(flags)]
            for group, flags in present.items()
            for offered in [set(selection.chunks[group])]
        }

    def close(self) -> None:
        self._mover.close()

    def _pass_through(self, selection: Selection) -> int:
        """Sends the chunks that the pool lacks to the backing tiers. Returns how many leading chunks are cached now."""
        owner, first, prompt = selection.owner, selection.first, selection.prompt
        # Chunks that follow a gap could never be loaded.
        follows_gap = first and (owner, prompt[first - 1]) in self._unfinished
        passed, end = (
            0 if follows_gap else self._write_passages(selection),
            (owner, prompt[first + selection.count - 1]),
        )
        self._unfinished.pop(end, None)
        if passed < selection.count:
            self._unfinished[end] = None
            if len(self._unfinished) > _MAX_UNFINISHED:
                del self._unfinished[next(iter(self._unfinished))]
        return passed

    def _write_passages(self, selection: Selection) -> int:
        owner, deadline, rank = selection.owner, selection.asked_at + _PASSING_SECONDS, selection.registration.rank
        start, clears = 0, None
        while start < selection.count and (left := deadline - time.monotonic()) > 0:
            if selection.engine_waits.is_set():
                break
            span = selection.span(start, min(start + calls.STORED_SPAN_CHUNKS, selection.count))
            used = (
                () if start or rank.tp or rank.pp or rank.cp else selection.prompt[: selection.first + selection.count]
            )
            passage: calls.Passage | None = self.connection.call(
                calls.ReservePassage(owner, span, not start, left, used)
            )
            if passage is None:
                break
            clears = passage.clears if clears is None else clears
            try:
                self._copy(selection, start, passage.locations, is_last=False)
                left = max(deadline - time.monotonic(), 0)
                if not (passage.stop and self.connection.call(calls.WritePassage(owner, passage.ticket, clears, left))):
                    break
            finally:
                self.connection.start(calls.Release(owner, passage.ticket))
            start += passage.stop
        return start

    def _reserve(self, selection: Selection, span: calls.Span) -> calls.Lease:
        lease: calls.Lease | None = self.connection.call(calls.Reserve(selection.owner, span))
        if lease is None:
            span = replace(span, context=selection.context())
        return lease or self.connection.call(calls.Reserve(selection.owner, span, selection.prompt[: span.first]))

    def _copy_and_commit(self, selection: Selection, span: calls.Span, lease: calls.Lease) -> Presence:
        owner, start = selection.owner, span.first - selection.first
        try:
            self._copy(selection, start, lease.locations, is_last=start + len(span.digests) == selection.count)
            # Commits stay in order, so that this commit sees the chunks that the previous store was writing.
            selection.task.wait_for_earlier()
            present: Presence = self.connection.call(calls.Commit(owner, lease.ticket))
            return present
        except BaseException:
            self.connection.start(calls.Release(owner, lease.ticket))
            raise

    def _copy(
        self, selection: Selection, start: int, locations: Mapping[str, Mapping[int, Location]], is_last: bool
    ) -> None:
        if is_last and selection.may_overlap:
            selection.task.let_next_start()
        for group, found in locations.items():
            if found:
                self._mover.move(selection.copy_of(group, [start + chunk for chunk in found]), [*found.values()])
