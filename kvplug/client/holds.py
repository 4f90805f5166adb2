"""The client's side of a hold, which keeps a hit's chunks in the pool."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kvplug.client.connections.base import Connection
from kvplug.client.sources import Sources
from kvplug.core import calls
from kvplug.core.errors import ClosedError, UnavailableError


class Hold:
    """The hold of one hit. An empty hit's hold has no ticket. It may be used from several threads."""

    def __init__(
        self, scope: object, connection: Connection | None = None, owner: int = 0, ticket: int | None = None
    ) -> None:
        self.scope = scope
        """Equal for all the ranks and bindings that may load the hit."""
        self.began_at = time.monotonic()
        self.was_put_off = False
        """Whether the service told the request to wait, since its terms allow only a whole hit."""
        self.was_cut_short = False
        """Whether the tiers have more of the prompt than the pool had room for."""
        self.sources = Sources()
        self._connection, self._owner, self._ticket = connection, owner, ticket
        self._is_released = False
        self._loads: set[object] = set()
        self._lock = threading.Lock()

    def claim(self, *, wait: bool) -> bool:
        """Turns the hold into a lease, which does not expire.

        Returns False if the hold is known to have ended. Without `wait`, the service's answer is not awaited, so an
        expired hold goes unnoticed.
        """
        if self._is_released or self._connection is None or (ticket := self._ticket) is None:
            return not self._is_released
        if not wait:
            self._connection.start(calls.Claim(self._owner, ticket))
            return True
        with suppress(UnavailableError, ClosedError):
            return bool(self._connection.call(calls.Claim(self._owner, ticket)))
        return False

    def release(self) -> None:
        self._is_released = True
        self._end_if_unused(None)

    def check_not_released(self) -> None:
        if self._is_released:
            raise ClosedError("the hit was released; retrieve inside its `with` block")

    def keep_for_a_load(self) -> Callable[[], None]:
        """Keeps the hold through a `release` until the returned function is called. Calling that twice is harmless."""
        load = object()
        with self._lock:
            self.check_not_released()
            self._loads.add(load)
        return lambda: self._end_if_unused(load)

    def _end_if_unused(self, ended_load: object) -> None:
        with self._lock:
            self._loads.discard(ended_load)
            if not self._is_released or self._loads:
                return
        if self._connection and (ticket := self._ticket) is not None:
            self._connection.start(calls.Release(self._owner, ticket))
            self._ticket = None
