"""Estimates how long the engine takes to compute a prompt, so that the service can skip a tier that is slower."""

import math
from collections import deque
from statistics import median_high

_KEPT, _COMPARED = 32, 3


class PrefillRate:
    """The engine's latest prefills.

    The time for a token depends on the prompt's length, so an estimate uses the prefills of about the same length.
    """

    def __init__(self) -> None:
        self._latest: deque[tuple[float, float]] = deque(maxlen=_KEPT)  # log2 of the tokens, and seconds per token

    def add(self, tokens: int, seconds: float) -> None:
        self._latest.appendleft((math.log2(tokens), seconds / tokens))

    def min_seconds(self, tokens: int) -> float | None:
        """The time for `tokens` at the best recent rate.

        Slower prefills may have shared their steps with other requests.
        """
        return tokens * min(seconds for _, seconds in self._latest) if self._latest else None

    def seconds_per_token(self, tokens: int) -> float:
        """The time for each token in a prefill of this length, or 0 if no prefill has been recorded."""
        if not self._latest or tokens <= 0:
            return 0
        size = math.log2(tokens)
        nearest = sorted(self._latest, key=lambda sample: round(abs(sample[0] - size)))[:_COMPARED]
        return median_high(seconds for _, seconds in nearest) if len(nearest) > 2 else nearest[0][1]
