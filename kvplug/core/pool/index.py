"""Which chunks the pool has, where they lie, and which of them are pinned.

`room.py` chooses the chunks to evict, and `clears.py` clears whole models.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

from kvplug.core.keys import NAMESPACE_BYTES
from kvplug.core.namespace import Identity
from kvplug.core.pool.ages import Ages
from kvplug.core.pool.families import Chunk, Family, Table
from kvplug.core.pool.order import EvictionOrder
from kvplug.core.pool.origins import Origins
from kvplug.core.pool.retentions import Retentions
from kvplug.core.pool.shares import Shares
from kvplug.core.pool.victims import Victim
from kvplug.core.registry import Shard
from kvplug.core.status import TierStatus
from kvplug.core.tiers import Location, PoolTier

CHUNKS_PER_SLICE = 256
"""How many chunks a job that frees or lists them handles between two pauses."""
_NO_CHUNKS: Table = {}


@lru_cache(maxsize=4096)
def _shared(digest: bytes) -> bytes:
    """Gives one object for equal digests, to save memory. All ranks store a chunk at about the same time."""
    return digest


class IndexWatcher(Protocol):
    """The index reports every change to it."""

    def stored(self, tier: str, keys: list[bytes]) -> None: ...
    def removed(self, tier: str, keys: list[bytes], *, were_evicted: bool) -> None: ...
    def expired(self, tier: str, keys: list[bytes]) -> None: ...
    def cleared(self, tier: str, prefix: bytes, chunks: int = 0) -> None: ...


class Index:
    """The caller holds the pool's lock. Finding chunks also works without the lock, but the result is only a hint.

    Entries are byte strings in plain dicts, so that millions of them cost the garbage collector nothing.
    """

    def __init__(
        self,
        name: str,
        tier: PoolTier,
        order: EvictionOrder,
        watcher: IndexWatcher,
        *,
        max_age_seconds: float | None = None,
        tenant_share: float | None = None,
    ) -> None:
        self.name, self.tier, self.order, self.watcher = name, tier, order, watcher
        self.origins, self.retentions = Origins(), Retentions()
        self.ages = Ages(max_age_seconds) if max_age_seconds else None
        self.shares = Shares(tenant_share, tier.capacity, self.origins) if tenant_share else None
        self.families: dict[bytes, Family] = {}
        """The family of each namespace that has chunks."""
        self.identities: dict[bytes, Identity] = {}
        """The model of each namespace that has chunks."""
        self.pins: Counter[Any] = Counter()
        """For each pinned location, how many tickets and tier calls pin it."""
        self.removed_but_pinned: dict[bytes, list[Location]] = {}
        """By key, the locations of removed chunks that are still pinned. The latest to be removed comes first."""
        self.used_bytes = self.pinned_bytes = 0
        self.chunks = self.stored_chunks = self.evicted_chunks = self.expired_chunks = 0
        self._tables: dict[bytes, Table] = {}  # by namespace
        self._reserved: dict[bytes, Location] = {}  # by key, the chunks that workers are writing
        self._free_after_use: dict[Location, bytes] = {}  # freed when the last pin or the reservation ends

    @property
    def free_bytes(self) -> int:
        return self.tier.capacity - self.used_bytes

    def status(self) -> TierStatus:
        return TierStatus(
            name=self.name,
            capacity_bytes=self.tier.capacity,
            used_bytes=self.used_bytes,
            held_bytes=self.pinned_bytes,
            chunks=self.chunks,
            stored_chunks=self.stored_chunks,
            evicted_chunks=self.evicted_chunks,
            details=self.tier.details(),
            expired_chunks=self.expired_chunks,
            retained_bytes=self.retentions.bytes,
            largest_tenants=self.origins.largest_tenants(),
        )

    # Finding

    def find(self, namespace: bytes, digests: Iterable[bytes]) -> list[Location | None]:
        return list(map(self._tables.get(namespace, _NO_CHUNKS).get, digests))

    def location_of(self, key: bytes) -> Location | None:
        return self._tables.get(key[:NAMESPACE_BYTES], _NO_CHUNKS).get(key[NAMESPACE_BYTES:])

    def has_chunk(self, shards: Iterable[Shard], digest: bytes) -> bool:
        """Whether any of the shards has the chunk."""
        return (family := self.family_of(shards)) is not None and family.has(digest)

    def cached_keys(self, shards: Sequence[Shard], digests: Sequence[bytes]) -> list[bytes]:
        """The keys that the pool has, in the order of the digests. All the shards of a chunk come together."""
        tables = [(shard.namespace, table) for shard in shards if (table := self._tables.get(shard.namespace))]
        return [namespace + digest for digest in digests for namespace, table in tables if digest in table]

    def prompt_up_to(self, shards: Sequence[Shard], digest: bytes | None) -> list[bytes]:
        """The digests of a cached chunk and of the chunks before it, head first."""
        family = self.family_of(shards)
        return list(family.lineage(digest))[::-1] if family else []

    def family_of(self, shards: Iterable[Shard]) -> Family | None:
        for shard in shards:
            if family := self.families.get(shard.namespace):
                return family
        return None

    def namespaces(self, prefix: bytes) -> list[bytes]:
        return [namespace for namespace in self._tables if namespace.startswith(prefix)]

    def in_slices(self, prefix: bytes) -> Iterator[tuple[bytes, Table]]:
        """Yields the chunks with this prefix a few at a time, with their namespace. The caller may pause in between."""
        for namespace in self.namespaces(prefix):
            digests = list(self._tables.get(namespace, _NO_CHUNKS))
            for first in range(0, len(digests), CHUNKS_PER_SLICE):
                some = digests[first : first + CHUNKS_PER_SLICE]
                if chunks := {it: at for it, at in zip(some, self.find(namespace, some), strict=True) if at}:
                    yield namespace, chunks

    # Recording use

    def touch(self, shards: Sequence[Shard], digests: Sequence[bytes], after: Sequence[bytes] = ()) -> list[bytes]:
        """Marks the keys in `after`, and then a prompt's cached chunks, as used. Returns all the keys marked."""
        keys = [*after, *self.cached_keys(shards, digests)]
        self.touch_keys(keys)
        return keys

    def touch_keys(self, keys: Sequence[bytes]) -> None:
        if not keys:
            return
        if (family := self.families.get(keys[0][:NAMESPACE_BYTES])) and family.deferred:
            for key in keys:
                family.deferred.pop(key[NAMESPACE_BYTES:], None)
        if self.shares:
            self.shares.touch(map(self.location_of, reversed(keys)))
        self.order.touch(keys)

    def link(self, shards: Sequence[Shard], previous: bytes | None, digests: Sequence[bytes]) -> None:
        """Records that these chunks follow `previous` in a prompt, so that each outlives the chunks after it."""
        if family := self.family_of(shards):
            family.link(previous and _shared(previous), map(_shared, digests))

    def defer(self, chunks: Iterable[Chunk]) -> None:
        """Marks chunks to be evicted as soon as no other chunk follows them."""
        for family, digest in chunks:
            # Touched, or the policy would name the chunk again for every store.
            self.touch_keys(family.keys_of(digest))
            family.deferred[digest] = None

    # Pinning

    def pin(self, locations: Sequence[Location], size: int) -> None:
        """Keeps chunks of `size` bytes each from being evicted or freed, until they are unpinned as often."""
        if self.shares:
            self.shares.count_pinned({location for location in locations if location not in self.pins}, size)
        before = len(self.pins)
        self.pins.update(locations)
        self.pinned_bytes += (len(self.pins) - before) * size

    def unpin(self, locations: Sequence[Location], size: int) -> None:
        if self.shares:
            self.shares.count_pinned([at for at, count in Counter(locations).items() if self.pins[at] == count], -size)
        pins, before = self.pins, len(self.pins)
        for location in locations:
            if count := pins.pop(location) - 1:
                pins[location] = count
            elif self._free_after_use and (key := self._free_after_use.pop(location, None)):
                if others := [other for other in self.removed_but_pinned.pop(key, ()) if other != location]:
                    self.removed_but_pinned[key] = others
                self.free(location)
        self.pinned_bytes -= (before - len(pins)) * size

    # Adding

    def allocate(self, size: int, tenant: str, stored_at: float) -> Location:
        """The caller has made sure that `size` bytes are free."""
        location = self.tier.allocate(size)
        self.used_bytes += size
        self.origins.add(location, size, tenant, stored_at)
        if self.shares:
            self.shares.recount(tenant)
        return location

    def reserve(self, key: bytes, size: int, tenant: str, stored_at: float) -> Location:
        """Allocates room for a chunk that a worker is about to write. The chunk is not visible yet."""
        location = self._reserved[key] = self.allocate(size, tenant, stored_at)
        return location

    @property
    def has_reservations(self) -> bool:
        return bool(self._reserved)

    def is_reserved(self, key: bytes) -> bool:
        return key in self._reserved

    def end_reservations(self, keys: Mapping[bytes, Shard], commit: bool) -> None:
        """Makes reserved chunks visible, or without `commit` frees them.

        A chunk is also freed if it was cleared meanwhile, or if a backing tier has delivered the same chunk first.
        """
        kept, cleared = {}, self._free_after_use
        for key, shard in keys.items():
            location = self._reserved.pop(key)
            was_cleared = cleared.pop(location, None) is not None
            if (
                commit
                and not was_cleared
                and key[NAMESPACE_BYTES:] not in self._tables.get(shard.namespace, _NO_CHUNKS)
            ):
                kept[key] = shard, location
            else:
                self.free(location)
        self.insert(kept)

    def discard_reservations(self, prefix: bytes, tenant: str | None = None) -> None:
        """Makes sure that the chunks which are being written, by one tenant or by all, never become visible."""
        for key, location in self._reserved.items():
            if key.startswith(prefix) and tenant in (None, self.origins.tenant_at(location)):
                self._free_after_use[location] = key

    def insert(self, chunks: Mapping[bytes, tuple[Shard, Location]]) -> None:
        """Makes chunks visible. None may be cached already. The caller must `touch` them, so that the policy knows."""
        for key, (shard, location) in chunks.items():
            table = self._tables.get(shard.namespace) or self._new_table(shard)
            table[_shared(key[NAMESPACE_BYTES:])] = location
            if self.ages or self.shares:
                self.track(location, key)
        self.chunks += len(chunks)
        self.stored_chunks += len(chunks)
        self.watcher.stored(self.name, list(chunks))

    def track(self, location: Location, key: bytes) -> None:
        """Makes a cached chunk known to `ages` and `shares`."""
        if self.ages:
            self.ages.add(location, key, self.origins.time_at(location))
        if self.shares:
            self.shares.add(location, key)

    def _new_table(self, shard: Shard) -> Table:
        family = self.families[shard.namespace] = self.family_of(shard.deployment.shards) or Family()
        table = family.tables[shard.namespace] = self._tables[shard.namespace] = {}
        self.identities[shard.namespace] = shard.identity
        return table

    # Removing

    def evict(self, victims: Sequence[Victim]) -> None:
        """Removes and frees chunks that are not pinned."""
        for _, namespace, digest, location in victims:
            table = self._tables[namespace]
            del table[digest]
            self.free(location)
            if not table:
                self.take_table(namespace)
        for family, digest in dict.fromkeys((victim.family, victim.digest) for victim in victims):
            if not family.has(digest):
                self.order.unlink(family, digest)
            elif (family, digest) == (victims[-1].family, victims[-1].digest):
                # Only some of the last chunk's shards had to go, and the others are useless without them.
                self.order.evict_next(family, digest)
        keys = [victim.namespace + victim.digest for victim in victims]
        self.chunks -= len(keys)
        self.evicted_chunks += len(keys)
        self.order.discard(keys)
        self.watcher.removed(self.name, keys, were_evicted=True)

    def remove(self, keys: Sequence[bytes]) -> None:
        """Removes cached chunks, pinned or not. The caller reports this to the watcher, since it knows the reason."""
        for key in keys:
            namespace, digest = key[:NAMESPACE_BYTES], key[NAMESPACE_BYTES:]
            table, family = self._tables[namespace], self.families[namespace]
            self.free_removed(key, table.pop(digest))
            if not table:
                self.take_table(namespace)
            if not family.has(digest):
                self.order.unlink(family, digest)
        self.chunks -= len(keys)
        self.order.discard(keys)
        self.order.ready_chunks()  # drops the entries that have just become stale

    def remove_some_expired(self) -> bool:
        """Removes a slice of the chunks that have expired. Returns False if there were none."""
        due = self.ages.take_expired(CHUNKS_PER_SLICE) if self.ages else []
        if keys := [key for location, key in due if self.location_of(key) == location]:
            self.remove(keys)
            self.expired_chunks += len(keys)
            self.watcher.expired(self.name, keys)
        return bool(due)

    def take_table(self, namespace: bytes) -> Table:
        """Makes all of a namespace's chunks invisible, and returns them. The caller frees them."""
        table = self._tables.pop(namespace)
        del self.identities[namespace], self.families.pop(namespace).tables[namespace]
        self.chunks -= len(table)
        return table

    def free_removed(self, key: bytes, location: Location) -> None:
        """Frees a chunk that is no longer visible: at once, or when the holds and copies that use it have ended."""
        if location in self.retentions.chunks:
            self.unpin([location], self.retentions.forget(location))
        if location in self.pins:
            self._free_after_use[location] = key
            self.removed_but_pinned.setdefault(key, []).insert(0, location)
        else:
            self.free(location)

    def free_when_unpinned(self, location: Location, key: bytes) -> None:
        """For a pinned chunk that never becomes visible."""
        self._free_after_use[location] = key

    def free(self, location: Location) -> None:
        self.used_bytes -= (size := self.tier.footprint_of(location))
        tenant, stored_at = self.origins.remove(location, size)
        if self.ages:
            self.ages.remove(location, stored_at)
        if self.shares:
            self.shares.remove(location, tenant)
        self.tier.free(location)
