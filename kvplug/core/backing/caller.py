"""Calls a tier's code with a deadline, a circuit breaker, and limits on what a stuck tier can tie up."""

import asyncio
import heapq
import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kvplug.core.backing.breaker import Breaker
from kvplug.core.backing.timings import Timings
from kvplug.core.faults import Faults
from kvplug.core.threads import Threads

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4.0
_MAX_STUCK_CALLS = 16


@dataclass(frozen=True)
class TierCall(Generic[T]):
    work: Callable[[], T]
    """Runs on a thread, and never returns None."""
    on_done: Callable[[T | None], None] = lambda _: None
    """Runs on the loop when `work` has ended, even long after its deadline. Only then may its memory be reused.

    It gets the result of `work`, or None if that failed.
    """
    trial: Callable[[], object] | None = None
    """If `work` opens the breaker, this is retried in the background to find out when the tier is back.

    Without a trial, the next real call finds that out.
    """


@dataclass(eq=False)
class _Call:
    begin: Callable[[], TierCall[Any] | None]
    outcome: "asyncio.Future[Any]"
    size: int = 0
    expected_seconds: float = 0
    is_trial: bool = False
    started_at: float = 0
    overdue: bool = False
    timer: asyncio.TimerHandle = field(init=False)


class TierCaller:
    """Runs one kind of call to one tier.

    Each kind has its own breaker, so a tier that fails to write can still be read.

    At most `threads` calls run at a time, and their sizes add up to at most `max_size`.
    """

    def __init__(self, name: str, threads: int, seconds: float, faults: Faults, max_size: float = math.inf) -> None:
        self._name, self._slots, self._max_size, self._seconds = name, threads, max_size, seconds
        self._faults = faults
        self._threads = Threads(f"kvplug {name}", max_idle=threads + 1)
        self.breaker = Breaker(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self.timings = Timings()
        self.running: set[_Call] = set()
        self.stuck = 0
        self._waiting: list[tuple[float, int, _Call]] = []  # a heap
        self._waiting_seconds = 0.0
        self._numbers = itertools.count()
        self._size = 0
        self._trial: Callable[[], object] | None = None
        self._trial_timer: asyncio.TimerHandle | None = None
        self._open_trials = 0

    @property
    def is_down(self) -> bool:
        """Whether a call would be refused."""
        return bool(self.breaker.pause_left or self._trial) or self.stuck >= _MAX_STUCK_CALLS

    @property
    def is_failing(self) -> bool:
        return self.breaker.is_open or bool(self.stuck)

    @property
    def is_idle(self) -> bool:
        """Whether no call is running or queued. Calls that are past their deadline do not count."""
        return not (self.running or self._waiting)

    def call(
        self, begin: Callable[[], TierCall[T] | None], size: int = 0, asked_at: float | None = None
    ) -> "asyncio.Future[T | None]":
        """Queues a call, and returns a future of its result. The result is None if the call fails or is refused.

        `begin` makes the call when it reaches the queue's front, unless the future was cancelled. The queue is ordered
        by `asked_at`, so a request's later calls go before the first call of a newer request.
        """
        call = _Call(begin, asyncio.get_running_loop().create_future(), size, self.timings.expected_seconds(size))
        heapq.heappush(self._waiting, (asked_at or time.monotonic(), next(self._numbers), call))
        self._waiting_seconds += call.expected_seconds
        call.outcome.add_done_callback(lambda _: self._remove_from_queue_time(call))
        self._admit()
        return call.outcome

    def queue_seconds(self) -> float:
        """How long a new call can expect to wait in the queue."""
        if not self._waiting and len(self.running) < self._slots:
            return 0
        now = time.monotonic()
        left = sum(max(call.started_at + self.timings.expected_seconds(call.size) - now, 0) for call in self.running)
        return (max(self._waiting_seconds, 0) + left) / (len(self.running) or 1)

    def work_seconds(self, sizes: Sequence[int]) -> float:
        """How long calls of these sizes can expect to run, without their time in the queue."""
        each = [self.timings.expected_seconds(size) for size in sizes]
        return max(sum(each) / self._slots, *each, 0)

    def mark_hung(self) -> None:
        """Opens the breaker at once. After one hang, each further call would cost a request its whole deadline."""
        self.breaker.count_failure(hung=True)

    def mark_healthy(self) -> None:
        self.breaker.close()
        self._trial = None

    def start_trial_if_due(self) -> None:
        """Does not wait for the trial's result."""
        is_due = not (self.breaker.pause_left or self.running) and self.stuck < _MAX_STUCK_CALLS
        if is_due and (trial := self._trial):
            tier_call = TierCall(lambda: (trial(),), trial=trial)
            self._open_trials += 1
            self._start(tier_call, _Call(lambda: None, asyncio.get_running_loop().create_future(), is_trial=True))

    def close(self) -> None:
        self._trial = None
        self._threads.close()

    def _remove_from_queue_time(self, call: _Call) -> None:
        self._waiting_seconds -= call.expected_seconds
        call.expected_seconds = 0

    def _admit(self) -> None:
        while self._waiting:
            call = self._waiting[0][2]
            fits = not self._size or self._size + call.size <= self._max_size
            # If a call does not fit while nothing runs, stuck calls take the room. They may never end, so it is
            # refused.
            refused = call.outcome.done() or self.is_down or not (fits or self.running)
            if not refused and not (fits and len(self.running) < self._slots):
                return
            heapq.heappop(self._waiting)
            self._remove_from_queue_time(call)
            tier_call = None
            with self._faults.contained(self._name):
                tier_call = None if refused else call.begin()
            if tier_call is None:
                _resolve(call.outcome, None)
            else:
                self._start(tier_call, call)

    def _start(self, tier_call: TierCall[T], call: _Call) -> None:
        loop = asyncio.get_running_loop()
        self.running.add(call)
        self._size += call.size
        call.started_at = time.monotonic()
        call.timer = loop.call_later(self._seconds, self._overdue, tier_call, call)

        def run() -> None:
            result = None
            try:
                result = tier_call.work()
            except BaseException as error:  # noqa: BLE001 (such as asyncio's CancelledError)
                self._faults.record(self._name, error)
            with suppress(RuntimeError):  # the cache has closed
                loop.call_soon_threadsafe(self._ended, tier_call, call, result)

        try:
            self._threads.start(run)
        except RuntimeError as error:  # the process may start no more threads
            self._faults.record(self._name, error)
            loop.call_soon(self._ended, tier_call, call, None)

    def _overdue(self, tier_call: TierCall[T], call: _Call) -> None:
        call.overdue = True
        self.running.remove(call)
        self.stuck += 1
        self._faults.record(self._name, TimeoutError(f"no answer within {self._seconds} s"))
        self._count_failure(tier_call, hung=True)
        _resolve(call.outcome, None)
        self._admit()

    def _ended(self, tier_call: TierCall[T], call: _Call, result: T | None) -> None:
        call.timer.cancel()
        self._size -= call.size
        self._open_trials -= call.is_trial
        if call.overdue:
            self.stuck -= 1
            if result is not None:  # the stall may be over
                self.breaker.end_pause()
            self._plan_trial()
        else:
            self.running.remove(call)
            if result is None:
                self._count_failure(tier_call, hung=False)
            else:
                self.mark_healthy()
                if call.size:
                    self.timings.add(call.size, time.monotonic() - call.started_at)
        with self._faults.contained(self._name):
            tier_call.on_done(result)
        _resolve(call.outcome, result)
        self._admit()

    def _count_failure(self, tier_call: TierCall[T], *, hung: bool) -> None:
        self.breaker.count_failure(hung=hung)
        if self.breaker.is_open:
            self._trial = tier_call.trial
            self._plan_trial()

    def _plan_trial(self) -> None:
        if self._trial_timer:
            self._trial_timer.cancel()
        # While a trial hangs, only a request starts another. Otherwise an idle cache would use up its threads on
        # trials.
        if self._trial and not self._open_trials:
            self._trial_timer = asyncio.get_running_loop().call_later(
                self.breaker.pause_left + 0.001, self.start_trial_if_due
            )


def _resolve(outcome: "asyncio.Future[Any]", result: object) -> None:
    if not outcome.done():
        outcome.set_result(result)
