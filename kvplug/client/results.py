"""What operations give back."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvplug.client.holds import Hold
from kvplug.core.keys import Keys
from kvplug.core.threads import refuse_in_callback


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


class Prefetched(_TokenRange):
    """The tokens [start, end) are in the pool now, for every rank."""


@dataclass(frozen=True)
class Retained(_TokenRange):
    """The pool keeps the tokens [start, end) until the time is up, `release` is called, or the model is closed."""

    _stop: Callable[[], None] = field(repr=False, compare=False)

    def release(self) -> None:
        """Releasing twice is harmless."""
        self._stop()


class Hit:
    """The tokens [start, end) can be loaded on every rank, and are held until `release` or the end of a `with`."""

    def __init__(self, keys: Keys, start: int, end: int, hold: Hold) -> None:
        self.keys, self.start, self.end, self._hold = keys, start, end, hold

    @property
    def tokens(self) -> int:
        return self.end - self.start

    def tokens_by_tier(self, start: int = 0, end: int | None = None) -> dict[str, int]:
        """Where the lookup found the hit's tokens, or those of them in [start, end)."""
        start, end = max(start, self.start), self.end if end is None else min(end, self.end)
        return self._hold.sources.tokens_by_tier(start, end, self.keys.chunk_tokens)

    def claim(self) -> bool:
        """Keep the hold from expiring, for tokens promised to an engine. False if it has already ended."""
        refuse_in_callback()
        return self._hold.claim(wait=True)

    def release(self) -> None:
        """Retrieves that have begun are unaffected. Releasing twice is harmless."""
        self._hold.release()

    def __enter__(self) -> "Hit":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"Hit(start={self.start}, end={self.end})"


def hold_of(hit: Hit) -> Hold:
    """The way from a public hit to the internal API."""
    return hit._hold  # noqa: SLF001


def give_up(answer: "Future[Hit] | None") -> None:
    """Cancels a lookup, or releases its hit if that is too late."""
    if answer and not answer.cancel():
        answer.result().release()
