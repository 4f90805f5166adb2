"""A Hypothesis state machine that compares the service with a dict.

Subclass `ServiceMachine` with another `config` to put a first tier or an eviction policy through it.
"""

import mmap
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvplug._native import HostMemory
from kvplug.assembly import create_service
from kvplug.config import load_config
from kvplug.core import calls
from kvplug.core.faults import Faults
from kvplug.core.keys import fingerprint
from kvplug.core.layout import Layout, Rank
from kvplug.core.namespace import Identity, Registration
from kvplug.core.pool.pool import HOLD_SHARE
from kvplug.plugins import Plugins

__all__ = ["SETTINGS", "ServiceMachine"]

SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=60, stateful_step_count=60)
"""Hypothesis settings for a quick, repeatable run."""

_CHUNK_TOKENS = 4
_PAGE = mmap.PAGESIZE


def _ranks(name: str, tp_size: int, **groups: Mapping[str, Any]) -> list[Registration]:
    layouts = {group: Layout(dtype="uint8", arrangement="", **fields) for group, fields in groups.items()}
    identity = Identity(name=name, revision="", hasher="")
    return [
        Registration(identity=identity, chunk_tokens=_CHUNK_TOKENS, groups=layouts, rank=Rank(tp=tp, tp_size=tp_size))
        for tp in range(tp_size)
    ]


