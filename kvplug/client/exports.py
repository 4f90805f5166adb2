"""Exports: blocks that a worker offers, so that another process can have them stored with `Cache.offload`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from kvplug.client.connections.base import Connection
from kvplug.client.interrupts import SafeFuture, uninterrupted
from kvplug.client.results import Stored
from kvplug.core.errors import ClosedError, InputError, KVPlugError
from kvplug.core.keys import portable
from kvplug.core.namespace import Registration
from kvplug.core.ranges import from_ranges
from kvplug.server.protocol import Offload, OffloadDone, OffloadPush, RankOffloaded

BlockLists: TypeAlias = Mapping[str, list[int | None]]


class Export:
    """The result of `Model.export`.

    The engine must not reuse the blocks until the future of `release` is done, or the `with` block has ended.
    """

    def __init__(self, exports: "Exports", held: "HeldBlocks") -> None:
        self.name = held.name
        self._exports, self._held = exports, held

    def release(self) -> "Future[None]":
        """Refuse further requests. The future is done once no copy reads the blocks."""
        return uninterrupted(lambda: self._exports.release(self._held))

    def __enter__(self) -> "Export":
        return self

    def __exit__(self, *_: object) -> None:
        self.release().result()


@dataclass(eq=False)
class HeldBlocks:
    """One rank's part of an export."""

    name: str
    owner: int
    registration: Registration
    blocks: BlockLists
    store: Callable[[Sequence[bytes], str, BlockLists], "Future[Stored]"]
    _stores: "list[Future[Stored]]" = field(default_factory=list)
    _released: SafeFuture[None] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.registration.identity.name, self.registration.instance, portable(self.name)

    def release(self) -> SafeFuture[None]:
        with self._lock:
            if self._released is not None:
                return self._released
            released = self._released = SafeFuture()
            released.set_running_or_notify_cancel()
        _after_all(self._stores, lambda: released.set_result(None))
        return released

    def offload(self, request: Offload) -> "Future[Stored]":
        chunk_tokens = self.registration.chunk_tokens
        if request.chunk_tokens not in (None, chunk_tokens):
            raise InputError(f"the keys are for chunks of {request.chunk_tokens} tokens, not of {chunk_tokens}")
        ranges = request.blocks if isinstance(request.blocks, dict) else dict.fromkeys(self.blocks, request.blocks)
        if missing := self.blocks.keys() - ranges.keys():
            raise InputError(f"blocks are given for the groups {list(ranges)}, and not for {sorted(missing)}")
        blocks = {group: from_ranges(ranges[group]) for group in self.blocks}
        for group, ids in blocks.items():
            held = self.blocks[group]
            for position, block in enumerate(ids):
                # At any other position the block would be cached as tokens that it does not hold.
                if block is not None and held[position : position + 1] != [block]:
                    raise InputError(f"block {block} of group {group!r} is not held for export at position {position}")
        with self._lock:
            if self._released is not None:
                raise ClosedError("the export was released")
            future = self.store(request.digests, request.tenant, blocks)
            self._stores = [*(store for store in self._stores if not store.done()), future]
        return future


class Exports:
    """The open exports of one cache."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, str, str], list[HeldBlocks]] = {}
        self._lock = threading.Lock()

    def add(self, held: HeldBlocks) -> Export:
        with self._lock:
            ranks = self._open.setdefault(held.key, [])
            if any(other.registration.rank == held.registration.rank for other in ranks):
                raise InputError(f"this rank already has an export named {held.name!r}")
            ranks.append(held)
        return Export(self, held)

    def release(self, held: HeldBlocks) -> SafeFuture[None]:
        with self._lock:
            if ranks := [other for other in self._open.pop(held.key, ()) if other is not held]:
                self._open[held.key] = ranks
        return held.release()

    def release_all(self, owner: int) -> None:
        with self._lock:
            its_own = [held for ranks in self._open.values() for held in ranks if held.owner == owner]
        for held in its_own:
            self.release(held)

    def answer(self, connection: Connection, push: OffloadPush) -> None:
        """Starts the stores that an offload request asks for.

        It runs on the thread that reads the server's replies, so it must not wait for them.
        """
        with self._lock:
            ranks = list(self._open.get((push.request.model, push.request.instance, push.request.export), ()))
        refused, stores = [], {}
        for held in ranks:
            try:
                stores[held.registration.rank] = held.offload(push.request)
            except KVPlugError as error:
                refused.append(RankOffloaded(held.registration.rank, str(error)))

        def report() -> None:
            connection.start(OffloadDone(push.job, [*refused, *map(RankOffloaded, stores)]))

        _after_all(list(stores.values()), report)


def _after_all(futures: "list[Future[Any]]", action: Callable[[], None]) -> None:
    if futures:
        futures[0].add_done_callback(lambda _: _after_all(futures[1:], action))
    else:
        action()
