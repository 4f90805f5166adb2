"""Staggers calls, to keep the disk busy while its callers checksum, encode and decode.

Calls that start together on one disk also end together, and the disk is then idle while all their threads compute. So
the last thread waits, and starts its call when another call ends.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_MIN_RUNNING = 2
# The longest wait. If calls take longer, the time to checksum hardly matters, and the other calls may hang.
_MAX_WAIT_SECONDS = 0.1
_BURST_GAP_SECONDS = 1.0


class Stagger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._max_calls = 0  # the most calls at once in this burst, taken as the number of threads
        self._last_end = 0.0
        self._waiting_call = threading.Event()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """At most one call waits, and only until another one begins or ends."""
        may_begin = threading.Event()
        with self._lock:
            if not self._calls and time.monotonic() > self._last_end + _BURST_GAP_SECONDS:
                self._max_calls = 0
            self._calls += 1
            self._max_calls = max(self._max_calls, self._calls)
            self._waiting_call.set()
            self._waiting_call = may_begin
            must_wait = self._calls == self._max_calls > _MIN_RUNNING
        try:
            if must_wait:
                may_begin.wait(_MAX_WAIT_SECONDS)
            yield
        finally:
            with self._lock:
                self._calls -= 1
                self._last_end = time.monotonic()
                self._waiting_call.set()
