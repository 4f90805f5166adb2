"""One request's lookup, from its arrival until the engine takes the answer."""

import itertools
import time
from concurrent.futures import Future

from kvplug.client.results import Hit, hold_of
from kvplug.client.session import Session
from kvplug.core.keys import Keys

# While a request queues, others store its prefix, and release holds that had shortened its hit.
_PARTIAL_ANSWER_SECONDS = 0.25

_numbers = itertools.count(1)


class RequestLookup:
    def __init__(self, session: Session, keys: Keys, most: int, seconds: float | None) -> None:
        self._session, self._keys, self._most, self._seconds = session, keys, most, seconds
        self.end = min(most - most % keys.chunk_tokens, keys.tokens)
        self._number = 0
        self._start = 0
        self._pooled = seconds is not None  # an engine that waits cannot be told of a failed load either
        self._future: Future[Hit] | None = None
        self._awaited = False

    def begin(self, start: int, seconds: float | None) -> None:
        old, self._start, self._number = self._future, start, self._number or next(_numbers)
        self._future = self._session.lookup(
            self._keys, start, self._most, seconds=seconds, pooled=self._pooled, request=self._number
        )
        # The old hold goes last, so that nothing is evicted in between.
        self._give_up(old)

    def hit(self, computed: int, *, wait: bool) -> Hit | None:
        """What can follow the `computed` tokens that the engine has. None while that is not known."""
        if self._future is None or computed < self._start:
            self.begin(computed, self._seconds)
        elif self._future.done():
            self._refresh(self._future, computed)
        assert self._future
        self._awaited = not (wait or self._future.done())
        return None if self._awaited else self._future.result()

    def claim(self) -> None:
        """Of the hit that was given last. It does not wait for the service's answer."""
        assert self._future
        hold_of(self._future.result()).claim(wait=False)

    def release(self) -> None:
        self._give_up(self._future)
        self._future = None

    def count(self) -> None:
        """The engine has what it will take. No lookup may be pending, or its count would wait for ever."""
        if self._number:
            self._session.count_request(self._number)
            self._number = 0

    def _refresh(self, answer: "Future[Hit]", computed: int) -> None:
        hit = answer.result()
        partial, chunk_tokens = hit.end < self.end, self._keys.chunk_tokens
        # An answer that the engine was waiting for is taken however old, or a slow engine would wait for ever.
        age = 0 if self._awaited else time.monotonic() - hold_of(hit).began_at
        # If the engine has the chunk at which the hit ended, later ones may be cached.
        passed = partial and computed // chunk_tokens > hit.end // chunk_tokens
        # Half, so that a claim which is still on its way finds the hold alive.
        if passed or (hit.tokens and age > self._session.service.config.hold_seconds / 2):
            self.begin(computed, self._seconds)
        elif partial and age > _PARTIAL_ANSWER_SECONDS:
            # What workers read themselves is not in the pool, and would be lost by asking that alone.
            self.begin(computed, 0 if self._session.service.hits_are_all_pooled else self._seconds)

    def _give_up(self, answer: "Future[Hit] | None") -> None:
        if answer and not answer.cancel():
            answer.result().release()
