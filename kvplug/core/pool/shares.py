"""Takes room first from the tenants that hold more than their share of the pool. It exists only with `tenant_share`."""

import ctypes
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator

from kvplug.core.pool.origins import Origins
from kvplug.core.tiers import Location

# How many other tenants' chunks to skip in the policy's order. Without a limit, each store might walk all of them.
_MAX_PASSED_OVER = 64
_NONE: OrderedDict[Location, bytes] = OrderedDict()


def _untracked_table() -> OrderedDict[Location, bytes]:
    """Hidden from the garbage collector, which would take 0.4 s for a million entries. Bytes cannot form a cycle."""
    table: OrderedDict[Location, bytes] = OrderedDict()
    ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(table))
    return table


class Shares:
    def __init__(self, share: float, capacity: int, origins: Origins) -> None:
        self.share, self.share_bytes = share, int(share * capacity)
        self.pinned_bytes: Counter[str] = Counter()
        """By tenant. A tenant cannot make room by evicting its pinned chunks."""
        self._capacity, self._origins = capacity, origins
        self._over_share = {tenant for tenant, size in origins.tenant_bytes.items() if size > self.share_bytes}
        self._oldest_first: dict[str, OrderedDict[Location, bytes]] = {}  # each tenant's keys

    def add(self, location: Location, key: bytes) -> None:
        if (tenant := self._origins.tenant_at(location)) not in self._oldest_first:
            self._oldest_first[tenant] = _untracked_table()
        self._oldest_first[tenant][location] = key

    def touch(self, tail_first: Iterable[Location | None]) -> None:
        for location in filter(None, tail_first):
            if location in (keys := self._oldest_first.get(self._origins.tenant_at(location), _NONE)):
                keys.move_to_end(location)

    def remove(self, location: Location, tenant: str) -> None:
        if (keys := self._oldest_first.get(tenant)) and keys.pop(location, None) and not keys:
            del self._oldest_first[tenant]
        self.recount(tenant)

    def count_pinned(self, locations: Iterable[Location], size: int) -> None:
        """Counts chunks that have become pinned. A negative `size` means that they are no longer pinned."""
        for tenant, count in Counter(map(self._origins.tenant_at, locations)).items():
            self.pinned_bytes[tenant] += count * size
            if not self.pinned_bytes[tenant]:
                del self.pinned_bytes[tenant]

    def recount(self, tenant: str) -> None:
        (self._over_share.add if self.room_in_share(tenant) < 0 else self._over_share.discard)(tenant)

    def room_in_share(self, tenant: str) -> int:
        return self.share_bytes - self._origins.tenant_bytes.get(tenant, 0)

    def max_bytes(self, tenant: str, used_bytes: int) -> int:
        """The most that a tenant can hold: its share, or if more, all that other tenants do not use of their shares."""
        others = used_bytes - self._origins.tenant_bytes.get(tenant, 0)
        within_shares = others + sum(map(self.room_in_share, self._over_share - {tenant}))
        return max(self.share_bytes, self._capacity - within_shares)

    def excess(self, tenant: str, demand: int) -> dict[str, int]:
        """For each tenant that would be over its share if `tenant` got `demand` more bytes, by how many bytes."""
        excess = {other: -self.room_in_share(other) for other in self._over_share}
        if demand > (room := self.room_in_share(tenant)):
            excess[tenant] = demand - room
        return excess

    def keys_to_evict(
        self, excess: dict[str, int], policy_order: Iterable[bytes], locate: Callable[[bytes], Location | None]
    ) -> Iterator[bytes]:
        """Yields keys of the tenants in `excess`. The caller lowers `excess` as it takes their chunks.

        The keys come in the policy's order at first. If that order skips too many other tenants' chunks, the rest come
        least recently used first.
        """
        passed_over = 0
        for key in policy_order:
            if (location := locate(key)) and excess.get(self._origins.tenant_at(location), 0) > 0:
                yield key
            elif (passed_over := passed_over + 1) >= _MAX_PASSED_OVER:
                break
        for tenant in sorted(excess, key=excess.__getitem__, reverse=True):
            for key in self._oldest_first.get(tenant, _NONE).values():
                if excess[tenant] <= 0:
                    break
                yield key
