"""When and for whom each of the pool's chunks was stored."""

import heapq
import struct
from functools import lru_cache
from operator import itemgetter

from kvplug.core.tiers import Location

_LARGEST_TENANTS = 10
_TIME = struct.Struct("d")


@lru_cache(maxsize=256)
def _pack(tenant: str, stored_at: float) -> bytes:
    """The chunks of one store share one record. Unlike a tuple, bytes cost the garbage collector nothing."""
    return _TIME.pack(stored_at) + tenant.encode()


@lru_cache(maxsize=256)
def _unpack(record: bytes) -> tuple[str, float]:
    return record[_TIME.size :].decode(), _TIME.unpack_from(record)[0]


_NO_RECORD = _pack("", 0)


class Origins:
    """Each location's tenant and time, from its allocation until it is freed. No tenant is the empty label."""

    def __init__(self) -> None:
        self.tenant_bytes: dict[str, int] = {}
        # One table for both facts, since each table costs about 60 bytes for every chunk in the pool.
        self._records: dict[Location, bytes] = {}

    def tenant_at(self, location: Location) -> str:
        return _unpack(self._records.get(location, _NO_RECORD))[0]

    def time_at(self, location: Location) -> float:
        return _unpack(self._records[location])[1]

    def add(self, location: Location, size: int, tenant: str, stored_at: float) -> None:
        self._records[location] = _pack(tenant, stored_at)
        self.tenant_bytes[tenant] = self.tenant_bytes.get(tenant, 0) + size

    def set_time(self, location: Location, stored_at: float) -> None:
        self._records[location] = _pack(self.tenant_at(location), stored_at)

    def remove(self, location: Location, size: int) -> tuple[str, float]:
        """Returns the location's tenant, and when its chunk was stored."""
        tenant, stored_at = _unpack(self._records.pop(location))
        if left := self.tenant_bytes[tenant] - size:
            self.tenant_bytes[tenant] = left
        else:
            del self.tenant_bytes[tenant]
        return tenant, stored_at

    def largest_tenants(self) -> dict[str, int]:
        return dict(heapq.nlargest(_LARGEST_TENANTS, self.tenant_bytes.items(), key=itemgetter(1)))
