"""The state of the first tier, and the lock over it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvplug.core.events import Events
from kvplug.core.eviction import EvictionPolicy
from kvplug.core.faults import Faults
from kvplug.core.index import Index
from kvplug.core.tickets import Tickets
from kvplug.core.tiers import DirectTier


class Pool:
    def __init__(
        self,
        name: str,
        tier: DirectTier,
        policy: EvictionPolicy,
        events: Events,
        faults: Faults,
        hold_seconds: float,
        clock: Callable[[], float],
    ) -> None:
        self.events, self.faults = events, faults
        self.index = Index(name, tier, policy, events, faults)
        self.tickets = Tickets(self.index, hold_seconds, clock)
        self._lock = threading.Lock()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The index and the tickets may be used only in here. Nothing in here waits, or resolves a future."""
        with self._lock:
            # An expired hold matters only to the next turn, so no timer is needed.
            self.tickets.expire()
            yield
