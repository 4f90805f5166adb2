"""Frees what has expired in the service's own memory, also while no request comes."""

import threading
import time

from kvplug.core.state import State

_TICK_SECONDS = 0.25
_SWEEPS_OF_NOTES_IN_A_LIFETIME = 100


class ExpiryThread:
    def __init__(self, state: State, max_age_seconds: float) -> None:
        self._state, self._max_age = state, max_age_seconds
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvplug expiring", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        pool, sweep_notes_at, pause = self._state.pool, 0.0, _TICK_SECONDS
        while not self._closed.wait(pause):
            with pool.faults.contained("freeing expired chunks"), pool.lock:
                pause = 0.001 if pool.index.remove_some_expired() else _TICK_SECONDS
                if (now := time.monotonic()) >= sweep_notes_at:
                    self._state.recorder.journal.forget_notes(left_before=now - self._max_age)
                    sweep_notes_at = now + max(self._max_age / _SWEEPS_OF_NOTES_IN_A_LIFETIME, 1)
