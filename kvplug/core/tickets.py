"""Holds and leases: every claim on the pool has an owner, and ends exactly once."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kvplug.core.index import Index
from kvplug.core.registry import Part
from kvplug.core.tiers import Location


@dataclass
class _Ticket:
    owner: int
    pinned: Mapping[Part, Sequence[Location]] = field(default_factory=dict)
    reserved: list[bytes] = field(default_factory=list)


class Tickets:
    """A hold expires, since engines often look up and never load. A lease does not: a copy may be using its bytes.

    Not thread-safe. Ticket numbers are never reused, so ending one twice harms nobody.
    """

    def __init__(self, index: Index, hold_seconds: float, clock: Callable[[], float]) -> None:
        self.expired_holds = 0
        self._index = index
        self._hold_seconds = hold_seconds
        self._clock = clock
        self._numbers = itertools.count(1)
        self._open: dict[int, _Ticket] = {}
        self._deadlines: OrderedDict[int, float] = OrderedDict()  # of the holds, soonest first

    @property
    def holds(self) -> int:
        return len(self._deadlines)

    @property
    def leases(self) -> int:
        return len(self._open) - self.holds

    def hold(self, owner: int, locations: Mapping[Part, Sequence[Location]]) -> int:
        number = self.lease_to_read(owner, locations)
        self._deadlines[number] = self._clock() + self._hold_seconds
        return number

    def lease_to_read(self, owner: int, locations: Mapping[Part, Sequence[Location]]) -> int:
        for part, found in locations.items():
            self._index.pin(found, part.size)
        return self._add(_Ticket(owner, pinned=locations))

    def lease_to_write(self, owner: int, reserved: list[bytes]) -> int:
        return self._add(_Ticket(owner, reserved=reserved))

    def claim(self, owner: int, number: int) -> bool:
        """Turn a hold into a lease. False if it has ended."""
        if not self._owns(owner, number):
            return False
        self._deadlines.pop(number, None)
        return True

    def end(self, owner: int, number: int, *, commit: bool = False) -> None:
        if not self._owns(owner, number):
            return
        ticket = self._open.pop(number)
        self._deadlines.pop(number, None)
        for part, found in ticket.pinned.items():
            self._index.unpin(found, part.size)
        if commit:
            self._index.commit(ticket.reserved)
        else:
            self._index.abandon(ticket.reserved)

    def end_all(self, owner: int) -> None:
        for number in list(self._open):
            self.end(owner, number)

    def expire(self) -> None:
        while self._deadlines:
            number, deadline = next(iter(self._deadlines.items()))
            if deadline > self._clock():
                return
            self.end(self._open[number].owner, number)
            self.expired_holds += 1

    def _owns(self, owner: int, number: int) -> bool:
        return number in self._open and self._open[number].owner == owner

    def _add(self, ticket: _Ticket) -> int:
        number = next(self._numbers)
        self._open[number] = ticket
        return number
