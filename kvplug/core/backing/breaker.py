"""Decides when a failing tier may be called again."""

import time

_FAILURES_TO_OPEN = 3


class Breaker:
    """A circuit breaker.

    It opens after a few failures in a row, or one hang. Each further failure doubles its pause.
    """

    def __init__(self, first_pause_seconds: float, longest_pause_seconds: float) -> None:
        self._first_pause, self._longest_pause = first_pause_seconds, longest_pause_seconds
        self._failures = 0
        self._retry_at = 0.0

    @property
    def is_open(self) -> bool:
        """True until a call has worked, even when the current pause is over."""
        return self._failures >= _FAILURES_TO_OPEN

    @property
    def pause_left(self) -> float:
        return max(self._retry_at - time.monotonic(), 0)

    def count_failure(self, *, hung: bool) -> None:
        if self.pause_left:
            return  # calls that were running together count as one failure
        self._failures = max(self._failures + 1, _FAILURES_TO_OPEN if hung else 0)
        if self.is_open:
            doublings = min(self._failures - _FAILURES_TO_OPEN, 16)
            self._retry_at = time.monotonic() + min(self._first_pause * 2**doublings, self._longest_pause)

    def end_pause(self) -> None:
        self._retry_at = 0

    def close(self) -> None:
        self._failures, self._retry_at = 0, 0
