"""A decode worker looks prefixes up on its scheduler's thread, where a wait would stop every running request."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

log = logging.getLogger("kvplug")

T = TypeVar("T")

_WAIT_SECONDS = 0.05
# The share of its time that the scheduler may wait, so that many quick lookups cannot stall decoding either.
_MAX_SHARE_OF_TIME = 0.1


class DecodeLookups:
    """A late answer counts as a miss, which costs little: the prefill worker then sends that KV."""

    def __init__(self) -> None:
        """Call it on the scheduler's thread."""
        self._scheduler = threading.get_ident()
        self._helper = ThreadPoolExecutor(1, "kvplug lookup")
        self._latest: Future[Any] | None = None
        self._given_up = 0
        self._seconds_left, self._last_ended = _WAIT_SECONDS, time.monotonic()

    def run(self, lookup: Callable[[], T], miss: T) -> T:
        if threading.get_ident() != self._scheduler:
            return lookup()
        # While one lookup is late, the requests behind it do not wait at all.
        if self._latest is None or self._latest.done():
            self._latest = answer = self._helper.submit(lookup)
            if self._wait_for(answer):
                return answer.result()
        self._given_up += 1
        if self._given_up.bit_count() == 1:
            log.warning("a slow lookup was taken as a miss, so that decoding goes on (%d so far)", self._given_up)
        return miss

    def close(self) -> None:
        self._helper.shutdown(wait=False)

    def _wait_for(self, answer: Future[Any]) -> bool:
        began = time.monotonic()
        allowed = min(self._seconds_left + (began - self._last_ended) * _MAX_SHARE_OF_TIME, _WAIT_SECONDS)
        is_done = bool(wait([answer], allowed).done)
        self._last_ended = time.monotonic()
        self._seconds_left = max(allowed - (self._last_ended - began), 0)
        return is_done
