"""Decides in which order an engine's waiting requests get room in the pool.

A request is looked up when it arrives. If its whole hit has no room, or cannot arrive in time, the request is put off:
it holds nothing and joins a line, and the engine is told to ask again. The head of the line is looked up again when
room comes free. A request waits only for this engine's other requests. When there are none, it takes what fits.

A waiting request is in one of these states:

- fetching: its lookup may read from the backing tiers, and has no answer yet;
- put off: it is in the line, and holds nothing;
- holding: it has a hit, which is renewed before it expires. Once `answer` has returned the hit, it is also offered;
- answered with a miss.
"""

import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Callable

from kvplug.client.results import Hit, hold_of
from kvplug.connector.lookups import RequestLookup
from kvplug.connector.prefill import PrefillRate
from kvplug.core.terms import MAX_SECONDS, Takes, Terms

_MAX_FETCHING = 8
# Other engines free room too, without telling this one, so a blocked line tries again this often.
_RETRY_SECONDS = 1.0
# A load's leases end a moment after its report, so room that has just come free may not be seen yet.
_RELEASE_SECONDS = 0.02
_MAX_COUNTED_AHEAD = 64


class Line:
    """The lookups of one engine's waiting requests. Used from the scheduler's thread."""

    def __init__(
        self, prefill: PrefillRate, busy_seconds: Callable[[], float], hold_seconds: Callable[[], float]
    ) -> None:
        self._prefill, self._busy_seconds, self._hold_seconds = prefill, busy_seconds, hold_seconds
        # Every waiting request, oldest first, with the tick at which the engine last asked about it (0 if never).
        self._asked_tick: dict[RequestLookup, int] = {}
        # The line. A request stays in it while its lookup is tried again.
        self._put_off: OrderedDict[RequestLookup, None] = OrderedDict()
        self._fetching: set[RequestLookup] = set()
        self._holding: dict[RequestLookup, None] = {}
        self._came_alone: set[RequestLookup] = set()  # told to take what fits on arrival, and not answered yet
        self._answered: deque[RequestLookup] = deque()  # any thread may append
        self._ticks = itertools.count(1)
        self._fetch_limit = _MAX_FETCHING
        self._blocked_at: float | None = None
        self._released_at = self._renewed_at = 0.0

    def arrive(self, lookup: RequestLookup) -> None:
        self.advance()
        self._asked_tick.setdefault(lookup, 0)
        if (takes := self._what_a_newcomer_takes(lookup)) == "what_fits":
            self._came_alone.add(lookup)
        self._begin(lookup, takes)

    def answer(self, lookup: RequestLookup) -> Hit | None:
        """Returns the request's hit, given what the engine has now, or None while that is not known.

        If the last answer no longer suits the request, a new lookup begins.
        """
        self.advance()
        asked_before, self._asked_tick[lookup] = self._asked_tick.get(lookup, 0), next(self._ticks)
        is_narrowing = lookup.is_offered and lookup.is_pending
        if lookup in self._put_off and not lookup.is_pending:
            self._make_way_for(lookup, asked_before)
        elif lookup.is_pending:
            if lookup.has_wrong_start() or self._has_become_urgent(lookup):
                is_narrowing = False
                self._begin(lookup, lookup.terms.takes)
        elif lookup.hit is None or lookup.has_wrong_start() or lookup.is_outdated():
            self._look_again(lookup)
        elif lookup.may_have_grown():
            self._look_again(lookup, pool_only=True)
        elif lookup.is_offered and lookup.holds_too_much():  # the engine did not take the last offer
            is_narrowing = True
            self._look_again(lookup, pool_only=True)
        self.advance()
        hit = lookup.hit if is_narrowing or not lookup.is_pending else None
        lookup.is_awaited, lookup.is_offered = hit is None, hit is not None
        return hit

    def wait_for(self, lookup: RequestLookup, seconds: float) -> None:
        lookup.wait(seconds)
        # This thread may wake before the one that brought the answer has added it to `_answered`.
        self._collect(lookup)

    def claim(self, lookup: RequestLookup) -> None:
        lookup.claim()
        self._asked_tick.pop(lookup, None)
        self._fetching.discard(lookup)

    def leave(self, lookup: RequestLookup) -> None:
        lookup.release()
        self._asked_tick.pop(lookup, None)
        self._put_off.pop(lookup, None)
        self._came_alone.discard(lookup)
        if lookup in self._holding or lookup in self._fetching:
            self._blocked_at, self._released_at = None, time.monotonic()
        self._holding.pop(lookup, None)
        self._fetching.discard(lookup)

    def renew_holds(self) -> None:
        """Renews the holds of waiting requests before they expire.

        A full engine does not ask about its waiting requests, so `answer` would not renew them. If a hold expired, a
        later request would take its room.
        """
        if time.monotonic() > self._renewed_at + self._hold_seconds() / 8:
            self._renewed_at = time.monotonic()
            for lookup in self._asked_tick:
                if lookup.expires_soon() and not lookup.is_pending:
                    self._look_again(lookup)

    def advance(self) -> None:
        """Collects the answers that have come, and begins the lookups whose turn it is."""
        while True:
            while self._answered:
                self._collect(self._answered.popleft())
            if not self._put_off or not (lookup := self._next_in_turn()):
                return
            has_to_wait = self._has_others(lookup) or time.monotonic() < self._released_at + _RELEASE_SECONDS
            self._begin(lookup, "whole" if has_to_wait else "what_fits")

    def _next_in_turn(self) -> RequestLookup | None:
        if self._blocked_at is not None:
            pause = _RETRY_SECONDS if self._holding or self._fetching else _RELEASE_SECONDS
            if time.monotonic() < self._blocked_at + pause:
                return None
            self._blocked_at = None
        # A lookup that takes what fits runs alone, or the next lookup could take its room and cut it short.
        if len(self._fetching) >= self._fetch_limit or any(not it.terms.can_wait for it in self._fetching):
            return None
        return next((lookup for lookup in self._put_off if not lookup.is_pending), None)

    def _has_others(self, lookup: RequestLookup) -> bool:
        return any(other is not lookup for other in itertools.chain(self._holding, self._fetching))

    def _what_a_newcomer_takes(self, lookup: RequestLookup) -> Takes:
        """Chooses the terms for a request that is not in the line.

        Free room goes to the line first. But a hit in the pool need not wait for the backing tiers, and a miss need not
        wait at all.
        """
        if self._put_off and self._fetch_limit < _MAX_FETCHING:
            return "already_pinned"
        if self._put_off or len(self._fetching) >= self._fetch_limit:
            return "whole_from_pool"
        is_crowded = self._has_others(lookup) or time.monotonic() < self._released_at + _RELEASE_SECONDS
        return "whole" if is_crowded else "what_fits"

    def _look_again(self, lookup: RequestLookup, *, pool_only: bool = False) -> None:
        """Repeats a lookup. A request that holds a hit is never put off, so none holds room while it waits for more."""
        takes = "what_fits" if lookup.is_holding else self._what_a_newcomer_takes(lookup)
        self._begin(lookup, takes, pool_only=pool_only)

    def _begin(self, lookup: RequestLookup, takes: Takes, *, pool_only: bool = False) -> None:
        terms = Terms(takes) if pool_only else self._terms(lookup, takes)
        if terms.may_fetch and not pool_only:
            self._fetching.add(lookup)
        lookup.begin(terms, self._answered.append, pool_only=pool_only)

    def _terms(self, lookup: RequestLookup, takes: Takes) -> Terms:
        if not (per_token := self._prefill.seconds_per_token(lookup.end - lookup.computed)):
            return Terms(takes)
        ahead = itertools.takewhile(lambda other: other is not lookup, self._asked_tick)
        # Count the tokens that the requests ahead must still compute. A request without an answer counts double, since
        # its load may take twice as long as computing would.
        tokens = sum(
            max(other.end - max(other.computed, other.hit.end), 0) if other.hit else 2 * (other.end - other.computed)
            for other in itertools.islice(ahead, _MAX_COUNTED_AHEAD)
        )
        return Terms(
            takes, min(per_token, MAX_SECONDS), min(self._busy_seconds() + max(tokens, 0) * per_token, MAX_SECONDS)
        )

    def _has_become_urgent(self, lookup: RequestLookup) -> bool:
        """Whether the engine was saturated when the lookup began, and now has to wait for it."""
        return lookup.terms.busy_seconds >= MAX_SECONDS > self._busy_seconds()

    def _collect(self, lookup: RequestLookup) -> None:
        if (answer := lookup.collect()) is None:
            return
        had_its_turn = lookup in self._fetching
        self._fetching.discard(lookup)
        # The first request of a burst was told to take what fits, and later requests may have taken its room.
        is_overtaken = lookup in self._came_alone and hold_of(answer).was_cut_short and self._has_others(lookup)
        self._came_alone.discard(lookup)
        if is_overtaken:
            lookup.release()
        if lookup.is_holding and lookup.terms.takes != "already_pinned":
            self._holding[lookup] = None
        else:
            self._holding.pop(lookup, None)
        if not (is_overtaken or hold_of(answer).was_put_off):
            # Only the head's success allows more lookups at once. Otherwise more requests would overtake a blocked
            # head.
            was_first = next(iter(self._put_off), lookup) is lookup
            self._put_off.pop(lookup, None)
            self._fetch_limit = min(self._fetch_limit + (had_its_turn and was_first), _MAX_FETCHING)
            return
        self._join_line(lookup)
        if had_its_turn:  # fetch one at a time from now on, since each try sends probes to the tier
            self._blocked_at, self._fetch_limit = time.monotonic(), 1

    def _join_line(self, lookup: RequestLookup) -> None:
        if lookup not in self._put_off:
            last = next(reversed(self._put_off), None)
            self._put_off[lookup] = None
            if last and last.arrival > lookup.arrival:  # answers come in any order
                self._put_off = OrderedDict.fromkeys(sorted(self._put_off, key=lambda other: other.arrival))

    def _make_way_for(self, lookup: RequestLookup, asked_before: int) -> None:
        """Gives a request that is put off the place that the engine's own order gives it.

        The engine's order may differ from the line's, and the engine may never ask about the requests behind one that
        must wait. So a request counts as coming after this one if the engine has not asked about it since it last asked
        about this one. Such a request loses its place at the head of the line, or gives up its hit.
        """
        if not asked_before:
            return
        if self._asked_tick[next(iter(self._put_off))] < asked_before:
            self._put_off.move_to_end(lookup, last=False)
            self._blocked_at = None
        if next(iter(self._put_off)) is not lookup or self._blocked_at is None or self._fetching:
            return
        if self._holding and all(not it.is_loading and self._asked_tick[it] < asked_before for it in self._holding):
            if passed := next((other for other in reversed(self._holding) if not other.is_offered), None):
                passed.release()
                del self._holding[passed]
                self._put_off[passed], self._blocked_at = None, None
            else:  # an offer stands until the engine asks again
                self._begin(lookup, "what_fits")
