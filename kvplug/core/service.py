"""The cache's state machine. It hands out locations and never touches the bytes in them."""

import copy
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import msgspec

from kvplug.core.accounts import Accounts, Outcome
from kvplug.core.changes import Changes
from kvplug.core.errors import ClosedError, ConfigError, InputError, suggestion
from kvplug.core.namespace import Registration, model_prefix
from kvplug.core.pool import Pool
from kvplug.core.prompt import Positions, Prompt, Search
from kvplug.core.registry import Member, Registry
from kvplug.core.sizes import format_size
from kvplug.core.status import Status, WorkerStatus
from kvplug.core.tiers import Location, Moved
from kvplug.core.workers import Workers

if TYPE_CHECKING:
    from kvplug.core.lower.tiers import LowerTiers

T = TypeVar("T")

Answer: TypeAlias = T | Future[T]
"""A future where backing tiers must be asked first. It can be cancelled, and resolves by the call's deadline."""

Presence: TypeAlias = dict[str, list[bool]]
"""By group, a flag for each chunk of a prompt."""


class Found(msgspec.Struct, frozen=True, array_like=True):
    end: int
    ticket: int | None = None


class Lease(msgspec.Struct, frozen=True, array_like=True):
    ticket: int
    locations: dict[str, dict[int, Location]]
    """By group and position. What was asked for and not granted is left out."""
    other_rank_writes: bool = False
    """Whether some of the offered chunks are replicated, and are being written by another rank."""


class Writing(msgspec.Struct, frozen=True, array_like=True):
    ticket: int
    """A clear waits for it."""
    distrusted: list[bytes]
    """To be written even if the tier has them."""
    busy: list[bytes]
    """Another worker is writing them."""


