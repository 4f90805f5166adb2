"""Threads for code that may never return."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Threads:
    """Every task starts at once, on an idle thread or a new one. Unlike an executor's, they never block an exit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def start(self, task: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        self._tasks.put(task)

    def close(self) -> None:
        self._tasks.put(None)

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # it holds views of the pool
            self._idle.release()
        self._tasks.put(None)
