"""Keeps the disk busy while its callers checksum, encode and decode.

Calls that share a disk end together, and it would then be idle until their threads came back with more. So the last
thread waits, and its call begins when another one ends.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_MIN_RUNNING = 2
# On a disk this slow the checksum does not matter either, and the other calls may hang.
_MAX_WAIT_SECONDS = 0.1
_BURST_GAP_SECONDS = 1.0


class Stagger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._max_calls = 0  # at once in this burst, which is how many threads there seem to be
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
