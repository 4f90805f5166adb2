"""How fast vLLM computes a prompt and how busy it is, so that a tier which is slower can be skipped."""

import math
import time
from collections import deque
from collections.abc import Iterator

from kvplug_vllm.facts import Engine
from kvplug_vllm.internals import Request

# A request for which there is no slot waits for another to end. This is a guess at how long.
_SLOT_WAIT_SECONDS = 1.0
_KEPT_PREFILLS = 32
# Fewer tokens take a whole step, and so say nothing about the rate.
_MIN_TIMED_TOKENS = 256


class Pace:
    """Follows how fast and how busy vLLM is. It is told of every request, including those that are not cached."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._requests: dict[str, Request] = {}
        self._running: set[str] = set()
        self._prefills: dict[str, tuple[float, int, int]] = {}  # when each began, and from which token to which
        self._seconds_per_token: deque[float] = deque(maxlen=_KEPT_PREFILLS)

    @property
    def requests(self) -> int:
        return len(self._requests)

    @property
    def has_free_slot(self) -> bool:
        return len(self._running) < self._engine.max_running

    @property
    def min_seconds_per_token(self) -> float:
        """The best rate among recent prefills, or 0 if there were none."""
        return min(self._seconds_per_token, default=0)

    def arrive(self, request: Request) -> None:
        self._requests[request.id] = request

    def admit(self, request_id: str) -> None:
        if request := self._requests.get(request_id):
            self._running.add(request_id)
            self._prefills[request_id] = time.monotonic(), request.computed, request.tokens

    def preempt(self, request_id: str) -> None:
        self._running.discard(request_id)
        self._prefills.pop(request_id, None)

    def finish(self, request_id: str) -> None:
        self.preempt(request_id)
        self._requests.pop(request_id, None)

    def take_prefills(self) -> Iterator[tuple[int, float]]:
        """Yields the tokens and seconds of each prefill that has produced its first token since the last call."""
        for request_id, (began, start, end) in list(self._prefills.items()):
            if self._requests[request_id].tokens > end:
                del self._prefills[request_id]
                tokens, seconds = end - start, time.monotonic() - began
                if tokens >= _MIN_TIMED_TOKENS:
                    self._seconds_per_token.append(seconds / tokens)
                yield tokens, seconds

    def busy_seconds(self) -> float:
        """How long a request would have to wait even if its KV were there. Infinite if vLLM is saturated."""
        unscheduled = sum(max(end - self._requests[name].computed, 0) for name, (_, _, end) in self._prefills.items())
        if not self.has_free_slot or unscheduled >= self._engine.max_step_tokens:
            return math.inf
        return _SLOT_WAIT_SECONDS if len(self._requests) > self._engine.max_running else 0
