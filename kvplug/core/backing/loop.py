"""The thread and event loop on which all of `core/backing` runs."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from kvplug.core.errors import ClosedError, UnavailableError
from kvplug.core.faults import Faults
from kvplug.core.threads import AnsweringThread


class TierLoop:
    """Any thread may hand it work. `on_stop` runs on the loop's thread, after the last task has ended."""

    def __init__(self, faults: Faults, on_stop: Callable[[], None]) -> None:
        self._faults, self._on_stop = faults, on_stop
        self._tasks: set[asyncio.Task[None]] = set()
        self._admitting, self._stopped = threading.Lock(), False
        self._loop = asyncio.new_event_loop()
        self._thread = AnsweringThread(target=self._run, name="kvplug tiers", daemon=True)
        self._thread.start()

    def spawn(
        self, work: Callable[[], Coroutine[Any, Any, Any]], seconds: float | None = None, must_finish: bool = False
    ) -> "Future[Any]":
        """Runs `work` as a task. Cancelling the returned future cancels the task.

        If `seconds` pass or the loop closes first, the result is None, or with `must_finish` an UnavailableError.
        """
        future: Future[Any] = Future()

        def ended(task: "asyncio.Task[Any]") -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if task.cancelled() and must_finish:
                error = UnavailableError("the cache closed first, so the tiers may not be clear")
            elif error and not isinstance(error, UnavailableError) and not must_finish:
                self._faults.record("the backing tiers' loop", error)
                error = None
            if not future.set_running_or_notify_cancel():
                return
            if error:
                future.set_exception(error)
            else:
                future.set_result(None if task.cancelled() or task.exception() else task.result())

        def start() -> None:
            task = self._loop.create_task(work())
            self._tasks.add(task)
            task.add_done_callback(ended)
            future.add_done_callback(lambda _: self.call_soon(task.cancel) if future.cancelled() else None)
            if seconds is not None:
                timer = self._loop.call_later(seconds, task.cancel)
                task.add_done_callback(lambda _: timer.cancel())

        with self._admitting:
            if self._stopped:
                raise ClosedError("the cache is closed")
            self._loop.call_soon_threadsafe(start)
        return future

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        """Does nothing once the loop has closed."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *arguments)

    def close(self) -> None:
        """Cancels every task. It does not wait for a tier's call that hangs."""
        self.call_soon(self._loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        async def cancel_tasks() -> None:
            while self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.sleep(0)

        self._loop.run_forever()
        with self._admitting:
            self._stopped = True
        self._loop.run_until_complete(cancel_tasks())
        self._loop.close()
        self._on_stop()
