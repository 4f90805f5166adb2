"""The thread that hands events to observers."""

import threading
import time
from collections.abc import Mapping

from kvplug.core.events import Event, Observer
from kvplug.core.faults import Faults

_MAX_WAITING = 10_000
_IDLE_SECONDS = 1.0
_GATHER_SECONDS = 0.02  # a thread that woke for each event would compete with each request
_FLUSH_SECONDS = 2.0  # an observer may hang


class EventDelivery:
    """Delivers events in order and in batches, on a thread of its own, so that no observer can slow a request."""

    def __init__(self, observers: Mapping[str, Observer], faults: Faults) -> None:
        self.dropped = 0
        self.has_observers = bool(observers)
        self._observers = dict(observers)
        self._faults = faults
        self._waiting: list[Event] = []
        self._delivering = False
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition()

    def emit(self, event: Event) -> None:
        if not self._observers:
            return
        with self._changed:
            if len(self._waiting) >= _MAX_WAITING:
                self.dropped += 1
                return
            self._waiting.append(event)
            if self._thread is None:
                self._thread = threading.Thread(target=self._deliver, name="kvplug-events", daemon=True)
                self._thread.start()
            if len(self._waiting) == 1:
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._delivering), _FLUSH_SECONDS)

    def _deliver(self) -> None:
        while batch := self._next_batch():
            for name, observer in self._observers.items():
                with self._faults.contained(f"plugin {name!r}"):
                    observer(batch)

    def _next_batch(self) -> tuple[Event, ...]:
        """Returns an empty batch after a quiet spell.

        The thread then ends, so it never keeps an abandoned cache alive.
        """
        with self._changed:
            self._delivering = False
            self._changed.notify_all()
        time.sleep(_GATHER_SECONDS)
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                self._thread = None
            batch, self._waiting = tuple(self._waiting), []
            self._delivering = bool(batch)
            return batch
