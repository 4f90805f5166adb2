"""What the engine would need to compute a request, against which the service weighs a slow tier."""

import math
from collections import deque
from statistics import median_high

_KEPT, _COMPARED = 32, 3


class PrefillRate:
    """The time for a token depends on the prompt's length, so prefills of about the same length are compared."""

    def __init__(self) -> None:
        self._latest: deque[tuple[float, float]] = deque(maxlen=_KEPT)  # the log of the tokens, and seconds a token

    def add(self, tokens: int, seconds: float) -> None:
        self._latest.appendleft((math.log2(tokens), seconds / tokens))

    def least_seconds(self, tokens: int) -> float | None:
        """At the best recent rate, since the other prefills may have shared their steps with more requests."""
        return tokens * min(seconds for _, seconds in self._latest) if self._latest else None

    def seconds_per_token(self, tokens: int) -> float:
        """0 while it is not known."""
        if not self._latest or tokens <= 0:
            return 0
        size = math.log2(tokens)
        nearest = sorted(self._latest, key=lambda sample: round(abs(sample[0] - size)))[:_COMPARED]
        return median_high(seconds for _, seconds in nearest) if len(nearest) > 2 else nearest[0][1]
