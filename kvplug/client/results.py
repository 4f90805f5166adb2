"""The results of lookups, loads and stores."""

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
    """This rank's KV for the tokens [start, end) is cached now, whether this store or an earlier one wrote it."""


class Loaded(_TokenRange):
    """The tokens [start, end) have arrived in the engine's blocks.

    The engine must compute any others that it asked for, and their blocks may contain anything.
    """


class Prefetched(_TokenRange):
    """The tokens [start, end) are in the pool now, for every rank."""


@dataclass(frozen=True)
class Retained(_TokenRange):
    """The pool keeps the tokens [start, end) until the time is up, `release` is called, or the model is closed."""

    _stop: Callable[[], None] = field(repr=False, compare=False)

    def release(self) -> None:
        """End the retention early. Releasing twice is harmless."""
        self._stop()


class Hit:
    """The result of a lookup: every rank can load the tokens [start, end).

    Their chunks are held in the pool until `release` is called, a `with` block ends, or `hold_seconds` have passed.
    """

    def __init__(self, keys: Keys, start: int, end: int, hold: Hold) -> None:
        self.keys, self.start, self.end, self._hold = keys, start, end, hold

    @property
    def tokens(self) -> int:
        return self.end - self.start

    def tokens_by_tier(self, start: int = 0, end: int | None = None) -> dict[str, int]:
        """Count the hit's tokens in [start, end) by the tier in which the lookup found them."""
        start, end = max(start, self.start), self.end if end is None else min(end, self.end)
        return self._hold.sources.tokens_by_tier(start, end, self.keys.chunk_tokens)

    def claim(self) -> bool:
        """Keep the hold from expiring, once the tokens are promised to an engine.

        Returns False if the hold has already ended.
        """
        refuse_in_callback()
        return self._hold.claim(wait=True)

    def release(self) -> None:
        """End the hold. Retrieves that have begun are unaffected, and releasing twice is harmless."""
        self._hold.release()

    def __enter__(self) -> "Hit":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"Hit(start={self.start}, end={self.end})"


def hold_of(hit: Hit) -> Hold:
    """Gives kvplug's own code the `Hold` behind a public hit."""
    return hit._hold  # noqa: SLF001


def give_up(answer: "Future[Hit] | None") -> None:
    """Cancels a lookup, or releases its hit if the answer has already come."""
    if answer and not answer.cancel():
        answer.result().release()
