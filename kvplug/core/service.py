"""The cache's state machine. It hands out locations and never touches the bytes in them."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import msgspec

from kvplug.core.errors import ClosedError, ConfigError, InputError
from kvplug.core.events import Events, LookedUp, Observer
from kvplug.core.eviction import EvictionPolicy
from kvplug.core.faults import Faults
from kvplug.core.index import Index
from kvplug.core.namespace import Registration
from kvplug.core.prompt import Prompt
from kvplug.core.registry import Member, Registry
from kvplug.core.sizes import format_size
from kvplug.core.status import Counters, Status, TierStatus
from kvplug.core.tickets import Tickets
from kvplug.core.tiers import DirectTier, Location

# What a queue of holds may pin, so that stores go on. A lone hit may fill the pool.
HOLD_SHARE = 0.75

Chunks: TypeAlias = Mapping[str, Sequence[int]]
"""For each of a rank's groups, some positions in a prompt's digests."""


class Found(msgspec.Struct, frozen=True):
    end: int
    hold: int | None = None


class Lease(msgspec.Struct, frozen=True):
    ticket: int
    locations: dict[str, dict[int, Location]]
    """By group and position. What was asked for and not granted is left out."""


class Service:
    """Safe from several threads; no call waits for a copy or an observer.

    `owner` comes from `register`, and `digests` are a prompt's, from its first chunk on.
    """

    def __init__(
        self,
        tier_name: str,
        tier: DirectTier,
        policy: EvictionPolicy,
        faults: Faults,
        *,
        hold_seconds: float,
        observers: Mapping[str, Observer] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.tier = tier
        self.faults = faults
        self.events = Events(observers or {}, self.faults)
        self._index = Index(tier_name, tier, policy, self.events, self.faults)
        self._tickets = Tickets(self._index, hold_seconds, clock)
        self._registry = Registry(tier.footprint)
        self._members: dict[int, Member] = {}
        self._numbers = itertools.count(1)
        self._counters = Counters()
        self._lock = threading.Lock()

    def register(self, registration: Registration) -> int:
        with self._turn():
            member = self._registry.add(registration)
            if (size := sum(part.size for part in member.deployment.parts)) > self.tier.capacity:
                self._registry.remove(member)
                raise ConfigError(
                    f"one chunk of model {registration.identity.name!r} takes {format_size(size)}, but tier "
                    f"{self._index.name!r} holds {format_size(self.tier.capacity)}: "
                    "raise its size, or lower chunk_tokens"
                )
            owner = next(self._numbers)
            self._members[owner] = member
            return owner

    def unregister(self, owner: int) -> None:
        """End all that an owner has; its chunks stay cached. Its copies must be over, or its process dead."""
        with self._turn():
            self._tickets.end_all(owner)
            if member := self._members.pop(owner, None):
                self._registry.remove(member)

    def lookup(self, owner: int, digests: Sequence[bytes], start: int) -> Found:
        """Find the longest prefix that every group on every rank can restore from token `start` on, and hold it."""
        with self._turn():
            member = self._member(owner)
            prompt = Prompt(self._index, member, digests)
            chunk_tokens = member.registration.chunk_tokens
            end = prompt.hit_end(start, self._hold_budget()) if member.has_all_ranks else start
            self._index.touch(prompt.head_first(end // chunk_tokens))
            self._count_lookup(member, max(len(digests) * chunk_tokens - start, 0), end - start)
            if end == start:
                return Found(end)
            return Found(end, self._tickets.hold(owner, prompt.needed_locations(start, end)))

    def claim(self, owner: int, hold: int) -> bool:
        """Keep a hold from expiring. False if it already has."""
        with self._turn():
            return self._tickets.claim(owner, hold)

    def release(self, owner: int, ticket: int) -> None:
        """End a hold or a lease, and discard what it reserved."""
        with self._turn():
            self._tickets.end(owner, ticket)

    def exists(self, owner: int, digests: Sequence[bytes]) -> dict[str, list[bool]]:
        """For each of this rank's groups, which chunks are cached. This does not count as use."""
        with self._turn():
            return self._presence(self._member(owner), digests)

    def read(self, owner: int, digests: Sequence[bytes], wanted: Chunks) -> Lease:
        """Lease those of the wanted chunks that are cached."""
        with self._turn():
            prompt = self._checked_prompt(owner, digests, wanted)
            granted = {
                part: {chunk: at for chunk in wanted[group] if (at := prompt.locations[part][chunk])}
                for group, part in prompt.own_parts.items()
                if group in wanted
            }
            self._index.touch(prompt.head_first(len(digests)))
            ticket = self._tickets.lease_to_read(owner, {part: [*found.values()] for part, found in granted.items()})
            return Lease(ticket, {part.group: found for part, found in granted.items()})

    def reserve(self, owner: int, digests: Sequence[bytes], offered: Chunks) -> Lease:
        """Lease room, head first, for those of the offered chunks that are neither cached nor being written."""
        with self._turn():
            index, prompt = self._index, self._checked_prompt(owner, digests, offered)
            missing = prompt.missing(offered)
            storable = prompt.storable_chunks(offered, self.tier.capacity - index.pinned_bytes)
            keep = prompt.head_first(storable)
            index.touch(keep)

            fitting = [chunk for chunk in missing if chunk < storable]
            met = index.make_room([sum(part.size for part in missing[chunk]) for chunk in fitting], set(keep))
            locations: dict[str, dict[int, Location]] = {group: {} for group in offered}
            reserved = []
            for chunk in fitting[:met]:
                for part in missing[chunk]:
                    reserved.append(prompt.keys[part][chunk])
                    locations[part.group][chunk] = index.reserve(reserved[-1], part.size)
            self._counters.dropped_chunks += sum(map(len, missing.values())) - len(reserved)
            return Lease(self._tickets.lease_to_write(owner, reserved), locations)

    def commit(self, owner: int, digests: Sequence[bytes], ticket: int) -> dict[str, list[bool]]:
        """Make what was written under a lease visible, and say, as `exists` does, what is cached now."""
        with self._turn():
            member = self._member(owner)
            self._tickets.end(owner, ticket, commit=True)
            self._index.touch(Prompt(self._index, member, digests).head_first(len(digests)))
            return self._presence(member, digests)

    def status(self) -> Status:
        with self._turn():
            index, tickets = self._index, self._tickets
            tier = TierStatus(
                name=index.name,
                capacity_bytes=self.tier.capacity,
                used_bytes=index.used_bytes,
                held_bytes=index.pinned_bytes,
                chunks=len(index.locations),
                stored_chunks=index.stored_chunks,
                evicted_chunks=index.evicted_chunks,
                details=self.tier.details(),
            )
            return Status(
                tiers=[tier],
                models=[deployment.status() for deployment in self._registry],
                holds=tickets.holds,
                leases=tickets.leases,
                counters=msgspec.structs.replace(
                    self._counters, expired_holds=tickets.expired_holds, dropped_events=self.events.dropped
                ),
                faults=self.faults.counts(),
            )

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            # An expired hold matters only to the next call, so no timer is needed.
            self._tickets.expire()
            yield

    def _member(self, owner: int) -> Member:
        try:
            return self._members[owner]
        except KeyError:
            raise ClosedError("the model is closed") from None

    def _checked_prompt(self, owner: int, digests: Sequence[bytes], chunks: Chunks) -> Prompt:
        member = self._member(owner)
        for group, positions in chunks.items():
            if group not in member.namespaces or not all(0 <= chunk < len(digests) for chunk in positions):
                raise InputError(f"the model has no group {group!r}, or the prompt has no such chunks")
        return Prompt(self._index, member, digests)

    def _presence(self, member: Member, digests: Sequence[bytes]) -> dict[str, list[bool]]:
        cached = self._index.locations
        return {group: [space + digest in cached for digest in digests] for group, space in member.namespaces.items()}

    def _hold_budget(self) -> int | None:
        if not self._index.pins:
            return None
        return max(int(self.tier.capacity * HOLD_SHARE) - self._index.pinned_bytes, 0)

    def _count_lookup(self, member: Member, asked: int, hit: int) -> None:
        self._counters.lookups += 1
        self._counters.asked_tokens += asked
        self._counters.hit_tokens += hit
        self.events.emit(LookedUp(member.registration.identity.name, asked, hit))
