"""Runs each call's handler under the pool's lock. The service hands out locations, and never touches their bytes."""

import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from types import GeneratorType
from typing import Any, Protocol

from kvplug.core import admin, calls, clearing, lookups, pass_through, retaining, spans
from kvplug.core.errors import ClosedError, KVPlugError, UnavailableError
from kvplug.core.state import State
from kvplug.core.steps import AnswerNow, Steps

# After this long, a handler pauses at its next yield.
STEP_SECONDS = 0.002

HANDLERS: dict[type[calls.Call], Callable[[State, Any], Any]] = {
    calls.Lookup: lookups.lookup,
    calls.Exists: lookups.exists,
    calls.CountRequest: lookups.count_request,
    calls.CountLoad: lookups.count_load,
    calls.CountPooled: lookups.count_pooled,
    calls.Claim: lookups.claim,
    calls.Release: lookups.release,
    calls.Read: spans.read,
    calls.Reserve: spans.reserve,
    calls.Commit: spans.commit,
    calls.ReservePassage: pass_through.reserve_passage,
    calls.WritePassage: pass_through.write_passage,
    calls.Touch: spans.touch,
    calls.Register: admin.register,
    calls.Unregister: admin.unregister,
    calls.Flush: admin.flush,
    calls.Clear: clearing.clear,
    calls.ListChunks: clearing.list_chunks,
    calls.Retain: retaining.retain,
    calls.StopRetaining: retaining.stop_retaining,
    calls.GetStatus: admin.status,
    calls.TakeChanges: admin.take_changes,
    calls.LeaveNotes: admin.leave_notes,
    calls.ReportPinning: admin.report_pinning,
    calls.ForgetWorker: admin.forget_worker,
    calls.BeginWorkerWrite: admin.begin_worker_write,
    calls.ReportWorkerIO: admin.report_worker_io,
}


class Caller(Protocol):
    """Whoever has started an operation: a server's loop, or a thread of the same process."""

    takes_early_answers: bool
    """Whether `answer` may be called under the pool's lock, before the handler has ended."""

    def answer(self, operation: "Operation", result: object) -> None:
        """Called once for each operation, with its result or a `KVPlugError`."""

    def resume(self, operation: "Operation") -> None:
        """Called when the future that the operation waited for is done. The caller must advance it again.

        Any thread may call this.
        """


class Operation:
    """One call, from its start to its answer. One thread at a time advances it."""

    def __init__(self, state: State, call: calls.Call, caller: Caller, number: int = 0) -> None:
        self.call, self.number = call, number
        self._state, self._caller = state, caller
        self._steps: Steps[Any] | None = None
        self._awaited: Future[Any] | None = None
        self._early: AnswerNow | None = None

    def advance(self) -> bool:
        """Runs one step. Returns True if the handler paused: advance it again after other operations have run.

        Returns False if it has ended, or waits for a future.
        """
        pool, result = self._state.pool, None
        with pool.lock:
            try:
                pool.expire_holds()
                if self._steps is None:
                    result = HANDLERS[type(self.call)](self._state, self.call)
                    self._steps = result if isinstance(result, GeneratorType) else None
                if self._steps is not None and self._run_until_a_pause(self._steps) is None:
                    return True
            except StopIteration as end:
                result, self._steps = end.value, None
            except Exception as error:  # noqa: BLE001 (it goes to the caller)
                result, self._steps = self._as_answer(error), None
        if self._steps is not None and self._awaited:
            self._awaited.add_done_callback(lambda _: self._caller.resume(self))
        elif self._early is None:
            self._caller.answer(self, result)
        elif not self._caller.takes_early_answers:
            self._caller.answer(self, self._early.value)
        return False

    def cancel(self) -> None:
        """Cancels the operation's wait for the backing tiers, if it is waiting. The operation is still answered."""
        if self._awaited:
            self._awaited.cancel()

    def _run_until_a_pause(self, steps: Steps[Any]) -> "Future[Any] | None":
        pause_at = time.perf_counter() + STEP_SECONDS
        while True:
            wanted = next(steps)
            if isinstance(wanted, AnswerNow):
                self._early, pause_at = wanted, math.inf
                if self._caller.takes_early_answers:
                    self._caller.answer(self, wanted.value)
            elif wanted is not None or time.perf_counter() >= pause_at:
                self._awaited = wanted
                return wanted

    def _as_answer(self, error: Exception) -> KVPlugError:
        if isinstance(error, KVPlugError):
            return error
        if isinstance(error, CancelledError):
            return ClosedError("the request was cancelled")
        self._state.pool.faults.record("answering a request", error)
        return UnavailableError("the service failed; see its log")


class InlineCaller:
    """Advances an operation on the thread that starts it. After a wait, the thread that ended the wait continues it."""

    takes_early_answers = False

    def __init__(self, on_answer: Callable[[object], None]) -> None:
        self._on_answer = on_answer

    def answer(self, operation: Operation, result: object) -> None:
        self._on_answer(result)

    def resume(self, operation: Operation) -> None:
        while operation.advance():
            time.sleep(0)  # so that a thread which waits for the lock gets it


class Service:
    """Safe from several threads. No call waits for a copy, a tier or an observer while it has the pool's lock."""

    def __init__(self, state: State) -> None:
        self.state, self.faults, self.events = state, state.pool.faults, state.recorder.events
        self.pool_name, self.pool_tier = state.pool.index.name, state.pool.index.tier

    @property
    def has_open_stores(self) -> bool:
        return self.state.pool.index.has_reservations

    def start(self, call: calls.Call, on_answer: Callable[[object], None]) -> Operation:
        """Runs a call on this thread, until it has ended or must wait for a backing tier."""
        caller = InlineCaller(on_answer)
        operation = Operation(self.state, call, caller)
        caller.resume(operation)
        return operation

    def call(self, call: calls.Call) -> Any:
        """Runs a call, waits for its answer, and returns or raises it."""
        answers: SimpleQueue[object] = SimpleQueue()
        self.start(call, answers.put)
        if isinstance(result := answers.get(), KVPlugError):
            raise result
        return result
