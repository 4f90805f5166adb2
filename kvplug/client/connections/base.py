"""The interface through which calls reach one running service."""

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
"""Is given a call's result, or a `KVPlugError`. It must not block."""


class Connection(ABC):
    """A connection to one run of a service.

    It may be used from several threads. Its tickets and locations mean nothing to a server that has restarted.
    """

    @abstractmethod
    def start(self, call: Call, on_answer: OnAnswer | None = None) -> Callable[[], None]:
        """Starts a call. It never raises or waits for a server. Calls start in the order in which they are made.

        `on_answer` is called exactly once, on any thread, and with an error if the answer is late. Without `on_answer`,
        a server sends no reply. The returned function asks the service to answer now, without waiting any longer for
        backing tiers.
        """

    def call(self, call: Call) -> Any:
        """Waits for the answer, and raises it if it is an error."""
        answers: SimpleQueue[object] = SimpleQueue()
        self.start(call, answers.put)
        if isinstance(answer := answers.get(), KVPlugError):
            raise answer
        return answer

    def submit(self, call: Call) -> SafeFuture[Any]:
        """Starts a call, and returns a future. The answer may be ignored, so it must not contain a ticket."""
        future: SafeFuture[Any] = SafeFuture()
        self.start(call, partial(_resolve, future))
        return future


def _resolve(future: SafeFuture[Any], answer: object) -> None:
    with suppress(InvalidStateError):  # it was cancelled
        future.set_exception(answer) if isinstance(answer, KVPlugError) else future.set_result(answer)
