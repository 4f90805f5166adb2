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

# A partial hit is looked up again after this long. While a request waits, others may store its prefix, or release the
# holds that had shortened its hit.
_PARTIAL_ANSWER_SECONDS = 0.25

_numbers = itertools.count(1)


class RequestLookup:
    """One request's current hit and pending lookup.

    The old hit stays held until the next answer has arrived, so that nothing is evicted in between.
    """

    def __init__(
        self, session: Session, keys: Keys, max_tokens: int, seconds: float | None, group_starts: Mapping[str, int]
    ) -> None:
        self._session, self._keys, self._max_tokens, self._seconds = session, keys, max_tokens, seconds
        self.group_starts = group_starts
        self.end = min(max_tokens - max_tokens % keys.chunk_tokens, keys.tokens)
        self.arrival = next(_numbers)
        self.computed = 0
        """How many tokens the engine had when it last asked."""
        self.hit: Hit | None = None
        self.sources = Sources()
        """The tiers that the chunks came from, over all of this request's lookups."""
        self.terms = Terms()
        """The terms of the latest lookup."""
        self.is_offered = False
        self.is_loading = False
        self.is_awaited = False
        """Whether the engine has been told to ask again."""
        self._number = 0
        self._start = 0
        # An engine that waits for its lookups cannot be told of a failed load, so its hits must be in the pool.
        self._pooled = seconds is not None
        self._pending: SafeFuture[Hit] | None = None

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def is_holding(self) -> bool:
        return self.hit is not None and self.hit.tokens > 0

    def begin(self, terms: Terms, on_answer: Callable[["RequestLookup"], None], *, pool_only: bool = False) -> None:
        """Begins a new lookup. `on_answer` is called on any thread, and must arrange for `collect` to be called."""
        old, self._start, self._number = self._pending, self.computed, self._number or next(_numbers)
        # A hit in a tier that workers read themselves is not in the pool, so asking only the pool would lose it.
        seconds = 0 if pool_only and self._session.service.hits_are_all_pooled else self._seconds
        self.terms, self._pending = (
            terms,
            self._session.lookup(
                self._keys,
                self._start,
                self._max_tokens,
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
        """Returns the new answer, if one has come, and releases the old hit.

        If the lookup was put off, `hit` is None.
        """
        if self._pending is None or not (wait or self._pending.done()):
            return None
        new, old, self._pending = self._pending.result(), self.hit, None
        self.hit = None if hold_of(new).was_put_off else new
        self.sources.add(hold_of(new).sources)
        if old:
            old.release()
        return new

    def has_wrong_start(self) -> bool:
        """Whether the engine has lost tokens before the hit, or already has some of those that are being fetched."""
        size = self._keys.chunk_tokens
        return self.computed < self._start or (self.is_pending and self.computed // size > self._start // size)

    def holds_too_much(self) -> bool:
        """Whether the engine has meanwhile got some of the chunks that are held."""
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
        """Whether half of the hold's time has passed. The other half ensures that a claim arrives before it expires."""
        if not (self.hit and self.is_holding):
            return False
        return time.monotonic() > hold_of(self.hit).began_at + self._session.service.config.hold_seconds / 2

    def may_have_grown(self) -> bool:
        assert self.hit
        return self.hit.end < self.end and self._age() > _PARTIAL_ANSWER_SECONDS

    def claim(self) -> None:
        """Turns the current hit's hold into a lease, without waiting for the service's answer."""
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
        """Has the service count the request's hits and misses, once the engine has taken what it wants.

        No lookup may start afterwards, or the service would keep its record and never count it.
        """
        if self._number:
            self._session.count_request(self._number, tail_tokens)
            self._number = 0

    def _age(self) -> float:
        """The hit's age in seconds.

        An answer that the engine was waiting for has age 0, since a slow engine would otherwise find every answer too
        old and wait for ever.
        """
        assert self.hit
        return 0 if self.is_awaited else time.monotonic() - hold_of(self.hit).began_at
