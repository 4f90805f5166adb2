"""What operations give back."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from kvplug.client.callbacks import refuse_in_callback
from kvplug.client.session import Ticket
from kvplug.core.errors import ClosedError
from kvplug.core.keys import Keys


@dataclass(frozen=True)
class _TokenRange:
    start: int
    end: int

    @property
    def tokens(self) -> int:
        return self.end - self.start


class Stored(_TokenRange):
    """This rank can now restore the tokens [start, end), whether this store or an earlier one wrote them."""


class Loaded(_TokenRange):
    """The tokens [start, end) arrived. What else was asked for must be computed; its blocks may hold anything."""


class Hit:
    """The tokens [start, end) can be loaded on every rank, and are held until `release` or the end of a `with`."""

    def __init__(self, keys: Keys, start: int, end: int, scope: object, hold: Ticket | None = None) -> None:
        self.keys, self.start, self.end = keys, start, end
        self._scope = scope
        self._hold = hold
        self._released = False
        self._users: set[object] = set()
        self._lock = threading.Lock()

    @property
    def tokens(self) -> int:
        return self.end - self.start

    def claim(self) -> bool:
        """Keep the hold from expiring, for tokens promised to an engine. False if it has already ended."""
        refuse_in_callback()
        return self._claim(wait=True)

    def release(self) -> None:
        """Retrieves that have begun are unaffected. Releasing twice is harmless."""
        with self._lock:
            self._released = True
        self._leave(None)

    def __enter__(self) -> "Hit":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"Hit(start={self.start}, end={self.end})"

    def _claim(self, wait: bool) -> bool:
        hold = self._hold
        return not self._released and (hold is None or hold.claim(wait))

    def _borrow(self) -> Callable[[], None]:
        """Puts off the release until the function returned has been called, once or more."""
        user = object()
        with self._lock:
            if self._released:
                raise ClosedError("the hit was released; retrieve inside its `with` block")
            self._users.add(user)
        return lambda: self._leave(user)

    def _leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if self._released and not self._users and self._hold is not None:
                self._hold.release()
                self._hold = None
