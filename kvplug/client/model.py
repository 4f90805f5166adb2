"""One rank of one model, and what can be done with its KV."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import TypeVar

from kvplug.client.blocks import Blocks, BlockTable, ChunkBlocks, block_tables
from kvplug.client.groups import KV, bound_sources, layouts_of
from kvplug.client.hooked import HookedRequest
from kvplug.client.results import Hit, Loaded, Stored
from kvplug.client.runtime import Runtime
from kvplug.client.session import Session, Ticket
from kvplug.client.transfers import Presence, Source, Transfer, resolved
from kvplug.core.errors import InputError, LayoutError, checked_int, suggestion
from kvplug.core.keys import Key, Keys, Media, Tokens
from kvplug.core.layout import Layout, Rank
from kvplug.core.prefix import longest_end
from kvplug.core.registry import groups_difference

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
        return Keys.empty(self._runtime.hasher, self.chunk_tokens, salt, tags).extend(tokens, media=media)

    def opaque_keys(
        self, keys: Iterable[bytes | str], *, salt: str | None = None, tags: Mapping[str, str] | None = None
    ) -> Keys:
        """Keys from an engine's own, one a chunk. Each of those must cover all of the prompt up to its chunk's end."""
        self._runtime.check_open(self._session)
        return Keys.empty(self._runtime.hasher, self.chunk_tokens, salt, tags, opaque=True).extend(keys)

    def chunk_keys(self, keys: Keys, *, group: str | None = None) -> list[Key]:
        """The names under which this rank stores a group's chunks, as events and tiers see them."""
        namespace = self._registration.namespace(self._group(group))
        return [Key(namespace, digest) for digest in self._checked(keys).digests]

    def lookup(self, keys: Keys, *, start: int = 0, end: int | None = None) -> Hit:
        """The longest run of tokens from `start` that every group on every rank can restore."""
        return self.lookup_async(keys, start=start, end=end).result()

    def lookup_async(self, keys: Keys, *, start: int = 0, end: int | None = None) -> "Future[Hit]":
        """`lookup` without blocking. To give up, `cancel` the future, or if that is too late release its hit."""
        start, end = self._range(keys, start, end)

        def begin(end: int) -> "Future[Hit]":
            found = self._session.lookup(keys.digests[: end // self.chunk_tokens], start)
            hold = None if found.hold is None else Ticket(self._session, found.hold)
            return resolved(Hit(keys, start, found.end, self._scope, hold))

        request = HookedRequest(self.name, keys, start, end, begin)
        future = request._through(self._runtime.plugins.hook.kvplug_lookup, self._runtime.faults)
        return future or resolved(Hit(keys, start, start, self._scope))

    def store(self, keys: Keys, blocks: Blocks, *, start: int = 0, end: int | None = None) -> "Future[Stored]":
        """Copy the chunks that are not cached yet, as many as there is room for, head first."""
        start, end = self._range(keys, start, end)
        tables = self._tables(self._registration.groups, blocks)
        return self._transfer(
            keys,
            start,
            end,
            select=lambda end: {group: table.to_store(start, end) for group, table in tables.items()},
            result=lambda cached: Stored(start, self._restorable(cached, start)),
            to_host=True,
        )

    def retrieve(self, hit: Hit, blocks: Blocks, *, end: int | None = None) -> "Future[Loaded]":
        """Copy a hit into this rank's blocks. No block before its start, or outside a window, is written."""
        if not isinstance(hit, Hit):
            raise InputError(f"retrieve takes the hit that lookup returned, not {type(hit).__name__}")
        start, end = self._range(hit.keys, hit.start, hit.end if end is None else end, limit=hit.end)
        if hit._scope != self._scope:
            raise InputError("the hit comes from another model or cache")
        tables = self._tables(self._registration.groups, blocks)

        def delivered(present: Presence) -> int:
            reached = self._restorable(present, start)
            # Blocks were picked for the window or state at the very end, so such a load is all or nothing.
            needs_end = any(layout.kind != "full" for layout in self._registration.groups.values())
            whole = all(reached == len(flags) * self.chunk_tokens for flags in present.values())
            return reached if whole or not needs_end else start

        return self._transfer(
            hit.keys,
            start,
            end,
            select=lambda end: {group: table.to_load(start, end) for group, table in tables.items()},
            result=lambda present: Loaded(start, delivered(present)),
            to_host=False,
            useful=lambda present: delivered(present) // self.chunk_tokens,
            hit=hit,
        )

    def exists(self, keys: OpaqueKeys, *, group: str | None = None) -> list[bool]:
        """For each key, whether this rank's chunk of one group is cached. Nothing is held."""
        return self._session.exists(self._as_keys(keys).digests)[self._group(group)]

    def put(self, keys: OpaqueKeys, blocks: Blocks, *, group: str | None = None) -> "Future[list[bool]]":
        """Store one group's chunks, each by itself, and say for each key whether it is cached now."""
        return self._per_key(self._as_keys(keys), blocks, self._group(group), to_host=True)

    def get(self, keys: OpaqueKeys, blocks: Blocks, *, group: str | None = None) -> "Future[list[bool]]":
        """Load one group's chunks without a lookup, and say for each key whether it arrived."""
        return self._per_key(self._as_keys(keys), blocks, self._group(group), to_host=False)

    def close(self) -> None:
        """Finish its transfers, end its holds and unregister it, in all its bindings. Its KV stays cached."""
        self._runtime.close_session(self._session)

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.name!r}, {self.chunk_tokens} tokens a chunk>"

    def _per_key(self, keys: Keys, blocks: Blocks, group: str, to_host: bool) -> "Future[list[bool]]":
        table = self._tables([group], blocks)[group]
        return self._transfer(
            keys,
            0,
            keys.tokens,
            select=lambda end: {group: table.for_keys(end // self.chunk_tokens, loading=not to_host)},
            result=lambda present: (present.get(group, []) + [False] * len(keys))[: len(keys)],
            to_host=to_host,
        )

    def _transfer(
        self,
        keys: Keys,
        start: int,
        end: int,
        *,
        select: Callable[[int], dict[str, ChunkBlocks]],
        result: Callable[[Presence], T],
        to_host: bool,
        useful: Callable[[Presence], int] | None = None,
        hit: Hit | None = None,
    ) -> "Future[T]":
        """`select` picks the blocks up to an end, and `result` says what it means that some chunks got through."""
        runtime, nothing = self._runtime, result({})
        # Before the hooks, so that the caller's mistakes raise and are not counted as a plugin's.
        selected = select(end) if end > start else {}
        give_back = hit._borrow() if hit else lambda: None

        def begin(shortened: int) -> "Future[T]":
            if shortened == start:
                give_back()
                return resolved(nothing)
            blocks = selected if shortened == end else select(shortened)
            digests = keys.digests[: shortened // self.chunk_tokens]
            transfer = Transfer(self._session, runtime.mover, self._sources, digests, blocks)
            with runtime.admitting(self._session):
                if to_host:
                    return runtime.stores.submit(self._session, lambda: result(transfer.store()), nothing, give_back)
                return runtime.loads.submit(self._session, lambda: result(transfer.load(useful)), nothing, give_back)

        hook = runtime.plugins.hook.kvplug_store if to_host else runtime.plugins.hook.kvplug_retrieve
        future = None
        try:
            future = HookedRequest(self.name, keys, start, end, begin)._through(hook, runtime.faults)
        finally:
            if future is None:
                give_back()
        return future or resolved(nothing)

    def _restorable(self, present: Presence, start: int) -> int:
        parts = [(self._registration.groups[group], flags) for group, flags in present.items()]
        return longest_end(parts, start, self.chunk_tokens)

    def _tables(self, groups: Iterable[str], blocks: Blocks) -> dict[str, BlockTable]:
        memory = {}
        for group in groups:
            if group not in self._sources:
                raise InputError(f"group {group!r} has a layout but no memory; use the model that `bind` returns")
            memory[group] = self._sources[group].kv
            memory[group]._check_in_place()
        return block_tables(memory, blocks, self.chunk_tokens)

    def _range(self, keys: Keys, start: int, end: int | None, limit: int | None = None) -> tuple[int, int]:
        limit = self._checked(keys).tokens if limit is None else min(limit, self._checked(keys).tokens)
        start = checked_int("start", start, 0)
        for group, layout in self._registration.groups.items():
            if layout.kind != "recurrent" and start % layout.block_size:
                raise InputError(f"start={start} lies inside a block of group {group!r}, of {layout.block_size} tokens")
        end = limit if end is None else min(checked_int("end", end, 0), limit)
        return start, max(start, end - end % self.chunk_tokens)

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
