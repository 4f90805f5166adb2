"""Remembers which tenants are being erased or just were, so that work under way does not bring their chunks back."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# Longer than any store waits in a queue, and than any read takes.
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
        """Whether a tenant's store or read must keep nothing.

        `asked_at` is the `time.monotonic` at which it was asked for.
        """
        return tenant in self._running or asked_at <= self._ended_at.get(tenant, -math.inf)