_RANKS = [
    *_ranks("small", 1, kv={"block_size": 4, "block_bytes": 100}),
    *_ranks("large", 1, kv={"block_size": 2, "block_bytes": 3 * _PAGE // 2}),
    *_ranks(
        "hybrid",
        2,
        latent={"block_size": 4, "block_bytes": _PAGE, "replicated": True},
        window={"block_size": 2, "block_bytes": 64, "kind": "window", "window": 6},
        state={"block_size": 4, "block_bytes": 64, "kind": "recurrent"},
    ),
]

ranks = st.sampled_from(range(len(_RANKS)))
# From two letters, so that prompts share prefixes.
prompts = st.text("ab", min_size=1, max_size=5).map(lambda text: [fingerprint(text[: n + 1]) for n in range(len(text))])


@dataclass
class _Open:
    """An open ticket, as the reference dict sees it."""

    rank: int
    number: int
    locations: dict[bytes, bytes] = field(default_factory=dict)
    held: set[bytes] = field(default_factory=set)
    deadline: float | None = None
    writing: Sequence[bytes] | None = None  # the prompt, if this is a lease to write


@dataclass
class _Bytes:
    """A `BlockCopy` between a buffer and one chunk."""

    data: bytearray
    to_host: bool

    def run(self, memory: HostMemory, chunks: Sequence[Sequence[tuple[int, int]]]) -> None:
        at = 0
        for offset, room in chunks[0]:
            length = min(room, len(self.data) - at)
            if self.to_host:
                memory.buffer[offset : offset + length] = self.data[at : at + length]
            else:
                self.data[at : at + length] = memory.buffer[offset : offset + length]
            at += length


class ServiceMachine(RuleBasedStateMachine):
    """The reference dict asks the service which chunks it has evicted, and predicts everything else."""

    config: ClassVar[Mapping[str, Any]] = {"tiers": [{"type": "cpu", "size": 20 * _PAGE}]}

    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0
        self.cleanup = ExitStack()
        config = load_config(self.config)
        self.hold_seconds = config.hold_seconds
        self.service = create_service(config, Plugins(), Faults(), self.cleanup, clock=lambda: self.now)
        self.tier = self.service.pool_tier
        self.mover = self.tier.mover()
        self.owners = list(range(len(_RANKS)))
        for owner, registration in enumerate(_RANKS):
            self.service.call(calls.Register(owner, registration))
        self.spaces = [{group: rank.namespace(group) for group in rank.groups} for rank in _RANKS]
        self.sizes = {
            spaces[group]: layout.chunk_bytes(_CHUNK_TOKENS)
            for rank, spaces in zip(_RANKS, self.spaces, strict=True)
            for group, layout in rank.groups.items()
        }
        self.cached: set[bytes] = set()
        self.digests: set[bytes] = set()
        self.open: list[_Open] = []

    def teardown(self) -> None:
        with self.cleanup:
            for owner in self.owners:
                self.service.call(calls.Unregister(owner))
            status = self.service.call(calls.GetStatus())
            assert (status.holds, status.leases, status.tiers[0].held_bytes, status.models) == (0, 0, 0, [])
            assert not status.faults

    @rule(rank=ranks, digests=prompts, absent=st.sets(st.integers(0, 4), max_size=2))
    def reserve(self, rank: int, digests: list[bytes], absent: set[int]) -> None:
        self.digests.update(digests)
        offered = {
            group: [chunk for chunk in range(len(digests)) if layout.kind == "full" or chunk not in absent]
            for group, layout in _RANKS[rank].groups.items()
        }
        in_flight = {key for ticket in self.open if ticket.writing for key in ticket.locations}
        missing = {self.spaces[rank][g] + digests[c] for g in offered for c in offered[g]} - self.cached - in_flight
        lease = self.service.call(calls.Reserve(self.owners[rank], calls.Span(digests, offered)))
        granted = self._by_key(rank, digests, lease.locations)

        evicted = self.cached - self._really_cached()
        assert not evicted & self._held(), "a held chunk was evicted"
        assert granted.keys() <= missing
        whole_prompt = [space + digest for space in self._engine_spaces(rank) for digest in digests]
        if self._room([*self._held(), *in_flight, *whole_prompt]) <= self.tier.capacity:
            assert granted.keys() == missing, "a store was cut short although eviction could make room"
        if self._room([*self.cached, *in_flight, *granted]) <= self.tier.capacity:
            assert not evicted, "a chunk was evicted although there was room"
        self.cached -= evicted
        for key, location in granted.items():
            self.mover.move(_Bytes(self._content(key), to_host=True), [location])
        self.open.append(_Open(rank, lease.ticket, granted, writing=digests))

    @rule(rank=ranks, digests=prompts)
    def store_from_every_rank(self, rank: int, digests: list[bytes]) -> None:
        for peer in self._peers(rank):
            self.reserve(peer, digests, set())
            self._commit(self.open.pop())

    @rule(rank=ranks, digests=prompts, start=st.sampled_from([0, 0, 4, 8]))
    def lookup(self, rank: int, digests: list[bytes], start: int) -> None:
        held, budget = self._held(), self.tier.capacity * HOLD_SHARE
        expected, needed = start, set()
        for end in range(start + _CHUNK_TOKENS, len(digests) * _CHUNK_TOKENS + 1, _CHUNK_TOKENS):
            keys = self._needed(rank, digests, start, end)
            if keys <= self.cached and (not held or keys <= held or self._room([*held, *keys]) <= budget):
                expected, needed = end, keys
        found = self.service.call(calls.Lookup(self.owners[rank], digests, start))
        assert found.end == expected
        if found.ticket is not None:
            self.open.append(_Open(rank, found.ticket, held=needed, deadline=self.now + self.hold_seconds))

    @rule(rank=ranks, digests=prompts)
    def read(self, rank: int, digests: list[bytes]) -> None:
        wanted = {group: list(range(len(digests))) for group in self.spaces[rank]}
        lease = self.service.call(calls.Read(self.owners[rank], calls.Span(digests, wanted)))
        granted = self._by_key(rank, digests, lease.locations)
        assert granted.keys() == {space + d for space in self.spaces[rank].values() for d in digests} & self.cached
        self.open.append(_Open(rank, lease.ticket, granted, held=set(granted)))

    @precondition(lambda self: self.open)
    @rule(pick=st.integers(0, 99), action=st.sampled_from(["finish", "finish", "release", "release twice", "claim"]))
    def end_or_claim(self, pick: int, action: str) -> None:
        ticket = self.open[pick % len(self.open)]
        owner = self.owners[ticket.rank]
        if action == "claim":
            assert self.service.call(calls.Claim(owner, ticket.number))
            ticket.deadline = None
            return
        self.open.remove(ticket)
        if action == "finish" and ticket.writing:
            self._commit(ticket)
            return
        for _ in range(2 if action == "release twice" else 1):
            self.service.call(calls.Release(owner, ticket.number))
        assert not self.service.call(calls.Claim(owner, ticket.number))

    @rule(share=st.sampled_from([0.4, 1.0]))
    def wait(self, share: float) -> None:
        self.now += share * self.hold_seconds
        self.open = [ticket for ticket in self.open if ticket.deadline is None or ticket.deadline > self.now]

    @rule(rank=ranks)
    def die_and_return(self, rank: int) -> None:
        self.service.call(calls.Unregister(self.owners[rank]))
        self.open = [ticket for ticket in self.open if ticket.rank != rank]
        self.owners[rank] += len(_RANKS)
        self.service.call(calls.Register(self.owners[rank], _RANKS[rank]))

    @invariant()
    def leased_bytes_are_right(self) -> None:
        for key, location in (item for ticket in self.open for item in ticket.locations.items()):
            found = bytearray(len(self._content(key)))
            self.mover.move(_Bytes(found, to_host=False), [location])
            assert found == self._content(key)

    @invariant()
    def accounts_agree(self) -> None:
        status = self.service.call(calls.GetStatus())
        in_flight = [key for ticket in self.open if ticket.writing for key in ticket.locations]
        assert self._really_cached() == self.cached
        assert status.tiers[0].used_bytes == self._room([*self.cached, *in_flight]) <= self.tier.capacity
        assert status.tiers[0].held_bytes == self._room([*self._held()])
        assert status.holds == sum(ticket.deadline is not None for ticket in self.open)
        assert status.holds + status.leases == len(self.open)

    def _commit(self, ticket: _Open) -> None:
        digests = ticket.writing or ()
        self.cached.update(ticket.locations)
        expected = {g: [space + d in self.cached for d in digests] for g, space in self.spaces[ticket.rank].items()}
        assert self.service.call(calls.Commit(self.owners[ticket.rank], ticket.number)) == expected

    def _needed(self, rank: int, digests: list[bytes], start: int, end: int) -> set[bytes]:
        """The keys that a hit needs. Worked out token by token, so that it is independent of the service's method."""
        keys = set()
        for peer in self._peers(rank):
            for group, layout in _RANKS[peer].groups.items():
                tokens = range(start, end)[-{"full": end, "window": layout.window or 0, "recurrent": 1}[layout.kind] :]
                keys |= {self.spaces[peer][group] + digests[token // _CHUNK_TOKENS] for token in tokens}
        return keys

    def _really_cached(self) -> set[bytes]:
        digests = sorted(self.digests)
        return {
            spaces[group] + digest
            for owner, spaces in zip(self.owners, self.spaces, strict=True)
            for group in spaces
            for digest, present in zip(digests, self.service.call(calls.Exists(owner, digests, group)), strict=True)
            if present
        }

    def _by_key(self, rank: int, digests: list[bytes], found: dict[str, dict[int, bytes]]) -> dict[bytes, bytes]:
        return {self.spaces[rank][group] + digests[chunk]: at for group in found for chunk, at in found[group].items()}

    def _peers(self, rank: int) -> list[int]:
        return [peer for peer, other in enumerate(_RANKS) if other.identity == _RANKS[rank].identity]

    def _engine_spaces(self, rank: int) -> set[bytes]:
        return {space for peer in self._peers(rank) for space in self.spaces[peer].values()}

    def _held(self) -> set[bytes]:
        return {key for ticket in self.open for key in ticket.held}

    def _size(self, key: bytes) -> int:
        return next(size for space, size in self.sizes.items() if key.startswith(space))

    def _room(self, keys: Sequence[bytes]) -> int:
        return sum(self.tier.footprint(self._size(key)) for key in set(keys))

    def _content(self, key: bytes) -> bytearray:
        return bytearray(key * (self._size(key) // len(key) + 1))[: self._size(key)]
