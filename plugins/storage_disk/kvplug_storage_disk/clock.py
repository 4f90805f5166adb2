"""The clock for chunks' times of last use. It follows the wall clock, but never goes back."""

import os
import time
from contextlib import suppress
from pathlib import Path

STEP_NS = 100
"""The finest step in time that every common file system stores."""


class Clock:
    """For one thread at a time. Other and later processes learn its time from the folder's modification time."""

    def __init__(self, folder: Path) -> None:
        self._folder = os.fspath(folder)
        self.latest = 0
        self._advanced_at = time.monotonic_ns()

    def advance(self, steps: int, after: int = 0) -> int:
        """The present time. It is at least `steps` steps later than `after`, and than any time returned before."""
        with suppress(OSError):  # the folder has been removed
            after = max(after, os.stat(self._folder).st_mtime_ns)
        # While this clock is ahead, it runs at half speed. So the wall clock catches up, and time still passes on file
        # systems that store only whole seconds.
        now = time.monotonic_ns()
        at_half_speed = self.latest + (now - self._advanced_at) // 2
        latest = max(time.time_ns(), at_half_speed, max(self.latest, after) + steps * STEP_NS)
        self.latest, self._advanced_at = latest + -latest % STEP_NS, now
        # With no steps, nothing is written: that could replace a later time that another process has just written.
        if steps:
            with suppress(OSError):  # the folder has been removed, or is read-only
                os.utime(self._folder, ns=(self.latest, self.latest))
        return self.latest
