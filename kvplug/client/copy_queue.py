"""The threads on which transfers run."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from kvplug.client.interrupts import SafeFuture
from kvplug.core.threads import AnsweringThread

T = TypeVar("T")

# One transfer copies, and the next is ready to follow it.
_MAX_IN_ORDER = 2
STORE_THREADS = _MAX_IN_ORDER
LOAD_THREADS = _MAX_IN_ORDER + 2
"""The two extra threads let short loads overtake long ones."""


@dataclass(frozen=True)
class Continuation(Generic[T]):
    """The slow remainder of a task. It runs on a queue of its own, so that the next task need not wait for it."""

    work: "Callable[[], T | Continuation[T]]"


@dataclass(eq=False)
class Task:
    """A transfer's entry in a queue. The transfer uses it to say when the next one may start."""

    size: int = 0
    """The most bytes that the task may copy."""
    is_urgent: bool = False
    """Whether the engine is blocked on this task. If so, the task waits only for other urgent tasks."""
    is_in_order: bool = True
    """False if the task has overtaken others."""
    holds_up_next: bool = True
    ended: threading.Event = field(default_factory=threading.Event)
    earlier_ended: threading.Event | None = None
    queue: "CopyQueue" = field(init=False)

    def let_next_start(self) -> None:
        with self.queue.changed:
            self.holds_up_next = False
            self.queue.wake_a_thread()

    def wait_for_earlier(self) -> None:
        """Waits for the end of the task that let this one start."""
        if self.earlier_ended:
            self.earlier_ended.wait()


class CopyQueue:
    """Runs transfers on a few threads, and starts them in order.

    Loads and stores have a queue each, so that neither waits for the other. If a thread is free, a task that is at most
    half the size of every running task starts at once. The extension then fits its copy between the slices of the
    running copies.

    A ThreadPoolExecutor would not do: it refuses work once the main thread has returned, although other threads may
    still be serving.
    """

    def __init__(self, name: str, threads: int) -> None:
        self.changed = threading.Condition()
        self._name = name
        self._max_overtaking = threads - _MAX_IN_ORDER
        self._waiting: dict[Task, tuple[Callable[[], Any], Future[Any]]] = {}
        self._running: list[Task] = []
        self._pending: dict[Any, object] = {}
        self._continuations: CopyQueue | None = None
        self._urgent: CopyQueue | None = None
        self._is_closing = False
        self._threads = [
            AnsweringThread(target=self._serve, name=f"kvplug {name}", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(
        self,
        owner: object,
        work: "Callable[[], T | Continuation[T]]",
        task: Task | None = None,
        future: SafeFuture[T] | None = None,
    ) -> SafeFuture[T]:
        task, future, queue = task or Task(), future or SafeFuture(), self
        if task.is_urgent:
            with self.changed:
                queue = self._urgent = self._urgent or CopyQueue(self._name, threads=1)
        self._pending[future] = owner
        future.when_done(self._pending.pop)
        queue.add(task, work, future)
        return future

    def drain(self, owner: object = None) -> None:
        """Waits for the tasks submitted so far, by one owner or by all."""
        for future, its_owner in self._pending.copy().items():
            if owner in (None, its_owner):
                future.wait()

    def close(self) -> None:
        """Runs the tasks that are queued, and then ends the threads."""
        with self.changed:
            self._is_closing = True
            self.changed.notify_all()
        for thread in self._threads:
            thread.join()
        for queue in filter(None, (self._urgent, self._continuations)):
            queue.close()

    def wake_a_thread(self) -> None:
        """Wakes a thread if there is something for it to do. The caller holds `changed`."""
        if self._is_closing:
            self.changed.notify_all()
        elif self._next():
            self.changed.notify()

    def add(self, task: Task, work: Callable[[], Any], future: "Future[Any]") -> None:
        with self.changed:
            task.queue, self._waiting[task] = self, (work, future)
            self.wake_a_thread()

    def _next(self) -> Task | None:
        """Returns a waiting task that may start now, if there is one."""
        if not self._waiting:
            return None
        if self._has_room_in_order():
            return next(iter(self._waiting))
        if sum(not task.is_in_order for task in self._running) >= self._max_overtaking:
            return None
        shortest_running = min(task.size for task in self._running)
        return next((task for task in self._waiting if 2 * task.size <= shortest_running), None)

    def _has_room_in_order(self) -> bool:
        in_order = [task for task in self._running if task.is_in_order]
        return len(in_order) < _MAX_IN_ORDER and not any(task.holds_up_next for task in in_order)

    def _serve(self) -> None:
        while taken := self._take():
            self._run(*taken)
            # Otherwise this variable would keep the engine's tensors alive until the next transfer.
            del taken

    def _take(self) -> "tuple[Task, Callable[[], Any], Future[Any]] | None":
        with self.changed:
            while (task := self._next()) is None:
                if self._is_closing and not self._waiting:
                    return None
                self.changed.wait()
            task.is_in_order = self._has_room_in_order()
            task.earlier_ended = next((other.ended for other in self._running if other.is_in_order), None)
            work, future = self._waiting.pop(task)
            self._running.append(task)
            if self._waiting or self._is_closing:
                self.wake_a_thread()
            return task, work, future

    def _run(self, task: Task, work: Callable[[], Any], future: "Future[Any]") -> None:
        if future.running() or future.set_running_or_notify_cancel():
            try:
                self._conclude(future, work())
            except Exception as error:  # noqa: BLE001 (work contains its own faults; a bug must not hang the caller)
                future.set_exception(error)
        with self.changed:
            self._running.remove(task)
        task.ended.set()

    def _conclude(self, future: "Future[Any]", result: object) -> None:
        if isinstance(result, Continuation):
            with self.changed:
                self._continuations = self._continuations or CopyQueue(self._name, threads=1)
            self._continuations.add(Task(), result.work, future)
        else:
            future.set_result(result)
