"""The pool's chunks in the order in which they expire. It exists only with `max_age_seconds`."""

import heapq

from kvplug.core.envelope import has_expired
from kvplug.core.tiers import Location


class Ages:
    def __init__(self, max_age_seconds: float) -> None:
        self.max_age_seconds = max_age_seconds
        self._keys_by_time: dict[float, dict[Location, bytes]] = {}
        self._times: list[float] = []  # a heap; it may also hold times whose chunks are all gone

    def add(self, location: Location, key: bytes, stored_at: float) -> None:
        if stored_at not in self._keys_by_time:
            if len(self._times) > 2 * len(self._keys_by_time) + 1024:
                self._times = list(self._keys_by_time)
                heapq.heapify(self._times)
            self._keys_by_time[stored_at] = {}
            heapq.heappush(self._times, stored_at)
        self._keys_by_time[stored_at][location] = key

    def remove(self, location: Location, stored_at: float) -> None:
        if (keys := self._keys_by_time.get(stored_at)) and keys.pop(location, None) and not keys:
            del self._keys_by_time[stored_at]

    def take_expired(self, limit: int) -> list[tuple[Location, bytes]]:
        """Removes and returns up to `limit` expired chunks, each as its location and key."""
        taken: list[tuple[Location, bytes]] = []
        while self._times and len(taken) < limit and has_expired(self._times[0], self.max_age_seconds):
            keys = self._keys_by_time.get(self._times[0], {})
            taken += (keys.popitem() for _ in range(min(len(keys), limit - len(taken))))
            if not keys:
                self._keys_by_time.pop(heapq.heappop(self._times), None)
        return taken
