"""Which chunks the pool has, where they lie, and which of them are in use."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice
from typing import Any, Protocol

from kvplug.core.eviction import EvictionPolicy
from kvplug.core.faults import Faults
from kvplug.core.keys import NAMESPACE_BYTES
from kvplug.core.namespace import Identity
from kvplug.core.pool.ages import Ages
from kvplug.core.pool.families import Family, Table
from kvplug.core.pool.origins import Origins
from kvplug.core.pool.retentions import Retentions
from kvplug.core.pool.shares import Shares
from kvplug.core.pool.victims import Chunk, Victim, Victims
from kvplug.core.registry import Shard
from kvplug.core.status import TierStatus
from kvplug.core.steps import Steps
from kvplug.core.tiers import Location, PoolTier

_FREED_PER_SLICE = 256
_DEFERRED_PER_STEP = 128
_NO_CHUNKS: Table = {}


class IndexWatcher(Protocol):
    """Is told of every change."""

    def stored(self, tier: str, keys: list[bytes]) -> None: ...
    def removed(self, tier: str, keys: list[bytes], *, were_evicted: bool) -> None: ...
    def expired(self, tier: str, keys: list[bytes]) -> None: ...
    def cleared(self, tier: str, prefix: bytes, chunks: int = 0) -> None: ...


class Index:
    """The caller holds the pool's lock, unless it only finds chunks and takes the result as a hint.

    An entry is byte strings in plain dicts, so that millions of them cost the garbage collector nothing.
    """

    def __init__(
        self,
        name: str,
        tier: PoolTier,
        policy: EvictionPolicy,
        watcher: IndexWatcher,
        faults: Faults,
        *,
        max_age_seconds: float | None = None,
        tenant_share: float | None = None,
    ) -> None:
        self.name, self.tier = name, tier
        self.origins, self.retentions = Origins(), Retentions()
        self.ages = Ages(max_age_seconds) if max_age_seconds else None
        self.shares = Shares(tenant_share, tier.capacity, self.origins) if tenant_share else None
        self.identities: dict[bytes, Identity] = {}
        """Of each namespace that has chunks."""
        self.expired_chunks = 0
        self.policy_learns = type(policy).expect is not EvictionPolicy.expect
        self.pins: Counter[Any] = Counter()
        """By location, how many tickets and tier calls pin it."""
        self.used_bytes = self.pinned_bytes = self.chunks = self.stored_chunks = self.evicted_chunks = self.clears = 0
        self._policy, self._watcher, self._in_policy = policy, watcher, faults.contained("the eviction policy")
        self._tables: dict[bytes, Table] = {}  # these two by namespace
        self._families: dict[bytes, Family] = {}
        self._ready_to_evict: deque[Chunk] = deque()  # deferred chunks that nothing follows any more
        self._reserved: dict[bytes, Location] = {}  # by key; they are being written
        self._cleared_tables: list[tuple[bytes, Table]] = []  # out of sight, and yet to be freed
        self._cleared_links: list[dict[bytes, Any]] = []
        self._cleared_in_use: dict[Location, bytes] = {}  # freed when their pins or reservations end
        self._cleared_but_held: dict[bytes, list[Location]] = {}  # the newest first
        self._clears_by_prefix: Counter[bytes] = Counter()

    # Finding

    def find(self, namespace: bytes, digests: Iterable[bytes], also_cleared: bool = False) -> list[Location | None]:
        """With `also_cleared`, chunks that a clear has removed are found for as long as they are pinned."""
        table = self._tables.get(namespace, _NO_CHUNKS)
        if also_cleared and (self._cleared_but_held or self._cleared_tables):
            return [table.get(digest) or self._find_cleared(namespace, digest) for digest in digests]
        return list(map(table.get, digests))

    def location_of(self, key: bytes) -> Location | None:
        return self._tables.get(key[:NAMESPACE_BYTES], _NO_CHUNKS).get(key[NAMESPACE_BYTES:])

    def in_slices(self, prefix: bytes) -> Iterator[tuple[bytes, Table]]:
        """Namespaces with this prefix, and some of their chunks. The caller may pause between two slices."""
        for namespace in [namespace for namespace in self._tables if namespace.startswith(prefix)]:
            digests = list(self._tables.get(namespace, _NO_CHUNKS))
            for first in range(0, len(digests), _FREED_PER_SLICE):
                some = digests[first : first + _FREED_PER_SLICE]
                if chunks := {it: at for it, at in zip(some, self.find(namespace, some), strict=True) if at}:
                    yield namespace, chunks

    def has_chunk(self, shards: Iterable[Shard], digest: bytes) -> bool:
        """On any of the shards."""
        return (family := self._family_of(shards)) is not None and family.has(digest)

    def cached_keys(self, shards: Sequence[Shard], digests: Sequence[bytes]) -> list[bytes]:
        """In the order of the digests, with all the shards of a chunk together."""
        tables = [(shard.namespace, table) for shard in shards if (table := self._tables.get(shard.namespace))]
        return [namespace + digest for digest in digests for namespace, table in tables if digest in table]

    @property
    def has_reservations(self) -> bool:
        return bool(self._reserved)

    def is_reserved(self, key: bytes) -> bool:
        return key in self._reserved

    def prompt_up_to(self, shards: Sequence[Shard], digest: bytes | None) -> list[bytes]:
        """The digests of a cached chunk and of those before it, head first."""
        family = self._family_of(shards)
        return list(family.lineage(digest))[::-1] if family else []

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

    # The order of eviction

    def expect(self, keys_by_shard: Sequence[Sequence[bytes]]) -> None:
        with self._in_policy:
            self._policy.expect(keys_by_shard)

    def touch(self, shards: Sequence[Shard], digests: Sequence[bytes], after: Sequence[bytes] = ()) -> list[bytes]:
        """Counts a prompt's cached chunks as used: the keys `after`, and then these. Returns all those keys."""
        keys = [*after, *self.cached_keys(shards, digests)]
        self.touch_keys(keys)
        return keys

    def touch_keys(self, keys: Sequence[bytes]) -> None:
        if not keys:
            return
        if (family := self._families.get(keys[0][:NAMESPACE_BYTES])) and family.deferred:
            for key in keys:
                family.deferred.pop(key[NAMESPACE_BYTES:], None)
        self._tell_of_use(keys)

    def link(self, shards: Sequence[Shard], previous: bytes | None, digests: Sequence[bytes]) -> None:
        """These chunks follow `previous` and one another, so each must outlive those after it."""
        if family := self._family_of(shards):
            family.link(previous, digests)

    # Room

    def pin(self, locations: Sequence[Location], size: int) -> None:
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
            elif self._cleared_in_use and (key := self._cleared_in_use.pop(location, None)):
                if others := [held for held in self._cleared_but_held.pop(key, ()) if held != location]:
                    self._cleared_but_held[key] = others
                self.free(location)
        self.pinned_bytes -= (before - len(pins)) * size

    def make_room(
        self,
        demands: Sequence[int],
        tenant: str,
        budget: float = math.inf,
        shards: Sequence[Shard] = (),
        keep: Iterable[bytes] = (),
        may_pause: bool = False,
    ) -> int | None:
        """Evicts until as many of the leading demands fit as can, and says how many. It evicts nothing in vain.

        `keep` are digests of the prompt that is being stored on `shards`. They stay, and so do the chunks before them.
        With `may_pause`, a search that has deferred many chunks stops there and gives None. The next one goes on.
        """
        totals = [total for total in accumulate(demands) if total <= budget]
        while totals and totals[-1] > self.free_bytes and self._cleared_tables:
            self._free_some_cleared()
        if not totals or totals[-1] <= (free := self.free_bytes):
            return len(totals)

        family = self._family_of(shards)
        search = Victims(
            self._families,
            self.pins,
            {(family, digest) for digest in keep} if family else set(),
            _DEFERRED_PER_STEP if may_pause else math.inf,
        )
        victims, free_after = [], [free]

        def take(chosen: Iterable[Victim]) -> None:
            for victim in chosen:
                victims.append(victim)
                free_after.append(free_after[-1] + self.tier.footprint_of(victim.location))
                if free_after[-1] >= totals[-1]:
                    break

        if self.shares and (excess := self.shares.excess(tenant, totals[-1])):
            take(self._over_their_shares(search, excess))
            # Beyond its share, a tenant gets nothing from those within theirs.
            allowed = max(free_after[-1], totals[-1] - excess.get(tenant, 0))
            totals = [total for total in totals if total <= allowed]
        if totals and free_after[-1] < totals[-1]:
            take(search.choose(self._still_ready_to_evict(), self._policy_order()))
        met = [total for total in totals if total <= free_after[-1]]
        self._defer(search.newly_deferred)
        if self.retentions.chunks:
            self._pass_over_retained(search.in_use)
        if search.has_stopped_early:
            return None
        self._evict(victims[: next(count for count, free in enumerate(free_after) if not met or free >= met[-1])])
        return len(met)

    def allocate(self, size: int, tenant: str, stored_at: float) -> Location:
        location = self.tier.allocate(size)
        self.used_bytes += size
        self.origins.add(location, size, tenant, stored_at)
        if self.shares:
            self.shares.recount(tenant)
        return location

    def free(self, location: Location) -> None:
        self.used_bytes -= (size := self.tier.footprint_of(location))
        tenant, stored_at = self.origins.remove(location, size)
        if self.ages:
            self.ages.remove(location, stored_at)
        if self.shares:
            self.shares.remove(location, tenant)
        self.tier.free(location)

    def free_when_unpinned(self, location: Location, key: bytes) -> None:
        """For a pinned chunk that is in no table."""
        self._cleared_in_use[location] = key

    def reserve(self, key: bytes, size: int, tenant: str, stored_at: float) -> Location:
        location = self._reserved[key] = self.allocate(size, tenant, stored_at)
        return location

    def end_reservations(self, keys: Mapping[bytes, Shard], commit: bool) -> None:
        """A chunk that was cleared meanwhile, or has come up from a backing tier, is not kept."""
        kept, cleared = {}, self._cleared_in_use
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

    def insert(self, chunks: Mapping[bytes, tuple[Shard, Location]]) -> None:
        """Makes chunks visible. None of them may be cached already. The policy learns of them by a `touch`."""
        for key, (shard, location) in chunks.items():
            (self._tables.get(shard.namespace) or self._new_table(shard))[key[NAMESPACE_BYTES:]] = location
            if self.ages or self.shares:
                self.track(location, key)
        self.chunks += len(chunks)
        self.stored_chunks += len(chunks)
        self._watcher.stored(self.name, list(chunks))

    def track(self, location: Location, key: bytes) -> None:
        """Makes a cached chunk known to `ages` and `shares`."""
        if self.ages:
            self.ages.add(location, key, self.origins.stored_at[location])
        if self.shares:
            self.shares.add(location, key)

    # Clearing

    def clear(self, prefix: bytes) -> int:
        """Takes the chunks out of sight at once, and says how many. `free_cleared` then frees them."""
        self.clears += 1
        self._clears_by_prefix[prefix] += 1
        self.discard_reservations(prefix)
        count = 0
        for namespace in [namespace for namespace in self._tables if namespace.startswith(prefix)]:
            table, family = self._tables[namespace], self._families[namespace]
            self._drop_table(namespace)
            self._cleared_tables.append((namespace, table))
            count += len(table)
            if not family.tables:
                self._cleared_links += filter(None, (family.parents, family.child_counts, family.deferred))
        self.chunks -= count
        self._watcher.cleared(self.name, prefix, count)
        return count

    def discard_reservations(self, prefix: bytes, tenant: str | None = None) -> None:
        """The chunks that are being written, for one tenant or for all, will not be kept."""
        for key, location in self._reserved.items():
            if key.startswith(prefix) and tenant in (None, self.origins.tenant_at(location)):
                self._cleared_in_use[location] = key

    def remove(self, keys: Sequence[bytes]) -> None:
        """Clears these cached chunks. The caller tells the watcher why."""
        for key in keys:
            namespace, digest = key[:NAMESPACE_BYTES], key[NAMESPACE_BYTES:]
            table, family = self._tables[namespace], self._families[namespace]
            self._free_cleared(key, table.pop(digest))
            if not table:
                self._drop_table(namespace)
            if not family.has(digest) and (parent := family.unlink(digest)):
                self._ready_to_evict.append((family, parent))
        self.chunks -= len(keys)
        self._discard(keys)
        self._still_ready_to_evict()  # which drops those that have gone too

    def remove_some_expired(self) -> bool:
        """False if none was due."""
        due = self.ages.take_expired(_FREED_PER_SLICE) if self.ages else []
        if keys := [key for location, key in due if self.location_of(key) == location]:
            self.remove(keys)
            self.expired_chunks += len(keys)
            self._watcher.expired(self.name, keys)
        return bool(due)

    def clears_of(self, namespace: bytes) -> int:
        counts = self._clears_by_prefix
        return sum(counts[prefix] for prefix in counts if namespace.startswith(prefix)) if counts else 0

    def free_cleared(self) -> Steps[None]:
        while self._cleared_tables:
            self._free_some_cleared()
            yield None
        # Dropping a dict of millions would free them all in one go.
        while self._cleared_links:
            links = self._cleared_links[-1]
            for _ in range(min(len(links), 16 * _FREED_PER_SLICE)):
                links.popitem()
            if not links:
                self._cleared_links.pop()
            yield None

    def _free_some_cleared(self) -> None:
        namespace, table = self._cleared_tables[-1]
        stored_again, gone = self._tables.get(namespace, _NO_CHUNKS), []
        for _ in range(min(len(table), _FREED_PER_SLICE)):
            digest, location = table.popitem()
            self._free_cleared(namespace + digest, location)
            if digest not in stored_again:
                gone.append(namespace + digest)
        if not table:
            self._cleared_tables.pop()
        self._discard(gone)

    def _free_cleared(self, key: bytes, location: Location) -> None:
        """At once, or when the holds and copies that use it have ended."""
        if location in self.retentions.chunks:
            self.unpin([location], self.retentions.forget(location))
        if location in self.pins:
            self._cleared_in_use[location] = key
            self._cleared_but_held.setdefault(key, []).insert(0, location)
        else:
            self.free(location)

    def _find_cleared(self, namespace: bytes, digest: bytes) -> Location | None:
        unfreed = (table.get(digest) for its_namespace, table in self._cleared_tables if its_namespace == namespace)
        return next(
            (at for at in chain(unfreed, self._cleared_but_held.get(namespace + digest, ())) if at in self.pins), None
        )

    @property
    def free_bytes(self) -> int:
        return self.tier.capacity - self.used_bytes

    def _family_of(self, shards: Iterable[Shard]) -> Family | None:
        for shard in shards:
            if family := self._families.get(shard.namespace):
                return family
        return None

    def _new_table(self, shard: Shard) -> Table:
        family = self._families[shard.namespace] = self._family_of(shard.deployment.shards) or Family()
        table = family.tables[shard.namespace] = self._tables[shard.namespace] = {}
        self.identities[shard.namespace] = shard.identity
        return table

    def _drop_table(self, namespace: bytes) -> None:
        del self._tables[namespace], self.identities[namespace], self._families.pop(namespace).tables[namespace]

    def _still_ready_to_evict(self) -> Iterator[Chunk]:
        def is_ready(chunk: Chunk) -> bool:
            return bool(chunk[0].tables) and chunk[1] in chunk[0].deferred

        while self._ready_to_evict and not is_ready(self._ready_to_evict[0]):
            self._ready_to_evict.popleft()
        return filter(is_ready, self._ready_to_evict)

    def _policy_order(self) -> Iterator[bytes]:
        with self._in_policy:
            # A policy may name keys for ever.
            yield from map(bytes, islice(self._policy.victims(), self.chunks))

    def _over_their_shares(self, search: Victims, excess: dict[str, int]) -> Iterator[Victim]:
        """Chunks of the tenants in `excess`, which it lowers as it goes."""
        assert self.shares
        # Those of other tenants may stay at its front for long, and keep the ones that have gone from being dropped.
        self._ready_to_evict = deque(dict.fromkeys(self._still_ready_to_evict()))
        tenant_at = self.origins.tenant_at
        ready = (
            (family, digest)
            for family, digest in self._ready_to_evict
            if any(excess.get(tenant_at(table[digest]), 0) > 0 for table in family.tables.values() if digest in table)
        )
        for victim in search.among(ready, self.shares.keys_to_evict(excess, self._policy_order(), self.location_of)):
            if (tenant := tenant_at(victim.location)) in excess:
                excess[tenant] -= self.tier.footprint_of(victim.location)
            yield victim

    def _defer(self, chunks: Iterable[Chunk]) -> None:
        for family, digest in chunks:
            family.deferred[digest] = None
            # So that the policy does not name it again for every store.
            self._tell_of_use(family.keys_of(digest))

    def _pass_over_retained(self, victims: Iterable[Victim]) -> None:
        """Or the policy would name them first for every store, for as long as they are retained."""
        for family, digest in {(it.family, it.digest) for it in victims if it.location in self.retentions.chunks}:
            self.touch_keys(family.keys_of(digest))

    def _tell_of_use(self, keys: Sequence[bytes]) -> None:
        if keys:
            if self.shares:
                self.shares.touch(list(filter(None, map(self.location_of, keys))))
            with self._in_policy:
                self._policy.touch(keys)

    def _evict(self, victims: Sequence[Victim]) -> None:
        for _, namespace, digest, location in victims:
            table = self._tables[namespace]
            del table[digest]
            self.free(location)
            if not table:
                self._drop_table(namespace)
        for family, digest in dict.fromkeys((victim.family, victim.digest) for victim in victims):
            if not family.has(digest):
                if parent := family.unlink(digest):
                    self._ready_to_evict.append((family, parent))
            elif (family, digest) == (victims[-1].family, victims[-1].digest):
                # Only some of its ranks had to go, and the rest is of no use.
                family.deferred[digest] = None
                self._ready_to_evict.appendleft((family, digest))
        keys = [victim.namespace + victim.digest for victim in victims]
        self.chunks -= len(keys)
        self.evicted_chunks += len(keys)
        self._discard(keys)
        self._watcher.removed(self.name, keys, were_evicted=True)

    def _discard(self, keys: Iterable[bytes]) -> None:
        with self._in_policy:
            for key in keys:
                self._policy.discard(key)
