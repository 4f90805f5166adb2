"""One rank of one model, and what can be done with its KV."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from kvplug.client.blocks import Blocks, BlockTable, block_tables
from kvplug.client.callbacks import refuse_in_callback
from kvplug.client.exports import Export
from kvplug.client.groups import KV, bound_sources, layouts_of
from kvplug.client.hooked import HookedRequest
from kvplug.client.lanes import Later
from kvplug.client.results import Hit, Loaded, Stored
from kvplug.client.runtime import Runtime
from kvplug.client.session import Session, Ticket
from kvplug.client.transfers import Get, Put, Retrieve, Source, Store, Transfer
from kvplug.core import calls
from kvplug.core.changes import Changes
from kvplug.core.differences import groups_difference
from kvplug.core.errors import InputError, LayoutError, checked_int, checked_seconds, checked_str, suggestion
from kvplug.core.keys import Key, Keys, Media, Tokens, empty_keys
from kvplug.core.layout import Layout, Rank

T = TypeVar("T")

OpaqueKeys = Keys | Iterable[bytes | str]


class Model:
    """From `Cache.register`.

    Operations cover the tokens [start, end) of a prompt: `start` is what the engine already has or has already stored,
    and `end` is rounded down to a whole chunk. Keys and block lists always begin at the prompt's first token.
    Leave the blocks alone until the future is done. Bad input raises at once; a later fault gives 0 tokens.
    """

    def __init__(self, runtime: Runtime, session: Session, sources: Mapping[str, Source]) -> None:
        self._runtime, self._session, self._sources = runtime, session, sources
        self._registration = registration = session.registration
        # A hit serves every rank and binding of the engine that looked it up.
        self._scope = (runtime, registration.identity, registration.rank.sizes, registration.chunk_tokens)

    @property
    def name(self) -> str:
        return self._registration.identity.name

    @property
    def rank(self) -> Rank:
        return self._registration.rank

    @property
    def chunk_tokens(self) -> int:
        return self._registration.chunk_tokens

    @property
    def layouts(self) -> dict[str, Layout]:
        return dict(self._registration.groups)

    def bind(self, kv: KV) -> "Model":
        """The same registration, copying to and from this memory. The model that it is called on is unchanged."""
        self._runtime.check_open(self._session)
        if difference := groups_difference(layouts_of(kv), self._registration.groups):
            raise LayoutError(f"this memory does not have the layout that {self.name!r} registered: {difference}")
        return Model(self._runtime, self._session, bound_sources(kv, self._runtime.copier))

    def keys(
        self,
        tokens: Tokens,
        *,
        salt: str | None = None,
        tags: Mapping[str, str] | None = None,
        media: Iterable[Media] = (),
    ) -> Keys:
        """A prompt's keys. `salt` keeps tenants apart; `tags` name whatever else changes its KV, such as a LoRA."""
        self._runtime.check_open(self._session)
        return empty_keys(self._runtime.hasher, self.chunk_tokens, salt, tags).extend(tokens, media=media)

    def opaque_keys(
        self, keys: Iterable[bytes | str], *, salt: str | None = None, tags: Mapping[str, str] | None = None
    ) -> Keys:
        """Keys from an engine's own, one a chunk. Each of those must cover all of the prompt up to its chunk's end."""
        self._runtime.check_open(self._session)
        return empty_keys(self._runtime.hasher, self.chunk_tokens, salt, tags, opaque=True).extend(keys)

    def chunk_keys(self, keys: Keys, *, group: str | None = None) -> list[Key]:
        """The names under which this rank stores a group's chunks, as events and tiers see them."""
        namespace = self._registration.namespace(self._group(group))
        return [Key(namespace, digest) for digest in self._checked(keys).digests]

    def lookup(
        self, keys: Keys, *, start: int = 0, end: int | None = None, seconds: float | None = None, pooled: bool = False
    ) -> Hit:
        """The longest run of tokens from `start` that every group on every rank can restore.

        It brings chunks up from backing tiers for at most `seconds`, by default the config's `lookup_seconds`.
        With `pooled` that includes a tier which workers could read themselves, so all of the hit is verified and held.
        """
        refuse_in_callback()
        return self.lookup_async(keys, start=start, end=end, seconds=seconds, pooled=pooled).result()

    def lookup_async(
        self, keys: Keys, *, start: int = 0, end: int | None = None, seconds: float | None = None, pooled: bool = False
    ) -> "Future[Hit]":
        """`lookup` without blocking. To give up, `cancel` the future, or if that is too late release its hit."""
        return self._lookup(keys, start, end, seconds, bool(pooled))

    def store(self, keys: Keys, blocks: Blocks, *, start: int = 0, end: int | None = None) -> "Future[Stored]":
        """Copy the chunks that are not cached yet, as many as there is room for, head first."""
        start, end = self._range(keys, start, end)
        return self._begin(Store(self._session, self._sources, self._tables(blocks), keys, start, end))

    def retrieve(self, hit: Hit, blocks: Blocks, *, end: int | None = None) -> "Future[Loaded]":
        """Copy a hit into this rank's blocks. No block before its start, or outside a window, is written.

        Here `end` is rounded down only to a whole block, unless there is a state, which exists only at chunks' ends.
        """
        if not isinstance(hit, Hit):
            raise InputError(f"retrieve takes the hit that lookup returned, not {type(hit).__name__}")
        layouts = self._registration.groups.values()
        unit = math.lcm(*(self.chunk_tokens if group.kind == "recurrent" else group.block_size for group in layouts))
        start, end = self._range(hit.keys, hit.start, end, limit=hit.end, unit=unit)
        if hit._scope != self._scope:
            raise InputError("the hit comes from another model or cache")
        transfer = Retrieve(self._session, self._sources, self._tables(blocks), hit.keys, start, end)
        return self._begin(transfer, finished=hit._borrow())

    def exists(self, keys: OpaqueKeys, *, group: str | None = None, as_lookup: bool = False) -> list[bool]:
        """For each key, whether some tier has this rank's chunk of one group. Nothing is held.

        For an engine with no other lookup, `as_lookup` counts the leading keys found as hits, and the rest as misses.
        """
        refuse_in_callback()
        digests, seconds = self._as_keys(keys).digests, self._runtime.config.lookup_seconds
        return self._session.exists(digests, self._group(group), seconds, bool(as_lookup))

    def put(self, keys: OpaqueKeys, blocks: Blocks, *, group: str | None = None) -> "Future[list[bool]]":
        """Store one group's chunks, each by itself, and say for each key whether it is cached now."""
        keys = self._as_keys(keys)
        tables = self._tables(blocks, [self._group(group)])
        return self._begin(Put(self._session, self._sources, tables, keys, 0, keys.tokens))

    def get(self, keys: OpaqueKeys, blocks: Blocks, *, group: str | None = None) -> "Future[list[bool]]":
        """Load one group's chunks without a lookup, and say for each key whether it arrived."""
        keys = self._as_keys(keys)
        tables = self._tables(blocks, [self._group(group)])
        return self._begin(Get(self._session, self._sources, tables, keys, 0, keys.tokens))

    def changes(self) -> "Future[Changes]":
        """Which of this rank's chunks have entered or left a tier since the last call, whoever stored them.

        Chunks that its own lookups hit are listed as stored too. The first call begins the record.
        """
        self._runtime.check_open(self._session)
        return self._session.changes()

    def export(self, name: str, blocks: Blocks) -> Export:
        """Let other processes have these computed blocks of one prompt saved, through `Cache.offload`.

        Every rank exports under the same name, which this `instance` must never use again for other KV.
        """
        self._runtime.check_open(self._session)
        if not self._registration.instance:
            # Two replicas would otherwise both answer for a "request-17", and one would store the wrong KV.
            raise InputError(
                "to export, register with an `instance` that no other engine, or later run of this one, has"
            )
        listed = {group: table.listed() for group, table in self._tables(blocks).items()}
        fenced = {group: replace(source, fence=source.copier.fence()) for group, source in self._sources.items()}
        exports = self._runtime.exports
        export = Export(exports, Model(self._runtime, self._session, fenced), checked_str("name", name), listed)
        exports.add(export)
        return export

    def close(self) -> None:
        """Finish its transfers, end its holds and unregister it, in all its bindings. Its KV stays cached."""
        self._runtime.close_session(self._session)

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.name!r}, {self.chunk_tokens} tokens a chunk>"

    def _lookup(
        self,
        keys: Keys,
        start: int,
        asked_end: int | None,
        seconds: float | None,
        pooled: bool,
        request: int | None = None,
    ) -> "Future[Hit]":
        """Lookups with the same `request` count as one, once the session has settled it."""
        start, whole_end = self._range(keys, start, asked_end)
        patience = self._runtime.config.lookup_seconds if seconds is None else checked_seconds("seconds", seconds)
        tail = max(min(keys.tokens + keys.tail_tokens, math.inf if asked_end is None else asked_end) - whole_end, 0)

        def hit(end: int, hold: Ticket | None) -> Hit:
            return Hit(keys, start, end, self._scope, hold)

        def begin(end: int) -> "Future[Hit]":
            digests, its_tail = keys.digests[: end // self.chunk_tokens], int(tail) if end == whole_end else 0
            call = calls.Lookup(self._session.owner, digests, start, patience, pooled, its_tail, request)
            return self._session.lookup(call, hit)

        hooked = HookedRequest(self.name, keys, start, whole_end, begin)
        future = hooked._through(self._runtime.plugins.hook.kvplug_lookup, self._runtime.faults)
        return future or _resolved(hit(start, None))

    def _store_own_groups(self, keys: Keys, blocks: Mapping[str, Iterable[int | None]], start: int) -> "Future[Stored]":
        """`store`, for a save that every rank runs: the first tensor-parallel rank alone writes replicated groups."""
        start, end = self._range(keys, start, None)
        own = [group for group, layout in self._registration.groups.items() if not (layout.replicated and self.rank.tp)]
        if not own:
            return _resolved(Stored(start, end))
        tables = self._tables({group: blocks[group] for group in own}, own)
        return self._begin(Store(self._session, self._sources, tables, keys, start, end))

    def _keys_of(self, digests: Sequence[bytes]) -> Keys:
        """Keys that were made in another process."""
        return Keys(self.chunk_tokens, self._runtime.hasher, tuple(digests), opaque=True)

    def _hit_of(self, keys: Keys, start: int, end: int) -> Hit:
        """A hit that another process holds."""
        return Hit(keys, start, end, self._scope)

    def _begin(self, transfer: Transfer[T], finished: Callable[[], None] = lambda: None) -> "Future[T]":
        """`finished` is called, once or more, before the future is done or when it is cancelled."""
        runtime, hooks = self._runtime, self._runtime.plugins.hook
        lane, hook = (
            (runtime.stores, hooks.kvplug_store) if transfer.to_host else (runtime.loads, hooks.kvplug_retrieve)
        )

        def run() -> T | Later[T]:
            result = transfer.run()  # what is left for later needs nothing that is held
            with runtime.faults.contained("releasing a hit"):
                finished()
            return result

        def begin(end: int) -> "Future[T]":
            if end == transfer.start:
                return _resolved(transfer.result({}))
            if end != transfer.end:
                transfer.stop_at(end)
            with runtime.admitting(self._session):
                return lane.submit(self._session, run, transfer.task)

        future = _resolved(transfer.result({}))
        try:
            request = HookedRequest(self.name, transfer.keys, transfer.start, transfer.end, begin)
            future = request._through(hook, runtime.faults) or future
        finally:
            future.add_done_callback(lambda _: finished())
        return future

    def _tables(self, blocks: Blocks, only: Iterable[str] | None = None) -> dict[str, BlockTable]:
        memory = {}
        for group in self._registration.groups if only is None else only:
            if group not in self._sources:
                raise InputError(f"group {group!r} has a layout but no memory; use the model that `bind` returns")
            memory[group] = self._sources[group].kv
            memory[group]._check_in_place()
        return block_tables(memory, blocks, self.chunk_tokens)

    def _range(
        self, keys: Keys, start: int, end: int | None, limit: int | None = None, unit: int | None = None
    ) -> tuple[int, int]:
        limit = self._checked(keys).tokens if limit is None else min(limit, self._checked(keys).tokens)
        start = checked_int("start", start, 0)
        for group, layout in self._registration.groups.items():
            if layout.kind != "recurrent" and start % layout.block_size:
                raise InputError(f"start={start} lies inside a block of group {group!r}, of {layout.block_size} tokens")
        end = limit if end is None else min(checked_int("end", end, 0), limit)
        return start, max(start, end - end % (unit or self.chunk_tokens))

    def _checked(self, keys: Keys) -> Keys:
        self._runtime.check_open(self._session)
        if not isinstance(keys, Keys):
            raise InputError(f"keys must come from `model.keys(tokens)`, not be a {type(keys).__name__}")
        if keys.chunk_tokens != self.chunk_tokens:
            raise InputError(f"the keys are for chunks of {keys.chunk_tokens} tokens, not of {self.chunk_tokens}")
        return keys

    def _as_keys(self, keys: OpaqueKeys) -> Keys:
        return self._checked(keys) if isinstance(keys, Keys) else self.opaque_keys(keys)

    def _group(self, name: str | None) -> str:
        groups = list(self._registration.groups)
        if name is None and len(groups) > 1:
            raise InputError(f"the model has several groups, so name one with `group`: {', '.join(groups)}")
        if name is not None and name not in groups:
            raise InputError(f"the model has no group {name!r}; {suggestion(name, groups)}")
        return groups[0] if name is None else name


def _resolved(value: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(value)
    return future
