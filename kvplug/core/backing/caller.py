"""Calls a tier's code with a deadline, a circuit breaker, and limits on what a stuck tier can tie up."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kvplug.core.faults import Faults
from kvplug.core.threads import Threads

T = TypeVar("T")

_FAILURES_TO_OPEN = 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4.0
_MOST_STUCK_CALLS = 16


@dataclass(frozen=True)
class TierCall(Generic[T]):
    work: Callable[[], T]
    """Runs on a thread, and never returns None."""
    on_done: Callable[[T | None], None] = lambda _: None
    """Runs on the loop once `work` has really ended, however late. Only then may its memory get a new owner."""


@dataclass
class _Running:
    outcome: "asyncio.Future[Any]"
    weight: int
    overdue: bool = False
    timer: asyncio.TimerHandle = field(init=False)


class TierCaller:
    """One kind of call to one tier, so that a disk which is full can still be read.

    Calls start in the order in which they ask, `threads` at a time, with at most `most_bytes` of the pool among them.
    """

    def __init__(self, name: str, threads: int, most_bytes: int, seconds: float, faults: Faults) -> None:
        self._name, self._slots, self._most_bytes, self._seconds = name, threads, most_bytes, seconds
        self._faults = faults
        self._threads = Threads(f"kvplug {name}", most_idle=threads + 1)
        self._waiting: deque[tuple[int, Callable[[], TierCall[Any] | None], asyncio.Future[Any]]] = deque()
        self.running = 0
        self.stuck = 0
        self._bytes = 0
        self._failures = 0
        self._retry_at = 0.0

    @property
    def is_down(self) -> bool:
        return time.monotonic() < self._retry_at or self.stuck >= _MOST_STUCK_CALLS

    @property
    def is_failing(self) -> bool:
        """Also between the breaker's pauses, until a call has worked."""
        return self._failures >= _FAILURES_TO_OPEN or bool(self.stuck)

    def call(self, begin: Callable[[], TierCall[T] | None], weight: int = 0) -> "asyncio.Future[T | None]":
        """`begin` runs when the call's turn comes, unless the future was cancelled. Any failure gives None."""
        outcome: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((weight, begin, outcome))
        self._admit()
        return outcome

    def trip(self) -> None:
        """A call hangs. Each further one would cost a request its whole deadline, so the breaker opens at once."""
        self._count_failure(at_least=_FAILURES_TO_OPEN)

    def heal(self) -> None:
        self._failures = 0

    def close(self) -> None:
        self._threads.close()

    def _admit(self) -> None:
        while self._waiting:
            weight, begin, outcome = self._waiting[0]
            fits = not self._bytes or self._bytes + weight <= self._most_bytes
            # With nothing running, only stuck calls are in the way, and they may never end.
            refused = outcome.done() or self.is_down or not (fits or self.running)
            if not refused and not (fits and self.running < self._slots):
                return
            self._waiting.popleft()
            tier_call = None
            with self._faults.contained(self._name):
                tier_call = None if refused else begin()
            if tier_call is None:
                _resolve(outcome, None)
            else:
                self._start(tier_call, _Running(outcome, weight))

    def _start(self, tier_call: TierCall[T], call: _Running) -> None:
        loop = asyncio.get_running_loop()
        self.running += 1
        self._bytes += call.weight
        call.timer = loop.call_later(self._seconds, self._overdue, call)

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

    def _overdue(self, call: _Running) -> None:
        call.overdue = True
        self.running -= 1
        self.stuck += 1
        self._faults.record(self._name, TimeoutError(f"no answer within {self._seconds} s"))
        self.trip()
        _resolve(call.outcome, None)
        self._admit()

    def _ended(self, tier_call: TierCall[T], call: _Running, result: T | None) -> None:
        call.timer.cancel()
        self._bytes -= call.weight
        if call.overdue:
            self.stuck -= 1
        else:
            self.running -= 1
            if result is None:
                self._count_failure(at_least=1)
            else:
                self.heal()
        with self._faults.contained(self._name):
            tier_call.on_done(result)
        _resolve(call.outcome, result)
        self._admit()

    def _count_failure(self, at_least: int) -> None:
        if self.is_down:
            return  # calls that were under way together fail together
        self._failures = max(self._failures + 1, at_least)
        if self._failures >= _FAILURES_TO_OPEN:
            doublings = min(self._failures - _FAILURES_TO_OPEN, 16)
            self._retry_at = time.monotonic() + min(_FIRST_PAUSE_SECONDS * 2**doublings, _LONGEST_PAUSE_SECONDS)


def _resolve(outcome: "asyncio.Future[Any]", result: object) -> None:
    if not outcome.done():
        outcome.set_result(result)
