"""Erases tenants all through the soak, and tells the engines which KV must be gone because of erasure or age."""

import threading
import time
from collections import deque
from contextlib import contextmanager

from prompts import pick_tenant, salt_of

import kvplug


class Eraser:
    """It runs beside the faults, and the tenant's requests go on. Only an erasure that succeeds promises anything."""

    def __init__(self, cache, engines, board, every_seconds, rng):
        self.erasures = self.failures = 0
        self._cache, self._engines, self._board, self._every_seconds, self._rng = (
            cache,
            engines,
            board,
            every_seconds,
            rng,
        )
        self._erasing, self._is_closed = threading.Lock(), threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    @contextmanager
    def paused(self, seconds):
        assert self._erasing.acquire(timeout=seconds), "an erasure hangs"
        try:
            yield
        finally:
            self._erasing.release()

    def close(self):
        self._is_closed.set()

    def _run(self):
        while not self._is_closed.wait(self._rng.uniform(0, 2 * self._every_seconds)):
            with self._erasing:
                self._erase(pick_tenant(self._rng))

    def _erase(self, tenant):
        cutoff = min(engine.board.stores_started_before[tenant] for engine in self._engines)
        try:
            if salt := salt_of(tenant):
                self._cache.clear(tenant=salt)
            else:
                self._cache.clear(unlabelled=True)
        except kvplug.UnavailableError:
            self.failures += 1
        else:
            self._board.erased_before[tenant] = cutoff
            self.erasures += 1


class ExpiryClock:
    """A chunk's age counts from some moment of its store, so here it counts from when all earlier stores had ended."""

    def __init__(self, engines, board, max_age_seconds):
        self._engines, self._board, self._max_age_seconds = engines, board, max_age_seconds
        self._cutoffs = deque()  # each with the time from which it holds

    def tick(self):
        cutoff = min(engine.board.stores_finished_before for engine in self._engines)
        self._cutoffs.append((time.time() + self._max_age_seconds, cutoff))
        while self._cutoffs[0][0] < time.time():
            self._board.expired_before = self._cutoffs.popleft()[1]
