"""Blocks that a worker lets other processes have saved."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from kvplug.client.links import Link
from kvplug.client.results import Stored
from kvplug.core.errors import ClosedError, InputError, KVPlugError
from kvplug.core.keys import portable
from kvplug.core.ranges import from_ranges
from kvplug.server.protocol import Offload, OffloadDone, OffloadPush, RankOffloaded

if TYPE_CHECKING:
    from kvplug.client.model import Model


class Export:
    """From `Model.export`. The engine must leave the blocks alone until `release` is done, or the `with` has ended."""

    def __init__(self, exports: "Exports", model: "Model", name: str, blocks: Mapping[str, list[int | None]]) -> None:
        self.name = name
        self._exports, self._model, self._blocks = exports, model, blocks
        self._stores: list[Future[Stored]] = []
        self._released: Future[None] | None = None
        self._lock = threading.Lock()

    def release(self) -> "Future[None]":
        """Refuse further requests. The future is done once no copy reads the blocks."""
        self._exports.remove(self)
        with self._lock:
            if self._released is not None:
                return self._released
            released = self._released = Future()
            released.set_running_or_notify_cancel()
        _after_all(self._stores, lambda: released.set_result(None))
        return released

    def __enter__(self) -> "Export":
        return self

    def __exit__(self, *_: object) -> None:
        self.release().result()

    def _offload(self, request: Offload) -> "Future[Stored]":
        model = self._model
        if request.chunk_tokens not in (None, model.chunk_tokens):
            raise InputError(f"the keys are for chunks of {request.chunk_tokens} tokens, not of {model.chunk_tokens}")
        ranges = request.blocks if isinstance(request.blocks, dict) else dict.fromkeys(self._blocks, request.blocks)
        if missing := self._blocks.keys() - ranges.keys():
            raise InputError(f"blocks are given for the groups {list(ranges)}, and not for {sorted(missing)}")
        blocks = {group: from_ranges(ranges[group]) for group in self._blocks}
        for group, ids in blocks.items():
            held = self._blocks[group]
            for position, block in enumerate(ids):
                # At any other position the block would be cached as tokens that it does not hold.
                if block is not None and held[position : position + 1] != [block]:
                    raise InputError(f"block {block} of group {group!r} is not held for export at position {position}")
        with self._lock:
            if self._released is not None:
                raise ClosedError("the export was released")
            future = model.store(model._keys_of(request.digests), blocks)
            self._stores = [*(store for store in self._stores if not store.done()), future]
        return future


class Exports:
    """Those of one cache."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, str, str], list[Export]] = {}
        self._lock = threading.Lock()

    def add(self, export: Export) -> None:
        with self._lock:
            ranks = self._open.setdefault(_key(export), [])
            if any(other._model.rank == export._model.rank for other in ranks):
                raise InputError(f"this rank already has an export named {export.name!r}")
            ranks.append(export)

    def remove(self, export: Export) -> None:
        with self._lock:
            if ranks := [other for other in self._open.pop(_key(export), ()) if other is not export]:
                self._open[_key(export)] = ranks

    def release_all(self, session: object) -> None:
        with self._lock:
            exports = [export for ranks in self._open.values() for export in ranks if export._model._session is session]
        for export in exports:
            export.release()

    def answer(self, link: Link, push: OffloadPush) -> None:
        """Runs on the link's thread, so it only starts the stores."""
        with self._lock:
            exports = list(self._open.get((push.request.model, push.request.instance, push.request.export), ()))
        refused, stores = [], {}
        for export in exports:
            try:
                stores[export._model.rank] = export._offload(push.request)
            except KVPlugError as error:
                refused.append(RankOffloaded(export._model.rank, str(error)))

        def report() -> None:
            link.send(OffloadDone(push.job, [*refused, *map(RankOffloaded, stores)]))

        _after_all(list(stores.values()), report)


def _key(export: Export) -> tuple[str, str, str]:
    return export._model.name, export._model._registration.instance, portable(export.name)


def _after_all(futures: "list[Future[Any]]", action: Callable[[], None]) -> None:
    if futures:
        futures[0].add_done_callback(lambda _: _after_all(futures[1:], action))
    else:
        action()
