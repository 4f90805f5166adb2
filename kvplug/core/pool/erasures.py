"""Which tenants are being erased, or just were, so that nothing which was under way brings their chunks back."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# No store waits in a queue, and no read takes, this long.
_REMEMBERED_SECONDS = 3600


class Erasures:
    def __init__(self) -> None:
        self._running: Counter[str] = Counter()
        self._ended_at: dict[str, float] = {}  # the earliest first

    @contextmanager
    def running(self, tenant: str) -> Iterator[None]:
        self._running += Counter([tenant])
        try:
            yield
        finally:
            self._ended_at.pop(tenant, None)
            self._ended_at[tenant] = now = time.monotonic()
            self._running -= Counter([tenant])
            while self._ended_at[earliest := next(iter(self._ended_at))] < now - _REMEMBERED_SECONDS:
                del self._ended_at[earliest]

    def forbid(self, tenant: str, asked_at: float) -> bool:
        """Whether a store or a read that was asked for at this `time.monotonic` must keep nothing."""
        return tenant in self._running or asked_at <= self._ended_at.get(tenant, -math.inf)
