"""Which chunks the first tier holds, which of them are in use, and which give way."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import accumulate, chain

from kvplug.core.events import ChunksRemoved, ChunksStored, Events
from kvplug.core.eviction import EvictionPolicy
from kvplug.core.faults import Faults
from kvplug.core.tiers import DirectTier, Location

_POLICY = "the eviction policy"


class Index:
    """Not thread-safe. An entry is two byte strings, so that millions cost the garbage collector nothing."""

    def __init__(self, name: str, tier: DirectTier, policy: EvictionPolicy, events: Events, faults: Faults) -> None:
        self.name = name
        self.tier = tier
        self.locations: dict[bytes, Location] = {}
        """Committed chunks."""
        self.reserved: dict[bytes, Location] = {}
        """Chunks that are being written."""
        self.pins: dict[Location, int] = {}
        self.used_bytes = 0
        self.pinned_bytes = 0
        self.stored_chunks = 0
        self.evicted_chunks = 0
        self._policy = policy
        self._events = events
        self._faults = faults

    def touch(self, keys: Sequence[bytes]) -> None:
        """Count the cached ones among a prompt's keys, given head first, as used."""
        if cached := [key for key in keys if key in self.locations]:
            with self._faults.contained(_POLICY):
                self._policy.touch(cached)

    def pin(self, locations: Iterable[Location], size: int) -> None:
        pins, before = self.pins, len(self.pins)
        for location in locations:
            pins[location] = pins.get(location, 0) + 1
        self.pinned_bytes += (len(pins) - before) * size

    def unpin(self, locations: Iterable[Location], size: int) -> None:
        pins, before = self.pins, len(self.pins)
        for location in locations:
            if count := pins.pop(location) - 1:
                pins[location] = count
        self.pinned_bytes -= (before - len(pins)) * size

    def make_room(self, demands: Sequence[int], keep: Container[bytes]) -> int:
        """Evict until as many of the leading demands fit as can, and say how many. Evicts nothing in vain."""
        free = self.tier.capacity - self.used_bytes
        victims = self._victims(sum(demands) - free, keep)
        reachable = free + sum(victims.values())
        met = [total for total in accumulate(demands) if total <= reachable]

        evicted = []
        for key in victims:
            if not met or self.tier.capacity - self.used_bytes >= met[-1]:
                break
            self._free(self.locations.pop(key))
            evicted.append(key)
        if evicted:
            self.evicted_chunks += len(evicted)
            self._events.emit(ChunksRemoved(self.name, evicted))
            with self._faults.contained(_POLICY):
                for key in evicted:
                    self._policy.discard(key)
        return len(met)

    def reserve(self, key: bytes, size: int) -> Location:
        location = self.reserved[key] = self.tier.allocate(size)
        self.used_bytes += size
        return location

    def commit(self, keys: list[bytes]) -> None:
        """Make reserved chunks visible."""
        for key in keys:
            self.locations[key] = self.reserved.pop(key)
        if keys:
            self.touch(keys)
            self.stored_chunks += len(keys)
            self._events.emit(ChunksStored(self.name, keys))

    def abandon(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._free(self.reserved.pop(key))

    def _free(self, location: Location) -> None:
        self.used_bytes -= self.tier.footprint_of(location)
        self.tier.free(location)

    def _victims(self, shortfall: int, keep: Container[bytes]) -> dict[bytes, int]:
        victims: dict[bytes, int] = {}
        if shortfall <= 0:
            return victims
        # The index itself comes last, so that a policy that fails or forgets cannot wedge the pool.
        for key in chain(self._policy_order(), self.locations):
            location = self.locations.get(key)
            if location is None or location in self.pins or key in keep or key in victims:
                continue
            victims[key] = self.tier.footprint_of(location)
            shortfall -= victims[key]
            if shortfall <= 0:
                break
        return victims

    def _policy_order(self) -> Iterator[bytes]:
        with self._faults.contained(_POLICY):
            for _, key in zip(self.locations, self._policy.victims(), strict=False):
                yield bytes(key)
