"""One request's lookup, from its arrival until the engine takes the answer."""

import itertools
import time
from collections.abc import Callable, Mapping

from kvplug.client.interrupts import SafeFuture
from kvplug.client.results import Hit, give_up, hold_of
from kvplug.client.session import Session
from kvplug.client.sources import Sources
from kvplug.core.keys import Keys
from kvplug.core.terms import Terms

# While a request queues, others store its prefix, and release holds that had shortened its hit.
_PARTIAL_ANSWER_SECONDS = 0.25

_numbers = itertools.count(1)


class RequestLookup:
    """It keeps its hit until the next has arrived, so that nothing is evicted in between."""

    def __init__(
        self, session: Session, keys: Keys, most: int, seconds: float | None, group_starts: Mapping[str, int]
    ) -> None:
        self._session, self._keys, self._most, self._seconds = session, keys, most, seconds
        self.group_starts = group_starts
        self.end = min(most - most % keys.chunk_tokens, keys.tokens)
        self.arrival = next(_numbers)
        self.computed = 0
        """What the engine had when it last said."""
        self.hit: Hit | None = None
        self.sources = Sources()
        """Of all its lookups together."""
        self.terms = Terms()
        """Of the latest lookup."""
        self.is_offered = False
        self.is_loading = False
        self.is_awaited = False
        """The engine has been told to ask again."""
        self._number = 0
        self._start = 0
        self._pooled = seconds is not None  # an engine that waits cannot be told of a failed load either
        self._pending: SafeFuture[Hit] | None = None

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def is_holding(self) -> bool:
        return self.hit is not None and self.hit.tokens > 0

    def begin(self, terms: Terms, on_answer: Callable[["RequestLookup"], None], *, pool_only: bool = False) -> None:
        """`on_answer` is called from any thread, and `collect` must follow."""
        old, self._start, self._number = self._pending, self.computed, self._number or next(_numbers)
        # What workers read themselves is not in the pool, and would be lost by asking that alone.
        seconds = 0 if pool_only and self._session.service.hits_are_all_pooled else self._seconds
        self.terms, self._pending = (
            terms,
            self._session.lookup(
                self._keys,
                self._start,
                self._most,
                seconds=seconds,
                pooled=self._pooled,
                request=self._number,
                terms=terms,
                group_starts=self.group_starts,
                when_done=lambda: on_answer(self),
            ),
        )
        give_up(old)

    def wait(self, seconds: float) -> None:
        if self._pending:
            self._pending.wait(seconds)

    def collect(self, *, wait: bool = False) -> Hit | None:
        """Takes the answer, if one has come, and gives it. One that was put off leaves no hit."""
        if self._pending is None or not (wait or self._pending.done()):
            return None
        new, old, self._pending = self._pending.result(), self.hit, None
        self.hit = None if hold_of(new).was_put_off else new
        self.sources.add(hold_of(new).sources)
        if old:
            old.release()
        return new

    def has_wrong_start(self) -> bool:
        """The engine has lost the tokens before the hit, or already has some of those that are being fetched."""
        size = self._keys.chunk_tokens
        return self.computed < self._start or (self.is_pending and self.computed // size > self._start // size)

    def holds_too_much(self) -> bool:
        size = self._keys.chunk_tokens
        return self.is_holding and self.computed // size > self._start // size

    def is_outdated(self) -> bool:
        """Whether the hit may be about to expire, or the tiers may have more after what the engine has."""
        assert self.hit
        size = self._keys.chunk_tokens
        # If the engine has the chunk at which the hit ended, later ones may be cached.
        is_passed = self.hit.end < self.end and self.computed // size > self.hit.end // size
        return is_passed or (self.expires_soon() and not self.is_awaited)

    def expires_soon(self) -> bool:
        """After half of its time, so that a claim which is still on its way finds the hold alive."""
        if not (self.hit and self.is_holding):
            return False
        return time.monotonic() > hold_of(self.hit).began_at + self._session.service.config.hold_seconds / 2

    def may_have_grown(self) -> bool:
        assert self.hit
        return self.hit.end < self.end and self._age() > _PARTIAL_ANSWER_SECONDS

    def claim(self) -> None:
        """Of the hit that was given last. It does not wait for the service's answer."""
        assert self.hit
        hold_of(self.hit).claim(wait=False)
        self.is_loading = True
        give_up(self._pending)
        self._pending = None

    def release(self) -> None:
        give_up(self._pending)
        if self.hit:
            self.hit.release()
        self._pending = self.hit = None
        self.is_offered = self.is_loading = False

    def count(self, tail_tokens: int = 0) -> None:
        """The engine has what it will take. No lookup may be pending, or its count would wait for ever."""
        if self._number:
            self._session.count_request(self._number, tail_tokens)
            self._number = 0

    def _age(self) -> float:
        """An answer that the engine was waiting for is taken however old, or a slow engine would wait for ever."""
        assert self.hit
        return 0 if self.is_awaited else time.monotonic() - hold_of(self.hit).began_at
