"""The scheduler's side of lookups on several hosts.

The scheduler can reach only its own host's server. So its lookups travel with the engine's steps to one worker on each
host, and the answers come back with the reports. That worker's connection answers in time even if its server hangs.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvplug.client.connections.base import Connection, OnAnswer
from kvplug.client.hosts.messages import HostAnswer, HostCall, RelayedCall
from kvplug.client.session import Session
from kvplug.client.sources import Sources
from kvplug.core import calls
from kvplug.core.errors import InputError, UnavailableError
from kvplug.core.layout import Rank

# Hosts store and evict alike, so they agree in the first or second round. Each round takes a step of the engine.
_MAX_ROUNDS = 16
# A worker's answer counts as lost when it is this many seconds past its deadline and this many steps old.
_LOST_SECONDS, _LOST_STEPS = 5, 32


@dataclass(eq=False)
class _Lookup:
    ticket: int
    call: calls.Lookup
    on_answer: OnAnswer
    numbers: dict[int, int] = field(default_factory=dict)
    """For each host, the number of the lookup that the host is running or holding."""
    ends: dict[int, int] = field(default_factory=dict)
    """For each host that has answered, where its hit ends."""
    is_cut_short: bool = False
    sources: Sources = field(default_factory=Sources)
    rounds: int = 0
    round_seconds: float = 0
    """How long the slowest host has taken in this round."""
    lost_at: float = 0
    lost_at_step: int = 0


class Hosts(Connection):
    """A connection that acts like one server with all the ranks, by asking every host.

    Only the scheduler's thread uses it, and must never wait on it, since answers arrive only through `update`.
    """

    def __init__(self, session: Session, servers: Mapping[Rank, str]) -> None:
        own, layouts = session.registration.rank, session.registration.groups.values()
        if len(servers) != own.world_size or any(rank.sizes != own.sizes for rank in servers):
            raise InputError(f"`servers` must name each of the engine's {own.world_size} ranks")
        by_server = defaultdict(list)
        for rank in sorted(servers, key=lambda rank: (rank.pp, rank.tp, rank.cp)):
            by_server[servers[rank]].append(rank)
        self._unsent_hosts = tuple(map(tuple, by_server.values()))
        self._hosts, self._chunk_tokens = range(len(by_server)), session.chunk_tokens
        # A window or a state is valid for only one end of a hit, and another pipeline stage may have such a group.
        self._can_shorten = own.pp_size == 1 and all(each.kind == "full" for each in layouts)
        self._numbers, self._steps, self._faults = itertools.count(1), 0, session.faults
        self._outbox: list[HostCall] = []
        self._awaited: dict[int, tuple[_Lookup, int]] = {}  # a host's lookup number -> the lookup and that host
        self._held: dict[int, _Lookup] = {}  # ticket -> the lookup whose hit is held
        self._longest_hits: dict[int, int] = {}  # request -> the end of its longest hit, until it is counted

    @property
    def has_work(self) -> bool:
        return bool(self._unsent_hosts or self._outbox or self._awaited)

    def start(self, call: calls.Call, on_answer: OnAnswer | None = None) -> Callable[[], None]:
        if isinstance(call, calls.Lookup):
            assert on_answer
            lookup = _Lookup(next(self._numbers), call, on_answer)
            self._ask(lookup, self._hosts)
            return lambda: self._miss(lookup)  # called only if the lookup is given up before its answer
        if isinstance(call, calls.CountRequest):
            # The first host counts for all, so that a sum over the servers has each request once.
            end = self._longest_hits.pop(call.request, None)
            for host in self._hosts:
                self._send(host, replace(call, end=end, is_counted=host == 0))
        elif isinstance(call, calls.CountLoad):
            self._send(0, call)
        elif isinstance(call, calls.Retain | calls.StopRetaining):
            for host in self._hosts:
                self._send(host, call)
        elif isinstance(call, calls.Claim) and call.ticket in self._held:
            for host, number in self._held[call.ticket].numbers.items():
                self._send(host, replace(call, ticket=number))
        elif isinstance(call, calls.Release) and call.ticket in self._held:
            self._release(self._held.pop(call.ticket), self._hosts)
        return lambda: None

    def take(self) -> tuple[tuple[tuple[Rank, ...], ...], tuple[HostCall, ...]]:
        """Returns what the next step must carry: each host's ranks, in the first step only, and the new calls."""
        self._steps += 1
        while self._awaited:
            oldest, host = next(iter(self._awaited.values()))
            if self._steps < oldest.lost_at_step or time.monotonic() < oldest.lost_at:
                break
            self._faults.record("lookup", UnavailableError(f"no worker has answered for host {host}"))
            self._miss(oldest)
        taken = self._unsent_hosts, tuple(self._outbox)
        self._unsent_hosts, self._outbox = (), []
        return taken

    def update(self, answers: Iterable[HostAnswer]) -> None:
        for answer in answers:
            if answer.number not in self._awaited:
                continue
            lookup, host = self._awaited.pop(answer.number)
            lookup.is_cut_short |= answer.is_cut_short
            lookup.sources.add(Sources(answer.pool, answer.sources))
            if answer.is_put_off or answer.end <= lookup.call.start:  # the other hosts cannot change this outcome
                self._miss(lookup, is_put_off=answer.is_put_off)
                continue
            lookup.ends[host], lookup.round_seconds = answer.end, max(lookup.round_seconds, answer.seconds)
            if len(lookup.ends) == len(self._hosts):
                self._end_round(lookup)

    def _end_round(self, lookup: _Lookup) -> None:
        """Ends a round in which all hosts have answered, with an answer or with another round.

        No end beyond the shortest hit suits all hosts. So asking again up to the shortest hit leads to the largest end
        that does.
        """
        call, end = lookup.call, min(lookup.ends.values())
        longer = [host for host, own in lookup.ends.items() if own > end]
        if self._can_shorten or not longer:
            self._held[lookup.ticket] = lookup
            self._answer(lookup, calls.Found(end, lookup.ticket))
        elif lookup.rounds == _MAX_ROUNDS:
            self._miss(lookup)
        else:
            seconds = max(call.seconds - lookup.round_seconds, 0)
            lookup.call = replace(call, digests=call.digests[: end // self._chunk_tokens], tail=0, seconds=seconds)
            self._release(lookup, longer)
            self._ask(lookup, longer)

    def _ask(self, lookup: _Lookup, hosts: Iterable[int]) -> None:
        lookup.rounds, lookup.round_seconds = lookup.rounds + 1, 0
        lookup.lost_at = time.monotonic() + lookup.call.seconds + _LOST_SECONDS
        lookup.lost_at_step = self._steps + _LOST_STEPS
        for host in hosts:
            number = lookup.numbers[host] = next(self._numbers)
            lookup.ends.pop(host, None)
            self._awaited[number] = lookup, host
            self._send(host, lookup.call, number)

    def _miss(self, lookup: _Lookup, *, is_put_off: bool = False) -> None:
        self._release(lookup, self._hosts)
        self._answer(lookup, calls.Found(lookup.call.start, is_put_off=is_put_off))

    def _answer(self, lookup: _Lookup, found: calls.Found) -> None:
        if (request := lookup.call.request) is not None:
            self._longest_hits[request] = max(self._longest_hits.get(request, 0), found.end)
        sources = lookup.sources
        lookup.on_answer(replace(found, is_cut_short=lookup.is_cut_short, sources=sources.backing, pool=sources.pool))

    def _release(self, lookup: _Lookup, hosts: Iterable[int]) -> None:
        for host in hosts:
            self._awaited.pop(number := lookup.numbers.pop(host), None)
            self._send(host, calls.Release(lookup.call.owner, number))

    def _send(self, host: int, call: RelayedCall, number: int = 0) -> None:
        self._outbox.append(HostCall(host, call, number))
