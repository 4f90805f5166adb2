"""Threads for code that may never return, and threads that must never wait for the cache."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from kvplug.core.errors import InputError


class AnsweringThread(threading.Thread):
    """A thread that resolves futures, and so runs their callbacks."""


def refuse_in_callback() -> None:
    """Raises InputError on an `AnsweringThread`, where waiting for an answer would deadlock. Call it before a wait."""
    if isinstance(threading.current_thread(), AnsweringThread):
        raise InputError("a future's callback cannot wait for the cache: it runs on a thread that would have to answer")


class Threads:
    """Runs each task at once, on an idle thread or a new one.

    Unlike an executor's threads, these never delay an exit.
    """

    def __init__(self, name: str, max_idle: int) -> None:
        self._name, self._max_idle = name, max_idle
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle, self._lock = 0, threading.Lock()

    def start(self, task: Callable[[], None]) -> None:
        with self._lock:
            if self._idle:
                self._idle -= 1
            else:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
        self._tasks.put(task)

    def close(self) -> None:
        self._tasks.put(None)

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # it holds views of the pool
            with self._lock:
                if self._idle >= self._max_idle:  # after a spell of calls that hung
                    return
                self._idle += 1
        self._tasks.put(None)
