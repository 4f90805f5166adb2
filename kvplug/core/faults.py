"""Where exceptions are caught broadly: around plugins' code and copies."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kvplug.core.errors import KVPlugError, PluginError

log = logging.getLogger("kvplug")


class Faults:
    """Turns run-time failures into counts and log lines. Safe from several threads."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def contained(self, source: str) -> "_Containment":
        """A context manager that records an exception as a fault of `source`, and swallows it."""
        return _Containment(self, source)

    def record(self, source: str, error: BaseException, *, log_once: bool = False) -> None:
        with self._lock:
            self._counts[source] += 1
            count = self._counts[source]
        # Only the 1st, 2nd, 4th, 8th... is logged, so that a fault on every request does not flood the engine's log.
        if count == 1 or (count.bit_count() == 1 and not log_once):
            surprising = count == 1 and not isinstance(error, KVPlugError | TimeoutError)
            log.warning("%s failed (%d so far): %s", source, count, error, exc_info=error if surprising else None)

    def count(self, source: str) -> None:
        """For a failure that the caller has logged itself."""
        with self._lock:
            self._counts[source] += 1

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)


@dataclass(slots=True)
class _Containment:
    faults: Faults
    source: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.faults.record(self.source, error)
        return isinstance(error, Exception)


@contextmanager
def starting(what: str, remedy: str = "") -> Iterator[None]:
    """Turns any exception from a plugin's code at start-up into one clear PluginError."""
    try:
        yield
    except KVPlugError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"{what} failed: {type(error).__name__}: {error}{remedy}") from error
