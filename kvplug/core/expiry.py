"""Frees the pool's expired chunks and notes, even while no request comes."""

import math
import threading
import time

from kvplug.core.state import State
from kvplug.core.steps import without_pauses

_TICK_SECONDS = 0.25
_NOTE_SWEEPS_PER_LIFETIME = 100


class ExpiryThread:
    def __init__(self, state: State) -> None:
        self._state = state
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvplug expiring", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        pool, notes_swept_at, pause = self._state.pool, time.monotonic(), _TICK_SECONDS
        while not self._closed.wait(pause):
            with pool.faults.contained("freeing expired chunks"), pool.lock:
                if pool.index.ages:  # an expired hold would keep expired chunks pinned
                    pool.expire_holds()
                    without_pauses(pool.finish_unpinning())
                pause = 0.001 if pool.index.remove_some_expired() else _TICK_SECONDS
                max_age, now = pool.index.ages.max_age_seconds if pool.index.ages else math.inf, time.monotonic()
                if now >= notes_swept_at + max(max_age / _NOTE_SWEEPS_PER_LIFETIME, 1):
                    self._state.recorder.journal.forget_notes(added_before=now - max_age)
                    notes_swept_at = now
