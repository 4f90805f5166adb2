"""One way to one service."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

from kvplug.client.interrupts import SafeFuture
from kvplug.core.calls import Call
from kvplug.core.errors import KVPlugError

OnAnswer: TypeAlias = Callable[[Any], None]
"""Gets a call's result, or a `KVPlugError`. It must not block."""


class Connection(ABC):
    """Its tickets and locations mean nothing to the server that follows a restart. Safe from several threads."""

    @abstractmethod
    def start(self, call: Call, on_answer: OnAnswer | None = None) -> Callable[[], None]:
        """Starts a call, and never waits for a server or raises. Calls start in the order in which they are made.

        `on_answer` is called exactly once and in time, on any thread. Without it, a server sends no reply.
        The function that is returned asks the service to answer without waiting for backing tiers any longer.
        """

    def call(self, call: Call) -> Any:
        """Waits for the answer, and raises it if it is an error."""
        answers: SimpleQueue[object] = SimpleQueue()
        self.start(call, answers.put)
        if isinstance(answer := answers.get(), KVPlugError):
            raise answer
        return answer

    def submit(self, call: Call) -> SafeFuture[Any]:
        """For a call whose answer holds nothing, so that it may be ignored."""
        future: SafeFuture[Any] = SafeFuture()
        self.start(call, partial(_resolve, future))
        return future


def _resolve(future: SafeFuture[Any], answer: object) -> None:
    with suppress(InvalidStateError):  # it was cancelled
        future.set_exception(answer) if isinstance(answer, KVPlugError) else future.set_result(answer)
