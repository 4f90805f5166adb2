"""The pool's lock, and all that pins or reserves room in it: holds, leases, retentions and tiers' calls."""

import threading
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice, takewhile
from operator import attrgetter
from typing import Literal, Protocol

from kvplug.core.errors import ClosedError
from kvplug.core.faults import Faults
from kvplug.core.pool.clears import Clears
from kvplug.core.pool.erasures import Erasures
from kvplug.core.pool.index import Index
from kvplug.core.pool.retentions import Addition, RetentionName
from kvplug.core.pool.room import make_room
from kvplug.core.pool.tickets import PendingStore, Ticket, Tickets
from kvplug.core.registry import Shard
from kvplug.core.steps import Steps, without_pauses
from kvplug.core.tiers import Location

# The share of the pool that all holds together may pin, so that stores still find room. A single hit may pin it all.
HOLD_SHARE = 0.75

_NONE: Mapping[int, int] = {}
_size_of = attrgetter("size")


class CopyWatcher(Protocol):
    def transferred(self, tier: str, operation: Literal["read", "write"], size: int, seconds: float) -> None: ...


class Pool:
    """The caller of every method holds `lock`. No code may block, or resolve a future, while it holds the lock."""

    def __init__(
        self, index: Index, tickets: Tickets, watcher: CopyWatcher, faults: Faults, retain_share: float
    ) -> None:
        self.lock = threading.Lock()
        self.clears, self.erasures, self.retain_share = Clears(index), Erasures(), retain_share
        self.index, self.tickets, self.faults = index, tickets, faults
        self._watcher, self._allocating = watcher, faults.contained(f"allocating in tier {index.name!r}")
        self._pinning_tickets: set[int] = set()
        # The bytes that each owner's hits pin; a chunk in two hits counts twice.
        self._held_bytes: Counter[int] = Counter()
        self._to_unpin: list[tuple[int, list[Location]]] = []  # the `pinned` lists of tickets that have ended

    @property
    def unpinned_bytes(self) -> int:
        return self.index.tier.capacity - self.index.pinned_bytes

    def room_for(self, tenant: str) -> int:
        """How many bytes one prompt of this tenant can be given."""
        if (shares := self.index.shares) is None:
            return self.unpinned_bytes
        return max(min(self.unpinned_bytes, self.max_bytes_of(tenant) - shares.pinned_bytes[tenant]), 0)

    def max_bytes_of(self, tenant: str) -> int:
        index = self.index
        return index.shares.max_bytes(tenant, index.used_bytes) if index.shares else index.tier.capacity

    def hit_budget(self, owner: int, ticket: int | None = None, promised: Mapping[int, int] = _NONE) -> int | None:
        """How many more bytes the hit of `ticket`, or a new hit, may pin. None if no other hit pins or awaits any room.

        `promised` has, by owner, the bytes that queued reads are about to pin. Each owner can always have an equal part
        of `HOLD_SHARE`, whatever other owners hold, as long as that much of the pool is unpinned.
        """
        if len(self._pinning_tickets) == (ticket in self._pinning_tickets) and not promised:
            return None
        share, held = int(self.index.tier.capacity * HOLD_SHARE), self._held_bytes
        taken = self.index.pinned_bytes + sum(promised.values())
        owners = len({owner, *held, *promised})
        own_part = share // owners - held[owner] - promised.get(owner, 0) if owners > 1 else 0
        return max(share - taken, min(own_part, self.unpinned_bytes), 0)

    def fetch_budget(self, owner: int, ticket: int) -> int:
        """Like `hit_budget`, but never None. For chunks that a search has yet to bring into the pool."""
        budget = self.hit_budget(owner, ticket)
        return self.unpinned_bytes if budget is None else budget

    # Holds and leases

    def open_hold(self, owner: int) -> int:
        return self.tickets.add(Ticket(owner), expires=True)

    def open_lease(self, owner: int) -> int:
        return self.tickets.add(Ticket(owner), expires=False)

    @contextmanager
    def lease_for_search(self, owner: int) -> Iterator[int]:
        """A lease that pins what a search finds, until the handler has pinned it under the ticket of its answer."""
        number = self.open_lease(owner)
        try:
            yield number
        finally:
            self.end_at_once(number)

    def pin(self, number: int, shard: Shard, locations: list[Location], *, is_copied: bool = False) -> None:
        """Pins cached chunks under the ticket `number`. Does nothing if that ticket has ended."""
        if locations and (ticket := self.tickets.open.get(number)):
            ticket.pinned.append((shard.size, locations))
            if is_copied:
                ticket.copy_bytes += shard.chunk_bytes * len(locations)
            else:
                ticket.held_bytes += shard.size * len(locations)
                self._held_bytes[ticket.owner] += shard.size * len(locations)
            self.index.pin(locations, shard.size)
            self._pinning_tickets.add(number)

    def pin_cached(self, number: int, chunks: Iterable[tuple[bytes, Shard]]) -> None:
        by_shard: dict[Shard, list[Location]] = {}
        for key, shard in chunks:
            if location := self.index.location_of(key):
                by_shard.setdefault(shard, []).append(location)
        for shard, locations in by_shard.items():
            self.pin_once(number, shard, locations)

    def pin_once(self, number: int, shard: Shard, locations: list[Location]) -> None:
        """Like `pin`, but skips chunks that the ticket already pins. A search visits the same chunks several times."""
        if ticket := self.tickets.open.get(number):
            ticket.pinned_once = known = ticket.pinned_once or set()
            self.pin(number, shard, [location for location in locations if location not in known])
            known.update(locations)

    def claim(self, owner: int, number: int) -> bool:
        if is_open := self.tickets.get(owner, number) is not None:
            self.tickets.stop_expiring(number)
        return is_open

    def release(self, owner: int, number: int) -> Steps[None]:
        if self.tickets.get(owner, number):
            yield from self.end(number)

    def release_all(self, owner: int) -> Steps[None]:
        for number in self.tickets.of(owner):
            self._close(number)
        for name in [name for name in self.index.retentions.open if name[0] == owner]:
            self.end_retention(name)
        return self.finish_unpinning()

    def end(self, number: int) -> Steps[None]:
        """Ends a ticket, if it is still open, and discards what it had reserved."""
        self._close(number)
        return self.finish_unpinning()

    def end_at_once(self, number: int) -> None:
        without_pauses(self.end(number))

    def finish_unpinning(self) -> Steps[None]:
        """Unpins what ended tickets still pin.

        That takes several steps, so call this before relying on what is pinned.
        """
        while self._to_unpin:
            size, locations = self._to_unpin.pop()
            self.index.unpin(locations, size)
            yield None

    def catch_up(self) -> Steps[None]:
        """Finishes unpinning, and removes expired chunks. A handler runs this before it looks for chunks."""
        return self._unpin_and_expire() if self.index.ages else self.finish_unpinning()

    def _unpin_and_expire(self) -> Steps[None]:
        yield from self.finish_unpinning()
        while self.index.remove_some_expired():
            yield None

    def expire_holds(self) -> None:
        """Ends the holds and retentions that have expired.

        It runs before each step of a call, so no timer is needed.
        """
        if self.index.retentions.open:
            for name in self.index.retentions.expired(self.tickets.clock()):
                self.end_retention(name)
        while (number := self.tickets.next_expired()) is not None:
            self._close(number)
            self.tickets.expired_holds += 1

    def _close(self, number: int) -> None:
        if number not in self.tickets.open:
            return
        ticket = self.tickets.remove(number)
        self._pinning_tickets.discard(number)
        self._to_unpin += ticket.pinned
        if ticket.held_bytes:
            self._held_bytes -= Counter({ticket.owner: ticket.held_bytes})
        if ticket.reserved:
            self.index.end_reservations(ticket.reserved, commit=False)
        else:
            self._watcher.transferred(self.index.name, "read", ticket.copy_bytes, time.monotonic() - ticket.began)

    # Retained prefixes

    def retain(self, addition: Addition, locations: list[Location], size: int) -> None:
        self.index.pin(self.index.retentions.add(addition, locations, size), size)

    def end_retention(self, name: RetentionName) -> None:
        self._to_unpin += self.index.retentions.end(name).items()

    # A worker's store

    def reserve(
        self, owner: int, store: PendingStore, missing: Mapping[int, Sequence[Shard]]
    ) -> tuple[int, dict[str, dict[int, Location]]] | None:
        """Reserves room for as many missing chunks as fit.

        Returns a lease, and the locations by group and index in the span.

        Returns None if the search for room is not finished: pause, and call this again.
        """
        index, span, count = self.index, store.span, len(missing)
        tenant, now = span.context.tenant, time.time()
        demands = [sum(map(_size_of, lacking)) for lacking in missing.values()]
        if sum(demands) > index.free_bytes:
            shards, before = store.registered.deployment.shards, [store.previous] if store.previous else []
            index.touch(shards, before)  # so that no other store evicts it during this copy
            keep = [*before, *span.digests]
            met = make_room(index, self.clears, demands, tenant, shards=shards, keep=keep, may_pause=True)
            if met is None:
                return None
            count = met
        ticket = Ticket(owner, store=store)
        granted: dict[str, dict[int, Location]] = {group: {} for group in span.chunks}
        # If the tier fails half-way, the store is only shorter.
        with self._allocating:
            for chunk, lacking in islice(missing.items(), count):
                for shard in lacking:
                    key = shard.namespace + span.digests[chunk]
                    granted[shard.group][chunk] = index.reserve(key, shard.size, tenant, now)
                    ticket.reserved[key] = shard
                    ticket.copy_bytes += shard.chunk_bytes
        return self.tickets.add(ticket, expires=False), granted

    def commit(self, owner: int, number: int) -> PendingStore:
        ticket = self.tickets.get(owner, number)
        if ticket is None or ticket.store is None:
            raise ClosedError("there is no such lease to write")
        self.tickets.remove(number)
        self.index.end_reservations(ticket.reserved, commit=True)
        self._watcher.transferred(self.index.name, "write", ticket.copy_bytes, time.monotonic() - ticket.began)
        return ticket.store

    def reserve_passage(
        self, owner: int, chunks: Mapping[bytes, Shard], tenant: str, budget: int
    ) -> tuple[int, dict[bytes, Location], int]:
        """Leases as many leading chunks as fit in `budget`, for a passage.

        Returns the lease, new locations for the chunks that are not cached, and how many chunks the lease covers.
        """
        sizes = list(accumulate(map(_size_of, chunks.values())))
        leading = dict(islice(chunks.items(), bisect_right(sizes, budget)))
        cached = self.begin_tier_write(leading)
        new = self.begin_tier_read({key: shard for key, shard in leading.items() if key not in cached}, tenant, budget)
        for key, location in new.items():
            self.index.free_when_unpinned(location, key)
        places = cached | new
        passing = {key: (chunks[key], places[key]) for key in takewhile(places.__contains__, leading)}
        ticket = Ticket(owner, [(chunks[key].size, [location]) for key, location in places.items()], passing=passing)
        ticket.tenant = tenant
        return self.tickets.add(ticket, expires=False), new, len(passing)

    # A backing tier's calls. Each keeps its locations until it has really returned, however late that is.

    def begin_tier_write(self, chunks: Mapping[bytes, Shard]) -> dict[bytes, Location]:
        """Pins those of the chunks that are still cached."""
        found = {key: location for key in chunks if (location := self.index.location_of(key))}
        for key, location in found.items():
            self.index.pin([location], chunks[key].size)
        return found

    def end_tier_write(self, chunks: Mapping[bytes, Shard], locations: Mapping[bytes, Location]) -> None:
        for key, location in locations.items():
            self.index.unpin([location], chunks[key].size)

    def begin_tier_read(self, chunks: Mapping[bytes, Shard], tenant: str, budget: int) -> dict[bytes, Location]:
        """Allocates and pins room for as many leading chunks as fit, and returns their locations.

        The room has no key yet, so a read that hangs does not keep a store from caching the same chunk.
        """
        index, locations, now = self.index, {}, time.time()
        fitting = make_room(index, self.clears, [shard.size for shard in chunks.values()], tenant, budget) or 0
        with self._allocating:
            for key, shard in list(chunks.items())[:fitting]:
                locations[key] = index.allocate(shard.size, tenant, now)
                index.pin([locations[key]], shard.size)
        return locations

    def end_tier_read(
        self, chunks: Mapping[bytes, Shard], locations: Mapping[bytes, Location], arrived: Mapping[bytes, float]
    ) -> None:
        """Makes the chunks that arrived visible, unless a store was quicker, and frees the rest of the room.

        `arrived` has, by key, the time at which the chunk was first stored.
        """
        index = self.index
        self.end_tier_write(chunks, locations)
        kept = {key: (chunks[key], locations[key]) for key in arrived if not index.location_of(key)}
        for key in kept:
            index.origins.set_time(locations[key], arrived[key])
        index.insert(kept)
        index.touch_keys(list(kept))
        for key in locations.keys() - kept.keys():
            index.free(locations[key])
