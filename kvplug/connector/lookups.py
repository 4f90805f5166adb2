"""One request's lookup, from its arrival until the engine takes the answer."""

import time
from concurrent.futures import Future

from kvplug.client.model import Model
from kvplug.client.results import Hit
from kvplug.core.keys import Keys


class Lookup:
    def __init__(self, model: Model, keys: Keys, start: int, end: int, seconds: float | None) -> None:
        self.start, self.end = start, end
        self._chunk_tokens = model.chunk_tokens
        # Half, so that a claim which is still on its way finds the hold alive.
        self._stale_at = time.monotonic() + model._runtime.config.hold_seconds / 2
        self._future: Future[Hit] = model.lookup_async(keys, start=start, end=end, seconds=seconds)

    def poll(self) -> Hit | None:
        return self._future.result() if self._future.done() else None

    def wait(self) -> Hit:
        return self._future.result()

    def answers(self, computed: int) -> bool:
        """Whether it still tells what can follow the `computed` tokens that the engine has."""
        if (hit := self.poll()) is None:
            return computed >= self.start
        # If the engine has the chunk at which the hit ended, later ones may be cached.
        passed = hit.end < self.end and computed // self._chunk_tokens > hit.end // self._chunk_tokens
        return computed >= self.start and not passed and not (hit.tokens and time.monotonic() > self._stale_at)

    def release(self) -> None:
        if not self._future.cancel():
            self._future.result().release()
