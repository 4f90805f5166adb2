"""Moves one transfer's chunks on a few threads, and abandons the threads for which the tier hangs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvplug.core.threads import Threads


class AbandonedError(Exception):
    """The transfer has ended without this chunk."""


class Batch:
    def __init__(self, count: int, when_ended: Callable[[], None]) -> None:
        """`when_ended` is called once all the threads have ended, however late that is."""
        self._left, self._when_ended = iter(range(count)), when_ended
        self._changed = threading.Condition()
        self._running = self._touching = 0
        self._progress_at = time.monotonic()
        self._is_over = False

    def run(self, work: Callable[[int], None], threads: Threads, width: int, seconds: float) -> bool:
        """Calls `work` for each chunk, on `width` threads.

        Returns False if no chunk ended for `seconds`. In either case, nothing touches the engine's blocks afterwards.
        """
        with self._changed:
            try:
                for _ in range(width):
                    threads.start(lambda: self._work(work))
                    self._running += 1
            except RuntimeError:  # the process may start no more threads
                if not self._running:
                    self._when_ended()
                    raise
            while self._running and (self._touching or time.monotonic() < self._progress_at + seconds):
                self._changed.wait(seconds if self._touching else self._progress_at + seconds - time.monotonic())
            self._is_over = True
            return not self._running

    @contextmanager
    def touching_blocks(self) -> Iterator[None]:
        """Wraps a copy to or from the engine's blocks.

        Its time does not count against the tier, since a copy first waits for the engine's own work.
        """
        with self._changed:
            if self._is_over:
                raise AbandonedError
            self._touching += 1
        try:
            yield
        finally:
            with self._changed:
                self._touching, self._progress_at = self._touching - 1, time.monotonic()
                self._changed.notify_all()

    def _work(self, work: Callable[[int], None]) -> None:
        while True:
            with self._changed:
                self._progress_at = time.monotonic()
                if self._is_over or (position := next(self._left, None)) is None:
                    self._running -= 1
                    if not self._running:
                        self._when_ended()
                    self._changed.notify_all()
                    return
            work(position)
