"""The book of prefixes that are kept from eviction for a time. The pool pins each of their chunks once."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TypeAlias

from kvplug.core.tiers import Location

MOST_RETENTIONS = 2**14

RetentionName: TypeAlias = tuple[int, str, str]
"""Its owner, its tenant, and the name that the owner gave it."""


@dataclass(eq=False)
class _Retention:
    deadline: float = 0
    locations: set[Location] = field(default_factory=set)


@dataclass(slots=True)
class _Retained:
    size: int
    tenant: str
    retentions: set[_Retention]


class Retentions:
    def __init__(self) -> None:
        self.chunks: dict[Location, _Retained] = {}
        self.bytes, self.tenant_bytes = 0, Counter[str]()
        self.next_deadline = math.inf
        self.open: dict[RetentionName, _Retention] = {}

    def add(self, name: RetentionName, deadline: float, locations: list[Location], size: int) -> list[Location]:
        """Begins a retention, or adds to it and never shortens it. Gives the chunks that were not retained before."""
        retention = self.open.setdefault(name, _Retention())
        retention.deadline = max(retention.deadline, deadline)
        retention.locations.update(locations)
        self.next_deadline = min(self.next_deadline, retention.deadline)
        new = [location for location in dict.fromkeys(locations) if location not in self.chunks]
        self.chunks.update({location: _Retained(size, name[1], set()) for location in new})
        self._count(name[1], size * len(new))
        for location in locations:
            self.chunks[location].retentions.add(retention)
        return new

    def end(self, name: RetentionName) -> dict[int, list[Location]]:
        """Gives the chunks that nothing retains any more, by their size."""
        ended: dict[int, list[Location]] = {}
        if retention := self.open.pop(name, None):
            for location in retention.locations:
                (chunk := self.chunks[location]).retentions.remove(retention)
                if not chunk.retentions:
                    ended.setdefault(self.forget(location), []).append(location)
        return ended

    def expired(self, now: float) -> list[RetentionName]:
        self.next_deadline = min((it.deadline for it in self.open.values() if it.deadline > now), default=math.inf)
        return [name for name, retention in self.open.items() if retention.deadline <= now]

    def forget(self, location: Location) -> int:
        """Takes a retained chunk out of every retention, and gives its size."""
        chunk = self.chunks.pop(location)
        for retention in chunk.retentions:
            retention.locations.remove(location)
        self._count(chunk.tenant, -chunk.size)
        return chunk.size

    def _count(self, tenant: str, size: int) -> None:
        self.bytes += size
        self.tenant_bytes[tenant] += size
        if not self.tenant_bytes[tenant]:
            del self.tenant_bytes[tenant]
