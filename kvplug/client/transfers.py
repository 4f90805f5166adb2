"""Stores and loads: lease, copy, and give the lease back, off the engine's thread."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from kvplug.client.blocks import ChunkBlocks
from kvplug.client.copiers import Copier, Copy
from kvplug.client.paged import PagedKV
from kvplug.client.session import Session
from kvplug.core.errors import InputError
from kvplug.core.faults import Faults
from kvplug.core.tiers import Location, Mover

T = TypeVar("T")

Presence = dict[str, list[bool]]
"""By group, a flag for each chunk of a prompt."""


def resolved(value: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(value)
    return future


@dataclass(frozen=True)
class Source:
    """One group's memory, and the copier for its device."""

    kv: PagedKV
    copier: Copier


class Transfer:
    """Some chunks of one prompt on their way. Made on the engine's thread, whose queued work the copy must follow."""

    def __init__(
        self,
        session: Session,
        mover: Mover,
        sources: Mapping[str, Source],
        digests: Sequence[bytes],
        blocks: Mapping[str, ChunkBlocks],
    ) -> None:
        self._session, self._mover, self._sources, self._digests, self._blocks = (
            session,
            mover,
            sources,
            digests,
            blocks,
        )
        self._chunks = {group: list(chunks) for group, chunks in blocks.items()}
        self._fences = {group: sources[group].copier.fence() for group in blocks}

    def store(self) -> Presence:
        """Says what is cached afterwards."""
        lease = self._session.reserve(self._digests, self._chunks)
        try:
            self._move(lease.locations, to_host=True)
            return self._session.commit(self._digests, lease.ticket)
        except BaseException:
            self._session.release(lease.ticket)
            raise

    def load(self, useful: Callable[[Presence], int] | None = None) -> Presence:
        """Says what was delivered. Of what is still cached, only the first `useful` chunks are copied."""
        lease = self._session.read(self._digests, self._chunks)
        try:
            stop = useful(self._presence(lease.locations)) if useful else len(self._digests)
            locations = {
                group: {chunk: at for chunk, at in found.items() if chunk < stop}
                for group, found in lease.locations.items()
            }
            self._move(locations, to_host=False)
            return self._presence(locations)
        finally:
            self._session.release(lease.ticket)

    def _presence(self, locations: Mapping[str, Mapping[int, Location]]) -> Presence:
        return {group: [chunk in found for chunk in range(len(self._digests))] for group, found in locations.items()}

    def _move(self, locations: Mapping[str, Mapping[int, Location]], to_host: bool) -> None:
        for group, found in locations.items():
            if found:
                source = self._sources[group]
                blocks = [block for chunk in found for block in self._blocks[group][chunk]]
                copy = Copy(source.copier, source.kv, blocks, to_host, self._fences[group])
                self._mover.move(copy, list(found.values()))


class Lane:
    """A thread that runs transfers in order. Loads and stores have one each, so neither waits for the other."""

    def __init__(self, name: str, faults: Faults) -> None:
        self._name = name
        self._faults = faults
        self._thread: threading.Thread | None = None
        self._executor = ThreadPoolExecutor(1, f"kvplug {name}", self._note_thread)
        self._pending: dict[Future[Any], Session] = {}

    def submit(self, session: Session, work: Callable[[], T], failed: T, finally_: Callable[[], None]) -> "Future[T]":
        """A failure is counted and gives `failed`. `finally_` runs before the future resolves, or on a cancel."""

        def run() -> T:
            try:
                with self._faults.contained(self._name):
                    return work()
                return failed
            finally:
                finally_()

        def forget(future: "Future[T]") -> None:
            if future.cancelled():
                finally_()
            del self._pending[future]

        future = self._executor.submit(run)
        self._pending[future] = session
        future.add_done_callback(forget)
        return future

    def drain(self, session: Session | None = None) -> None:
        """Wait for what has been submitted, by one session or by all."""
        wait([future for future, owner in self._pending.copy().items() if session in (None, owner)])

    def refuse_own_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise InputError("a future's callback cannot flush or close: it runs on the thread that it would wait for")

    def close(self) -> None:
        self._executor.shutdown()

    def _note_thread(self) -> None:
        self._thread = threading.current_thread()
