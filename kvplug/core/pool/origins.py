"""When and for whom each of the pool's chunks was stored."""

import heapq
from operator import itemgetter

from kvplug.core.tiers import Location

_LARGEST_TENANTS = 10


class Origins:
    """Each location's tenant and time, from its allocation until it is freed. No tenant is the empty label."""

    def __init__(self) -> None:
        self.stored_at: dict[Location, float] = {}
        self.tenant_bytes: dict[str, int] = {}
        self._tenants: dict[Location, str] = {}

    def tenant_at(self, location: Location) -> str:
        return self._tenants.get(location, "")

    def add(self, location: Location, size: int, tenant: str, stored_at: float) -> None:
        self.stored_at[location] = stored_at
        self.tenant_bytes[tenant] = self.tenant_bytes.get(tenant, 0) + size
        if tenant:
            self._tenants[location] = tenant

    def remove(self, location: Location, size: int) -> tuple[str, float]:
        """Returns the location's tenant, and when its chunk was stored."""
        tenant = self._tenants.pop(location, "")
        if left := self.tenant_bytes[tenant] - size:
            self.tenant_bytes[tenant] = left
        else:
            del self.tenant_bytes[tenant]
        return tenant, self.stored_at.pop(location)

    def largest_tenants(self) -> dict[str, int]:
        return dict(heapq.nlargest(_LARGEST_TENANTS, self.tenant_bytes.items(), key=itemgetter(1)))
