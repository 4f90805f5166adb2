"""The times that order a folder's chunks: the wall clock's, except that they never go back."""

import os
import time
from contextlib import suppress
from pathlib import Path

STEP_NS = 100
"""The finest that every common file system keeps."""


class Clock:
    """For one thread at a time. The folder's modification time passes its time on to other and later processes."""

    def __init__(self, folder: Path) -> None:
        self._folder = os.fspath(folder)
        self.latest = 0
        self._advanced_at = time.monotonic_ns()

    def advance(self, steps: int, after: int = 0) -> int:
        """The present time. It is at least `steps` later than `after`, and than any that was given out before."""
        with suppress(OSError):  # the folder has been removed
            after = max(after, os.stat(self._folder).st_mtime_ns)
        # While it is ahead, it runs at half speed: the wall clock catches up, and times in whole seconds still differ.
        now = time.monotonic_ns()
        at_half_speed = self.latest + (now - self._advanced_at) // 2
        latest = max(time.time_ns(), at_half_speed, max(self.latest, after) + steps * STEP_NS)
        self.latest, self._advanced_at = latest + -latest % STEP_NS, now
        # Merely asking the time writes nothing: it could replace a later time that another process has just written.
        if steps:
            with suppress(OSError):  # the folder has been removed, or is read-only
                os.utime(self._folder, ns=(self.latest, self.latest))
        return self.latest
