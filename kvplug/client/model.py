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
from kvplug.client.groups import KV, layouts_of, memory_of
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
    """One rank of one model, as `Cache.register` returns it.

    Each operation covers the tokens [start, end) of a prompt. `start` is how many tokens the engine already has or has
    already stored, and `end` is rounded down to a whole chunk. Keys and block lists always begin at the prompt's first
    token, whatever `start` is.

    Loads and stores return a future. The engine must not reuse the blocks until that future is done. Bad input raises
    at once. A fault that comes later raises nothing, and gives a result of 0 tokens.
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
        """Return a model with the same registration that copies to and from `kv`. This model is unchanged."""
        self._session.check_open()
        if difference := groups_difference(layouts_of(kv), self._registration.groups):
            raise LayoutError(f"this memory does not have the layout that {self.name!r} registered: {difference}")
        return Model(Binding(self._session, memory_of(kv, self._runtime.copier)))

    def for_tails(self, block_tokens: int) -> "Model":
        """Register a second model on the same memory, whose chunks are single blocks. The caller must close it too.

        The second model keeps tails: the tokens after a prompt's last whole chunk. Give it each tail as a short prompt,
        with tags that name the chunk before the tail. `status` does not list this model, and its lookups are not
        counted.
        """
        self._session.check_open()
        size = checked_int("block_tokens", block_tokens, 1)
        registration = replace(self._registration, chunk_tokens=size, purpose="tails")
        return Model(Binding(Session(self._runtime, registration), self._binding.memory))

    def keys(
        self,
        tokens: Tokens,
        *,
        salt: str | None = None,
        tags: Mapping[str, str] | None = None,
        media: Iterable[Media] = (),
    ) -> Keys:
        """Make a prompt's keys, which lookups and stores take.

        `salt` keeps tenants apart. `tags` name whatever else changes the prompt's KV, such as a LoRA adapter. `media`
        says which tokens stand for an image or other media.
        """
        self._session.check_open()
        return self._session.empty_keys(salt, tags).extend(tokens, media=media)

    def opaque_keys(
        self, keys: Iterable[bytes | str], *, salt: str | None = None, tags: Mapping[str, str] | None = None
    ) -> Keys:
        """Make keys from the engine's own keys, for an engine that hashes its prompts itself.

        Give one key for each chunk. Each must depend on the whole prompt up to its chunk's end.
        """
        self._session.check_open()
        return empty_keys(self._runtime.hasher, self.chunk_tokens, salt, tags, opaque=True).extend(keys)

    def chunk_keys(self, keys: Keys, *, group: str | None = None) -> list[Key]:
        """Return the full keys of this rank's chunks of one group, as events and tiers see them."""
        namespace = self._registration.namespace(self._group(group))
        return [Key(namespace, digest) for digest in self._session.checked_keys(keys).digests]

    def lookup(
        self, keys: Keys, *, start: int = 0, end: int | None = None, seconds: float | None = None, pooled: bool = False
    ) -> Hit:
        """Find and hold the longest run of tokens from `start` that every group on every rank can load.

        Chunks that only a backing tier has are fetched into the pool for at most `seconds`, by default the config's
        `lookup_seconds`. Chunks in a tier that workers read themselves, such as `gds`, are fetched only with `pooled`,
        which ensures that the whole hit is verified and held.

        Release the hit when it is no longer needed, or use it in a `with` block.
        """
        refuse_in_callback()
        start, end, seconds = self._checked_lookup(keys, start, end, seconds)
        return self._session.lookup_and_wait(keys, start, end, seconds=seconds, pooled=bool(pooled))

    def lookup_async(
        self, keys: Keys, *, start: int = 0, end: int | None = None, seconds: float | None = None, pooled: bool = False
    ) -> "Future[Hit]":
        """Start a `lookup` without blocking.

        To give it up, `cancel` the future, or release its hit if the future is already done.
        """
        start, end, seconds = self._checked_lookup(keys, start, end, seconds)
        return self._session.lookup(keys, start, end, seconds=seconds, pooled=bool(pooled))

    def store(self, keys: Keys, blocks: Blocks, *, start: int = 0, end: int | None = None) -> "Future[Stored]":
        """Start copying the tokens [start, end) from `blocks` into the cache.

        Chunks that are already cached are skipped. If there is no room for all the others, the earliest are stored.
        """
        start, end = self._range(keys, start, end)
        return self._binding.store(keys, blocks, start, end)

    @overload
    def retrieve(self, hit: Hit, blocks: Blocks, *, end: int | None = None, by_layer: Literal[True]) -> LayerFuture: ...
    @overload
    def retrieve(
        self, hit: Hit, blocks: Blocks, *, end: int | None = None, by_layer: bool = False
    ) -> "Future[Loaded]": ...
    def retrieve(self, hit: Hit, blocks: Blocks, *, end: int | None = None, by_layer: bool = False) -> "Future[Loaded]":
        """Start copying a hit into this rank's `blocks`.

        No block before the hit's start is written, and none outside a sliding window. Here `end` is rounded down only
        to a whole block, unless a group has a recurrent state or a trimmed window: those exist only at the ends of
        chunks.

        With `by_layer`, the layers arrive in the order in which `PagedKV` was given them, and the future's `wait_layer`
        waits for one layer.
        """
        if not isinstance(hit, Hit):
            raise InputError(f"retrieve takes the hit that lookup returned, not {type(hit).__name__}")
        start, end = self._range(hit.keys, hit.start, end, limit=hit.end, unit=self._session.load_unit)
        if hold_of(hit).scope != self._session.scope:
            raise InputError("the hit comes from another model or cache")
        return self._binding.load(hit.keys, blocks, start, end, hold_of(hit), by_layer=bool(by_layer))

    def prefetch(self, keys: Keys, *, seconds: float = 30) -> Prefetched:
        """Bring a prompt's longest cached prefix from the backing tiers into the pool.

        The call blocks for at most `seconds`. It holds nothing afterwards, and counts as neither a hit nor a miss.
        """
        with self._fetch(keys, checked_seconds("seconds", seconds)) as hit:
            return Prefetched(0, hit.end)

    def retain(self, keys: Keys, *, seconds: float = 300) -> Retained:
        """Keep a prompt's longest cached prefix in the pool for `seconds`, as far as `retain_share` has room.

        Chunks that only a backing tier has are fetched first. Clearing and expiry still remove a retained prefix.
        """
        name, seconds = secrets.token_hex(8), checked_seconds("seconds", seconds)
        with self._fetch(keys, None):
            end = self._session.retain(keys, name, seconds)
        return Retained(0, end, partial(self._session.stop_retaining, keys.tenant, name))

    def exists(self, keys: OpaqueKeys, *, group: str | None = None, as_lookup: bool = False) -> list[bool]:
        """Say for each key whether some tier has this rank's chunk of one group. Nothing is held.

        An engine that never calls `lookup` can set `as_lookup`. `status` then counts the leading keys that were found
        as hits, and the rest as misses.
        """
        refuse_in_callback()
        return self._session.exists(self._as_keys(keys), self._group(group), bool(as_lookup))

    def put(self, keys: OpaqueKeys, blocks: Blocks, *, group: str | None = None) -> "Future[list[bool]]":
        """Store one group's chunks, each independently of the others.

        The result says for each key whether its chunk is cached now.
        """
        return self._binding.put(self._as_keys(keys), blocks, self._group(group))

    def get(
        self, keys: OpaqueKeys, blocks: Blocks, *, group: str | None = None, counted: bool = True
    ) -> "Future[list[bool]]":
        """Load one group's chunks without a lookup. The result says for each key whether its chunk arrived.

        Chunks of the model's first group count as loaded tokens in `status`. Turn `counted` off if another model counts
        the same tokens.
        """
        keys, group = self._as_keys(keys), self._group(group)
        return self._binding.get(keys, blocks, group, bool(counted) and group == next(iter(self._registration.groups)))

    def changes(self) -> "Future[Changes]":
        """Ask which of this rank's chunks have entered or left a tier since the last call, whoever stored them.

        Chunks that this model's own lookups have hit are listed as stored too. Recording begins with the first call.
        """
        self._session.check_open()
        return self._session.changes()

    def leave_notes(self, notes: Iterable[ChunkNote]) -> None:
        """Have the service keep a note about each of some of this rank's chunks, for as long as a tier has the chunk.

        Notes are kept in memory, and are passed on by `changes`. A model that begins to call `changes` is told of all
        the chunks that have a note.
        """
        self._session.check_open()
        self._session.leave_notes(list(notes))

    def export(self, name: str, blocks: Blocks) -> Export:
        """Offer the computed blocks of one prompt, so that another process can have them stored with `Cache.offload`.

        Every rank must export under the same name, and this `instance` must never use that name for other KV.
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
        """Finish this model's transfers, end its holds and unregister it.

        Its KV stays cached. Models that `bind` has made from the same registration are closed too.
        """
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
    """Gives kvplug's own code the `Binding` behind a public model."""
    return model._binding  # noqa: SLF001
