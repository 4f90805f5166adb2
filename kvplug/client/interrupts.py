"""Keeps Ctrl-C out of kvplug's own state.

Python runs signal handlers on the main thread, between any two of its instructions. An exception from one could leave
a lock taken, or a queue half changed. So work that changes shared state in several steps is handed to a helper thread.
The main thread only waits, which is safe to interrupt, and the work still runs to its end.
"""

import _thread
import os
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_IDLE_SECONDS, _CHECK_SECONDS = 1.0, 0.05


class _Helper:
    """A thread that runs the main thread's work.

    Whoever acquires `busy` may give it one task. The thread ends when it has been idle for a while.
    """

    def __init__(self) -> None:
        self.busy, self.has_ended = threading.Lock(), False
        self.tasks: SimpleQueue[tuple[Callable[[], Any], list[Any], threading.Lock]] = SimpleQueue()
        self.busy.acquire()
        _thread.start_new_thread(self._serve, ())  # `Thread.start` takes locks

    def _serve(self) -> None:
        with suppress(Empty):
            while True:
                self._run(*self.tasks.get(timeout=_IDLE_SECONDS))
        self.has_ended = True
        self.busy.acquire(blocking=False)

    def _run(self, work: Callable[[], Any], outcome: list[Any], ended: "threading.Lock") -> None:
        try:
            outcome[:] = work(), None
        except BaseException as error:  # noqa: BLE001 (it is raised again on the main thread)
            outcome[:] = None, error
        self.busy.release()
        ended.release()


_helper: _Helper | None = None


def _forget_helper() -> None:
    global _helper
    _helper = None


os.register_at_fork(after_in_child=_forget_helper)


def uninterrupted(work: Callable[[], T]) -> T:
    """Runs `work` to its end, even if the caller is interrupted while it waits."""
    global _helper
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return work()
    # After an interrupt, the previous helper may still be busy.
    if (helper := _helper) is None or not helper.busy.acquire(blocking=False):
        try:
            helper = _helper = _Helper()
        except RuntimeError:  # Python is shutting down, or the process may start no more threads
            return work()
    outcome: list[Any] = []
    ended = threading.Lock()
    ended.acquire()
    helper.tasks.put((work, outcome, ended))
    while not ended.acquire(timeout=_CHECK_SECONDS):
        if helper.has_ended and not outcome:  # the helper ended just before it got the task
            return uninterrupted(work)
    # The result is popped from the list, so that the helper's frame does not keep it alive.
    if outcome[1] is not None:
        raise outcome.pop()
    result: T = outcome.pop(0)
    return result


class SafeFuture(futures.Future[T]):
    """A future whose lock the main thread never takes, so that no interrupt can keep it from being resolved."""

    def __init__(self) -> None:
        super().__init__()
        self._sleepers: list[threading.Lock] = []
        # Maps a thread to the users' callbacks that it must hand back to its caller. See `_change`.
        self._left_to_callers: dict[int, list[Callable[[futures.Future[T]], object]]] = {}
        self.when_done(SafeFuture._wake_sleepers)  # type: ignore[arg-type]

    def done(self) -> bool:
        return self._state not in ("PENDING", "RUNNING")

    def running(self) -> bool:
        return self._state == "RUNNING"

    def cancelled(self) -> bool:
        return self._state.startswith("CANCELLED")

    def cancel(self) -> bool:
        return self._change(super().cancel) if self._state == "PENDING" else self.cancelled()

    def add_done_callback(self, fn: Callable[[futures.Future[T]], object]) -> None:
        if self.done():
            self._call_now(fn)
        else:
            self._change(lambda: self.when_done(partial(self._call_or_leave_to_caller, fn)))

    def when_done(self, callback: Callable[[futures.Future[T]], object]) -> None:
        """Adds one of kvplug's own callbacks, which must not be interrupted.

        The main thread may call this only on a future that no other thread has yet.
        """
        super().add_done_callback(callback)

    def result(self, timeout: float | None = None) -> T:
        if error := self.exception(timeout):
            raise error
        return self._result  # type: ignore[return-value]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        if not self.done():
            raise futures.TimeoutError
        if self.cancelled():
            raise futures.CancelledError
        return self._exception

    def wait(self, timeout: float | None = None) -> None:
        if self.done():
            return
        sleeper = threading.Lock()
        sleeper.acquire()
        self._sleepers.append(sleeper)
        if not self.done():
            sleeper.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
        self._sleepers.remove(sleeper)

    def _change(self, work: Callable[[], U]) -> U:
        """Runs `work` on the helper thread, and then any user's callbacks that it triggers on the caller's thread.

        A plain future runs them there too, and they may need a lock that the caller holds.
        """
        callbacks: list[Callable[[futures.Future[T]], object]] = []

        def change() -> U:
            self._left_to_callers[threading.get_ident()] = callbacks
            try:
                return work()
            finally:
                self._left_to_callers.pop(threading.get_ident(), None)

        result = uninterrupted(change)
        for callback in callbacks:
            self._call_now(callback)
        return result

    def _call_or_leave_to_caller(self, callback: Callable[[futures.Future[T]], object], _: object) -> None:
        if (callbacks := self._left_to_callers.get(threading.get_ident())) is None:
            callback(self)
        else:
            callbacks.append(callback)

    def _call_now(self, callback: Callable[[futures.Future[T]], object]) -> None:
        """Calls the callback through a plain future, which logs any exception that the callback raises."""
        resolved(None, futures.Future).add_done_callback(lambda _: callback(self))

    def _wake_sleepers(self) -> None:
        for sleeper in self._sleepers.copy():
            sleeper.release()


def resolved(value: T, kind: Callable[[], Any] = SafeFuture) -> "SafeFuture[T]":
    future: SafeFuture[T] = kind()
    future.set_result(value)
    return future
