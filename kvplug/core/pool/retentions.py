"""The prefixes that are kept from eviction for a time. A chunk is pinned once, however many retentions have it."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from kvplug.core.tiers import Location

# Many retentions can name the same chunks, so these tables need a limit of their own. An entry takes 8 bytes.
_MAX_ENTRIES, _MAX_ENTRIES_PER_TENANT = 2**23, 2**21
_ENTRIES_PER_RETENTION = 64

RetentionName: TypeAlias = tuple[int, str, str]
"""A retention's owner, its tenant, and the name that the owner gave it."""


@dataclass(eq=False, slots=True)
class _Chunk:
    location: Location
    size: int
    tenant: str
    retentions: int = 0
    is_retained: bool = True
    """False once the chunk has been cleared. Another chunk may then get its location."""


@dataclass(slots=True)
class _Retention:
    deadline: float = 0
    chunks: list[_Chunk] = field(default_factory=list)


class Addition(NamedTuple):
    """One call's work on a retention, from `Retentions.begin`."""

    tenant: str
    retention: _Retention
    own: dict[Location, _Chunk]
    """The chunks that the retention has already."""


class Retentions:
    def __init__(self) -> None:
        self.chunks: dict[Location, _Chunk] = {}
        self.bytes, self.tenant_bytes = 0, Counter[str]()
        self.open: dict[RetentionName, _Retention] = {}
        self._deadlines: list[tuple[float, RetentionName]] = []  # a heap; it may also hold outdated deadlines
        self._entries, self._tenant_entries = 0, Counter[str]()

    def is_full_for(self, tenant: str) -> bool:
        return self._entries >= _MAX_ENTRIES or self._tenant_entries[tenant] >= _MAX_ENTRIES_PER_TENANT

    def room_for(self, tenant: str, limit: int, tenant_limit: int) -> int:
        """How many more bytes a tenant may retain, given the limit for all tenants and the limit for each."""
        return max(min(limit - self.bytes, tenant_limit - self.tenant_bytes[tenant]), 0)

    def begin(self, name: RetentionName, deadline: float) -> Addition:
        """Creates a retention, or prolongs the one with this name. It is never shortened."""
        tenant = name[1]
        if name not in self.open:
            self._count(tenant, entries=_ENTRIES_PER_RETENTION)
        retention = self.open.setdefault(name, _Retention())
        before, retention.chunks = len(retention.chunks), [chunk for chunk in retention.chunks if chunk.is_retained]
        self._count(tenant, entries=len(retention.chunks) - before)
        if deadline > retention.deadline:
            retention.deadline = deadline
            self._note_deadline(deadline, name)
        return Addition(tenant, retention, {chunk.location: chunk for chunk in retention.chunks})

    def add(self, addition: Addition, locations: Iterable[Location], size: int) -> list[Location]:
        """Adds chunks of one size to a retention. Returns those that no retention had yet, for the pool to pin."""
        tenant, retention, own = addition
        before, new = len(retention.chunks), []
        for location in locations:
            if (chunk := self.chunks.get(location)) is None:
                chunk = self.chunks[location] = _Chunk(location, size, tenant)
                new.append(location)
            if own.get(location) is not chunk:
                own[location] = chunk
                chunk.retentions += 1
                retention.chunks.append(chunk)
        self._count(tenant, size * len(new), len(retention.chunks) - before)
        return new

    def end(self, name: RetentionName) -> dict[int, list[Location]]:
        """Ends a retention. Returns the chunks that no retention has any more, by their size."""
        ended: dict[int, list[Location]] = {}
        if retention := self.open.pop(name, None):
            self._count(name[1], entries=-len(retention.chunks) - _ENTRIES_PER_RETENTION)
            for chunk in retention.chunks:
                chunk.retentions -= 1
                if chunk.is_retained and not chunk.retentions:
                    ended.setdefault(self.forget(chunk.location), []).append(chunk.location)
        return ended

    def expired(self, now: float) -> Iterable[RetentionName]:
        while self._deadlines and self._deadlines[0][0] <= now:
            _, name = heapq.heappop(self._deadlines)
            if name in self.open and self.open[name].deadline <= now:
                yield name

    def forget(self, location: Location) -> int:
        """Takes a retained chunk out of every retention, and returns its size."""
        chunk = self.chunks.pop(location)
        chunk.is_retained = False
        self._count(chunk.tenant, -chunk.size)
        return chunk.size

    def _note_deadline(self, deadline: float, name: RetentionName) -> None:
        heapq.heappush(self._deadlines, (deadline, name))
        if len(self._deadlines) > 2 * len(self.open) + 1024:
            self._deadlines = [(retention.deadline, name) for name, retention in self.open.items()]
            heapq.heapify(self._deadlines)

    def _count(self, tenant: str, size: int = 0, entries: int = 0) -> None:
        self.bytes, self._entries = self.bytes + size, self._entries + entries
        for counts, more in (self.tenant_bytes, size), (self._tenant_entries, entries):
            counts[tenant] += more
            if not counts[tenant]:
                del counts[tenant]
