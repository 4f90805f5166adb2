"""How long one kind of call to a tier has lately taken."""

import time
from collections import deque
from statistics import median_low

# A newer measurement replaces those that are older than this.
_FRESH_SECONDS = 1.5


class Timings:
    """Estimates a call's time from recent calls.

    Calls are bucketed by size, since a call has a latency as well as a rate.

    Estimates err on the short side: a call that is made corrects its estimate, but a call that is refused never does.
    """

    def __init__(self) -> None:
        # By bucket, each call's end time, seconds and size.
        self._recent: dict[int, deque[tuple[float, float, int]]] = {}
        self._typical: dict[int, tuple[float, int]] = {}  # seconds and size

    def add(self, size: int, seconds: float) -> None:
        now, recent = time.monotonic(), self._recent.setdefault(size.bit_length(), deque(maxlen=3))
        while recent and recent[0][0] < now - _FRESH_SECONDS:
            recent.popleft()
        recent.append((now, seconds, size))
        self._typical[size.bit_length()] = median_low(sample[1:] for sample in recent)
        # Sizes that seem slow are not tried again. So a fast call drops their stale timings, in case the tier has
        # recovered.
        for bucket, (its_seconds, its_size) in list(self._typical.items()):
            is_stale = self._recent[bucket][-1][0] < now - _FRESH_SECONDS
            if is_stale and its_seconds > 2 * seconds * max(its_size / max(size, 1), 1):
                del self._typical[bucket], self._recent[bucket]

    def expected_seconds(self, size: int) -> float:
        """0 if no call has been measured."""
        if not self._typical:
            return 0
        bucket = size.bit_length()
        seconds, its_size = (
            self._typical.get(bucket) or self._typical[min(self._typical, key=lambda k: abs(k - bucket))]
        )
        return seconds if size >= its_size else seconds * size / its_size
