"""The open holds and leases. A ticket is the record of either. Each has an owner, and ends exactly once."""

import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvplug.core.calls import Span
from kvplug.core.registry import Registered, Shard
from kvplug.core.tiers import Location


class PendingStore(NamedTuple):
    """The store that a lease was reserved for."""

    registered: Registered
    span: Span
    previous: bytes | None
    """The last chunk before the span that is cached."""


@dataclass(slots=True)
class Ticket:
    owner: int
    pinned: list[tuple[int, list[Location]]] = field(default_factory=list)
    """Lists of locations, each with the size of one of its chunks."""
    reserved: dict[bytes, Shard] = field(default_factory=dict)
    store: PendingStore | None = None
    passing: dict[bytes, tuple[Shard, Location]] | None = None
    """For a passage: the chunks to write to the backing tiers, ahead of the tiers' queues."""
    tenant: str = ""
    """The tenant of the chunks in `passing`."""
    pinned_once: set[Location] | None = None
    held_bytes: int = 0
    copy_bytes: int = 0
    began: float = field(default_factory=time.monotonic)


class Tickets:
    """A hold expires, since engines often look up and never load. A lease does not: a copy may be using its bytes.

    Numbers are never reused, so ending a ticket twice harms nobody.
    """

    def __init__(self, hold_seconds: float, clock: Callable[[], float]) -> None:
        self.open: dict[int, Ticket] = {}
        self.expired_holds = 0
        self._hold_seconds, self.clock = hold_seconds, clock
        self._numbers = itertools.count(1)
        self._by_owner: dict[int, set[int]] = defaultdict(set)
        self._deadlines: OrderedDict[int, float] = OrderedDict()  # of the holds, soonest first

    @property
    def holds(self) -> int:
        return len(self._deadlines)

    @property
    def leases(self) -> int:
        return len(self.open) - self.holds

    def add(self, ticket: Ticket, *, expires: bool) -> int:
        number = next(self._numbers)
        self.open[number] = ticket
        self._by_owner[ticket.owner].add(number)
        if expires:
            self._deadlines[number] = self.clock() + self._hold_seconds
        return number

    def get(self, owner: int, number: int) -> Ticket | None:
        ticket = self.open.get(number)
        return ticket if ticket and ticket.owner == owner else None

    def of(self, owner: int) -> list[int]:
        return list(self._by_owner.get(owner, ()))

    def stop_expiring(self, number: int) -> None:
        self._deadlines.pop(number, None)

    def remove(self, number: int) -> Ticket:
        ticket = self.open.pop(number)
        self._deadlines.pop(number, None)
        self._by_owner[ticket.owner].remove(number)
        if not self._by_owner[ticket.owner]:
            del self._by_owner[ticket.owner]
        return ticket

    def next_expired(self) -> int | None:
        for number, deadline in self._deadlines.items():
            return number if deadline <= self.clock() else None
        return None
