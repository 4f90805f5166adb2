"""One rank of one model, and what can be done with its KV."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Literal, overload

from msgspec.structs import replace

from kvplug.client.binding import Binding, ForeignKeys
from kvplug.client.blocks import Blocks
from kvplug.client.exports import BlockLists, Export, HeldBlocks
from kvplug.client.groups import KV, bound_sources, layouts_of
from kvplug.client.layer_loads import LayerFuture
from kvplug.client.results import Hit, Loaded, Prefetched, Retained, Stored, hold_of
from kvplug.client.session import Session
from kvplug.core.errors import InputError, LayoutError, checked_int, checked_seconds, checked_str, suggestion
from kvplug.core.events import Changes, ChunkNote
from kvplug.core.keys import Key, Keys, Media, Tokens, empty_keys
from kvplug.core.layout import Layout, Rank, groups_difference
from kvplug.core.ranges import MAX_BLOCKS
from kvplug.core.threads import refuse_in_callback

OpaqueKeys = Keys | Iterable[bytes | str]


class Model:
    """From `Cache.register`.

    Operations cover the tokens [start, end) of a prompt: `start` is what the engine already has or has already stored,
    and `end` is rounded down to a whole chunk. Keys and block lists always begin at the prompt's first token.
    Leave the blocks alone until the future is done. Bad input raises at once; a later fault gives 0 tokens.
    """

    def __init__(self, binding: Binding) -> None:
        self._binding, self._session = binding, binding.session
        self._runtime, self._registration = binding.session.runtime, binding.session.registration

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
        self._session.check_open()
        if difference := groups_difference(layouts_of(kv), self._registration.groups):
            raise LayoutError(f"this memory does not have the layout that {self.name!r} registered: {difference}")
        return Model(Binding(self._session, bound_sources(kv, self._runtime.copier)))

    def for_tails(self, block_tokens: int) -> "Model":
        """A second model on the same memory, whose chunks are single blocks. Close it too.

        It keeps what follows a prompt's last whole chunk, as a short prompt whose tags name that chunk.
        `status` does not list it, and its lookups are not counted.
        """
        self._session.check_open()
        size = checked_int("block_tokens", block_tokens, 1)
        registration = replace(self._registration, chunk_tokens=size, purpose="tails")
        return Model(Binding(Session(self._runtime, registration), self._binding.sources))

    def keys(
        self,
        tokens: Tokens,
        *,
        salt: str | None = None,
        tags: Mapping[str, str] | None = None,
        media: Iterable[Media] = (),
    ) -> Keys:
        """A prompt's keys. `salt` keeps tenants apart; `tags` name whatever else changes its KV, such as a LoRA."""
        self._session.check_open()
        return self._session.empty_keys(salt, tags).extend(tokens, media=media)

    def opaque_keys(
        self, keys: Iterable[bytes | str], *, salt: str | None = None, tags: Mapping[str, str] | None = None
    ) -> Keys:
        """Keys from an engine's own, one a chunk. Each of those must cover all of the prompt up to its chunk's end."""
        self._session.check_open()
        return empty_keys(self._runtime.hasher, self.chunk_tokens, salt, tags, opaque=True).extend(keys)

    def chunk_keys(self, keys: Keys, *, group: str | None = None) -> list[Key]:
        """The names under which this rank stores a group's chunks, as events and tiers see them."""
        namespace = self._registration.namespace(self._group(group))
        return [Key(namespace, digest) for digest in self._session.checked_keys(keys).digests]

    def lookup(
        self, keys: Keys, *, start: int = 0, end: int | None = None, seconds: float | None = None, pooled: bool = False
    ) -> Hit:
        """The longest run of tokens from `start` that every group on every rank can restore.

        It brings chunks up from backing tiers for at most `seconds`, by default the config's `lookup_seconds`.
        With `pooled` that includes a tier which workers could read themselves, so all of the hit is verified and held.
        """
        refuse_in_callback()
        start, end, seconds = self._checked_lookup(keys, start, end, seconds)
        return self._session.lookup_and_wait(keys, start, end, seconds=seconds, pooled=bool(pooled))

    def lookup_async(
        self, keys: Keys, *, start: int = 0, end: int | None = None, seconds: float | None = None, pooled: bool = False
    ) -> "Future[Hit]":
        """`lookup` without blocking. To give up, `cancel` the future, or if that is too late release its hit."""
        start, end, seconds = self._checked_lookup(keys, start, end, seconds)
        return self._session.lookup(keys, start, end, seconds=seconds, pooled=bool(pooled))

    def store(self, keys: Keys, blocks: Blocks, *, start: int = 0, end: int | None = None) -> "Future[Stored]":
        """Copy the chunks that are not cached yet, as many as there is room for, head first."""
        start, end = self._range(keys, start, end)
        return self._binding.store(keys, blocks, start, end)

    @overload
    def retrieve(self, hit: Hit, blocks: Blocks, *, end: int | None = None, by_layer: Literal[True]) -> LayerFuture: ...
    @overload
    def retrieve(
        self, hit: Hit, blocks: Blocks, *, end: int | None = None, by_layer: bool = False
    ) -> "Future[Loaded]": ...
    def retrieve(self, hit: Hit, blocks: Blocks, *, end: int | None = None, by_layer: bool = False) -> "Future[Loaded]":
        """Copy a hit into this rank's blocks. No block before its start, or outside a window, is written.

        Here `end` is rounded down only to a whole block, unless there is a state, which exists only at chunks' ends.
        With `by_layer`, the layers arrive in the order in which they were given, and the future has `wait_layer`.
        """
        if not isinstance(hit, Hit):
            raise InputError(f"retrieve takes the hit that lookup returned, not {type(hit).__name__}")
        start, end = self._range(hit.keys, hit.start, end, limit=hit.end, unit=self._session.load_unit)
        if hold_of(hit).scope != self._session.scope:
            raise InputError("the hit comes from another model or cache")
        return self._binding.load(hit.keys, blocks, start, end, hold_of(hit), by_layer=bool(by_layer))

    def prefetch(self, keys: Keys, *, seconds: float = 30) -> Prefetched:
        """Bring a prompt's longest prefix from the backing tiers into the pool, for at most `seconds`.

        It waits for that, holds nothing afterwards, and counts as neither a hit nor a miss.
        """
        with self._fetch(keys, checked_seconds("seconds", seconds)) as hit:
            return Prefetched(0, hit.end)

    def retain(self, keys: Keys, *, seconds: float = 300) -> Retained:
        """Keep a prompt's longest cached prefix in the pool for `seconds`, as far as `retain_share` has room.

        What only a backing tier has is fetched first, as by a lookup. Clearing and expiry still remove it.
        """
        name, seconds = secrets.token_hex(8), checked_seconds("seconds", seconds)
        with self._fetch(keys, None):
            end = self._session.retain(keys, name, seconds)
        return Retained(0, end, partial(self._session.stop_retaining, keys.tenant, name))

    def exists(self, keys: OpaqueKeys, *, group: str | None = None, as_lookup: bool = False) -> list[bool]:
        """For each key, whether some tier has this rank's chunk of one group. Nothing is held.

        For an engine with no other lookup, `as_lookup` counts the leading keys found as hits, and the rest as misses.
        """
        refuse_in_callback()
        return self._session.exists(self._as_keys(keys), self._group(group), bool(as_lookup))

    def put(self, keys: OpaqueKeys, blocks: Blocks, *, group: str | None = None) -> "Future[list[bool]]":
        """Store one group's chunks, each by itself, and say for each key whether it is cached now."""
        return self._binding.put(self._as_keys(keys), blocks, self._group(group))

    def get(
        self, keys: OpaqueKeys, blocks: Blocks, *, group: str | None = None, counted: bool = True
    ) -> "Future[list[bool]]":
        """Load one group's chunks without a lookup, and say for each key whether it arrived.

        The first group's chunks count as loaded tokens in `status`. Turn `counted` off if another model counts them.
        """
        keys, group = self._as_keys(keys), self._group(group)
        return self._binding.get(keys, blocks, group, bool(counted) and group == next(iter(self._registration.groups)))

    def changes(self) -> "Future[Changes]":
        """Which of this rank's chunks have entered or left a tier since the last call, whoever stored them.

        Chunks that its own lookups hit are listed as stored too. The first call begins the record.
        """
        self._session.check_open()
        return self._session.changes()

    def leave_notes(self, notes: Iterable[ChunkNote]) -> None:
        """Have the service keep something about each of this rank's chunks, in memory, while a tier has the chunk.

        Whoever follows `changes` gets the notes, and at its start is told of all the chunks that have one.
        """
        self._session.check_open()
        self._session.leave_notes(list(notes))

    def export(self, name: str, blocks: Blocks) -> Export:
        """Let other processes have these computed blocks of one prompt saved, through `Cache.offload`.

        Every rank exports under the same name, which this `instance` must never use again for other KV.
        """
        self._session.check_open()
        if not self._registration.instance:
            # Two replicas would otherwise both answer for a "request-17", and one would store the wrong KV.
            raise InputError(
                "to export, register with an `instance` that no other engine, or later run of this one, has"
            )
        listed = {group: table.listed() for group, table in self._binding.tables(blocks, MAX_BLOCKS).items()}
        fenced, chunk_tokens = self._binding.fenced(), self.chunk_tokens

        def store(digests: Sequence[bytes], tenant: str, asked: BlockLists) -> "Future[Stored]":
            return fenced.store(ForeignKeys(digests, tenant), asked, 0, len(digests) * chunk_tokens)

        owner = self._session.owner.number
        return self._runtime.exports.add(
            HeldBlocks(checked_str("name", name), owner, self._registration, listed, store)
        )

    def close(self) -> None:
        """Finish its transfers, end its holds and unregister it, in all its bindings. Its KV stays cached."""
        self._session.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.name!r}, {self.chunk_tokens} tokens a chunk>"

    def _fetch(self, keys: Keys, seconds: float | None) -> Hit:
        refuse_in_callback()
        keys = self._session.checked_keys(keys)
        return self._session.lookup(keys, 0, None, seconds=seconds, pooled=True, is_counted=False).result()

    def _checked_lookup(
        self, keys: Keys, start: int, end: int | None, seconds: float | None
    ) -> tuple[int, int | None, float | None]:
        self._session.checked_keys(keys)
        start = checked_int("start", start, 0)
        self._session.check_start(start)
        end = None if end is None else checked_int("end", end, 0)
        return start, end, None if seconds is None else checked_seconds("seconds", seconds)

    def _range(
        self, keys: Keys, start: int, end: int | None, limit: int | None = None, unit: int | None = None
    ) -> tuple[int, int]:
        tokens = self._session.checked_keys(keys).tokens
        limit = tokens if limit is None else min(limit, tokens)
        start = checked_int("start", start, 0)
        self._session.check_start(start)
        end = limit if end is None else min(checked_int("end", end, 0), limit)
        return start, max(start, end - end % (unit or self.chunk_tokens))

    def _as_keys(self, keys: OpaqueKeys) -> Keys:
        return self._session.checked_keys(keys) if isinstance(keys, Keys) else self.opaque_keys(keys)

    def _group(self, name: str | None) -> str:
        groups = list(self._registration.groups)
        if name is None and len(groups) > 1:
            raise InputError(f"the model has several groups, so name one with `group`: {', '.join(groups)}")
        if name is not None and name not in groups:
            raise InputError(f"the model has no group {name!r}; {suggestion(name, groups)}")
        return groups[0] if name is None else name


def binding_of(model: Model) -> Binding:
    """The way from a public model to the internal API."""
    return model._binding  # noqa: SLF001