class Service:
    """Safe from several threads; no call waits for a copy, a tier or an observer.

    `owner` is the number under which a rank registered, and `digests` are a prompt's, from its first chunk on.
    `seconds` is how long the backing tiers may take; with 0 they are not asked.
    """

    def __init__(self, pool: Pool, lower: "LowerTiers | None" = None) -> None:
        self.pool, self.lower = pool, lower
        self._index, self._tickets, self._turn = pool.index, pool.tickets, pool.turn
        self._registry = Registry(pool.index.tier.footprint)
        self._members: dict[int, Member] = {}
        self._accounts = Accounts(pool.index, pool.events)
        self._workers = Workers()

    def register(self, owner: int, registration: Registration) -> None:
        with self._turn():
            if owner in self._members:
                raise InputError(f"owner {owner} is already registered")
            member, capacity = self._registry.add(registration), self._index.tier.capacity
            if (size := sum(part.size for part in member.deployment.parts)) > capacity:
                self._registry.remove(member)
                raise ConfigError(
                    f"one chunk of model {registration.identity.name!r} takes {format_size(size)}, but tier "
                    f"{self._index.name!r} holds {format_size(capacity)}: raise its size, or lower chunk_tokens"
                )
            self._members[owner] = member

    def unregister(self, owner: int) -> None:
        """End all that an owner has; its chunks stay cached. Its copies must be over, or its process dead."""
        with self._turn():
            self._tickets.end_all(owner)
            self.pool.journal.forget(owner)
            for request in [request for request in self._accounts.unsettled if request[0] == owner]:
                self._accounts.settle(request)
            if member := self._members.pop(owner, None):
                self._registry.remove(member)
                self._registry.note_departure(member.registration)

    def lookup(
        self,
        owner: int,
        digests: Sequence[bytes],
        start: int,
        seconds: float = 0,
        pooled: bool = False,
        tail: int = 0,
        request: int | None = None,
    ) -> Answer[Found]:
        """Find the longest prefix that every group on every rank can restore from token `start` on, and hold it.

        Unless it must be `pooled`, what workers can read themselves stays in its tier. The rest is for `Outcome`.
        """
        began, known_as = time.monotonic(), None if request is None else (owner, request)

        def find(search: Search | None = None) -> tuple[Prompt, int]:
            prompt = self._prompt(owner, digests, search=search and search.settled())
            return prompt, prompt.hit_end(start, None if self._tickets.is_alone() else self._tickets.budget())

        def answer(prompt: Prompt, end: int, search: Search | None = None) -> Found:
            keys, took = list(prompt.keys.values()), time.monotonic() - began
            outcome = Outcome(prompt.member, keys, start, end, took, search, tail, known_as)
            hold = self._tickets.hold(owner) if end > start else None
            # This takes longer than all the rest, and nothing can change before it has run.
            self.pool.defer(lambda: self._record(owner, hold, prompt, outcome))
            return Found(end, hold)

        with self._turn():
            prompt, end = find()
            if known_as not in self._accounts.unsettled:
                self.pool.defer(lambda: self._index.expect(list(prompt.keys.values())))
            if not (self.lower and seconds and prompt.member.has_all_ranks and prompt.could_grow(start)):
                return answer(prompt, end)
            search = Search(
                prompt.member,
                digests,
                candidates=lambda prompt: prompt.chunks_from(start) if prompt.could_grow(start) else {},
                choose=lambda prompt, budget: prompt.needed_chunks(start, prompt.hit_end(start, budget)),
                ticket=self._tickets.lease_to_read(owner, prompt.needed_locations(start, end)),
                pooled=pooled,
            )
        return self.lower.search(search, seconds, lambda: answer(*find(search), search))

    def settle(self, owner: int, request: int) -> None:
        """The request will not be looked up again, so its hits and misses can be counted."""
        with self._turn():
            self._accounts.settle((owner, request))

    def claim(self, owner: int, hold: int) -> bool:
        """Keep a hold from expiring. False if it already has."""
        with self._turn():
            if owned := self._tickets.owns(owner, hold):
                self._tickets.claim(hold)
            return owned

    def release(self, owner: int, ticket: int) -> None:
        """End a hold or a lease, and discard what it reserved."""
        with self._turn():
            if self._tickets.owns(owner, ticket):
                self._tickets.end(ticket)

    def exists(
        self, owner: int, digests: Sequence[bytes], group: str, seconds: float = 0, as_lookup: bool = False
    ) -> Answer[list[bool]]:
        """Which chunks of one of this rank's groups are cached in any tier. This does not count as use."""
        began = time.monotonic()

        def answer(search: Search | None = None) -> list[bool]:
            prompt = self._prompt(owner, digests, search=search)
            found = prompt.presence()[group]
            if as_lookup:
                end, keys = [*found, False].index(False) * prompt.chunk_tokens, [prompt.keys[prompt.own_parts[group]]]
                self._accounts.count(Outcome(prompt.member, keys, 0, end, time.monotonic() - began, search))
            return found

        with self._turn():
            prompt = self._prompt(owner, digests, {group: ()})
            if as_lookup:
                self._index.expect(list(prompt.keys.values()))
            if not (self.lower and seconds) or all(prompt.presence()[group]):
                return answer()
            chunks = prompt.own_chunks({group: range(len(digests))})
            search: Search = Search(
                prompt.member,
                digests,
                candidates=lambda _: {key: part for key, part in chunks.items() if key not in search.holders},
                choose=lambda *_: {},
                ticket=self._tickets.lease_to_read(owner, {}),
            )
        return self.lower.search(search, seconds, lambda: answer(search))

    def pooled_tokens(self, owner: int, digests: Sequence[bytes]) -> int:
        """The hit that the pool alone would give. This holds nothing, and does not count as use."""
        with self._turn():
            return self._prompt(owner, digests).hit_end(0, None)

    def read(
        self, owner: int, digests: Sequence[bytes], wanted: Positions, promised: bool = False, seconds: float = 0
    ) -> Answer[Lease]:
        """Lease those of the wanted chunks that are cached. What a hit `promised` survives a clear while it is held."""

        def lease() -> Lease:
            prompt = self._prompt(owner, digests, wanted)
            granted = prompt.own_locations(wanted, self._index.cleared_but_pinned() if promised else {})
            self.pool.defer(lambda: self._index.touch(prompt.head_first(len(digests))))
            locations = {part: [*found.values()] for part, found in granted.items()}
            copy_bytes = sum(part.chunk_bytes * len(found) for part, found in granted.items())
            ticket = self._tickets.lease_to_read(owner, locations, copy_bytes)
            return Lease(ticket, {part.group: found for part, found in granted.items()})

        with self._turn():
            if not (self.lower and seconds):
                return lease()
            prompt = self._prompt(owner, digests, wanted)
            chunks = prompt.own_chunks(wanted)
            if all(key in self._index.locations for key in chunks):
                return lease()
            search = Search(
                prompt.member,
                digests,
                candidates=lambda _: chunks,
                choose=lambda prompt, _: {key: part for key, part in chunks.items() if prompt.is_available(key)},
                ticket=self._tickets.lease_to_read(owner, {}),
            )
        return self.lower.search(search, seconds, lease)

    def reserve(self, owner: int, digests: Sequence[bytes], offered: Positions) -> Lease:
        """Lease room, head first, for those of the offered chunks that are neither cached nor being written."""
        with self._turn():
            index, prompt = self._index, self._prompt(owner, digests, offered)
            missing, other_rank_writes = prompt.missing(offered), prompt.is_being_written_for_all_ranks(offered)
            storable = prompt.storable_chunks(offered, index.tier.capacity - index.pinned_bytes)
            keep = prompt.head_first(storable)
            index.touch(keep)

            fitting = [chunk for chunk in missing if chunk < storable]
            met = index.make_room([sum(part.size for part in missing[chunk]) for chunk in fitting], set(keep))
            locations: dict[str, dict[int, Location]] = {group: {} for group in offered}
            reserved: dict[bytes, int] = {}
            # If the tier fails half-way, the store is only shorter.
            with self.pool.faults.contained(f"allocating in tier {index.name!r}"):
                for chunk in fitting[:met]:
                    for part in missing[chunk]:
                        locations[part.group][chunk] = index.reserve(prompt.keys[part][chunk], part.size)
                        reserved[prompt.keys[part][chunk]] = part.chunk_bytes
            dropped = {prompt.keys[part][chunk] for chunk, parts in missing.items() for part in parts} - reserved.keys()
            self._accounts.counters.dropped_chunks += len(dropped)
            self.pool.journal.lost(dropped, "no_room", len(index.locations))
            ticket = self._tickets.lease_to_write(owner, list(reserved), sum(reserved.values()))
            return Lease(ticket, locations, other_rank_writes)

    def commit(self, owner: int, digests: Sequence[bytes], offered: Positions, ticket: int) -> Presence:
        """Make what was written under a lease visible, and say which of this rank's chunks the pool has now."""
        with self._turn():
            written = self._tickets.end(ticket, commit=True) if self._tickets.owns(owner, ticket) else []
            prompt = self._prompt(owner, digests, offered)
            # The policy gets the index's own strings, or each new key would take its memory twice.
            same, used = dict(zip(written, written, strict=True)), prompt.head_first(len(digests))
            self._index.touch(list(map(same.get, used, used)))
            if self.lower:
                self.lower.touch(used)
                # Also those that were cached already: a tier may have lost them, or never got them.
                self.lower.write({k: part for k, part in prompt.own_chunks(offered).items() if prompt.is_available(k)})
            return prompt.presence()

    def begin_write(self, owner: int, keys: Sequence[bytes]) -> Writing:
        """A worker is about to write these to a tier itself. It releases the ticket when no write can land any more."""
        with self._turn():
            return Writing(*self._lower().begin_worker_write(owner, keys))

    def note(self, moved: Moved) -> Answer[None]:
        return self._lower().note(moved)

    def report_pinning(self, worker: WorkerStatus, client: int = 0) -> list[WorkerStatus]:
        """Answers with every worker's progress, by which they pace themselves."""
        with self._turn():
            self._workers.report(client, worker)
            return self._workers.status()

    def forget_worker(self, client: int) -> None:
        with self._turn():
            self._workers.forget(client)

    def changes(self, owner: int) -> Changes:
        with self._turn():
            return self.pool.journal.take(owner, list(self._member(owner).namespaces.values()))

    def flush(self) -> Answer[None]:
        """Wait for the writes to backing tiers that are queued now."""
        return self.lower.flush() if self.lower else None

    def clear(self, model: str | None = None, tier: str | None = None) -> Answer[int]:
        """Remove the chunks of one model or all, from one tier or all. Stores under way are discarded too.

        Answers how many chunks left the pool.
        """
        names = [self._index.name, *(self.lower.names if self.lower else ())]
        if tier is not None and tier not in names:
            raise InputError(f"there is no tier {tier!r}; {suggestion(tier, names)}")
        prefix = b"" if model is None else model_prefix(model)

        def clear_pool() -> int:
            with self._turn():
                return self._index.clear(prefix) if tier in (None, self._index.name) else 0

        return self.lower.clear(names if tier is None else [tier], prefix, clear_pool) if self.lower else clear_pool()

    def status(self) -> Status:
        with self._turn():
            tickets, pool = self._tickets, self._workers.with_pinned_bytes(self._index.status())
            return Status(
                tiers=[pool, *(self.lower.status() if self.lower else ())],
                models=self._registry.status(),
                holds=tickets.holds,
                leases=tickets.leases,
                counters=msgspec.structs.replace(
                    copy.deepcopy(self._accounts.counters),
                    expired_holds=tickets.expired_holds,
                    dropped_events=self.pool.events.dropped,
                ),
                faults=self.pool.faults.counts(),
                workers=self._workers.status(),
            )

    def _lower(self) -> "LowerTiers":
        if self.lower is None:
            raise InputError("there is no backing tier")
        return self.lower

    def _member(self, owner: int) -> Member:
        if not (member := self._members.get(owner)):
            raise ClosedError("the model is closed")
        return member

    def _prompt(
        self, owner: int, digests: Sequence[bytes], positions: Positions | None = None, search: Search | None = None
    ) -> Prompt:
        member = self._member(owner)
        for group, chunks in (positions or {}).items():
            if group not in member.namespaces or not all(0 <= chunk < len(digests) for chunk in chunks):
                raise InputError(f"the model has no group {group!r}, or the prompt has no such chunks")
        return Prompt(self._index, member, digests, search)

    def _record(self, owner: int, hold: int | None, prompt: Prompt, outcome: Outcome) -> None:
        if hold:
            self._tickets.pin(hold, prompt.needed_locations(outcome.start, outcome.end))
        used = prompt.head_first(outcome.end // prompt.chunk_tokens)
        pooled = [key for key in used if key in self._index.locations] if self.lower else used
        self._index.touch(pooled)
        sources = outcome.search.sources if outcome.search else {}
        self.pool.journal.found(owner, pooled, sources and {key: sources[key] for key in used if key in sources})
        if self.lower and outcome.end > outcome.start:
            self.lower.touch(used)
        self._accounts.count(outcome)
