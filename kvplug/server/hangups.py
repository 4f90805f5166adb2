"""Answers SIGHUP by reading the config again, on a thread of its own, since a new tier may be slow to start."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

from kvplug.config import Config
from kvplug.core.errors import KVPlugError
from kvplug.core.faults import Faults
from kvplug.reloading import Reloader

log = logging.getLogger("kvplug")

_FAULT = "reloading the config"
_CLOSE_SECONDS = 2.0


class Hangups:
    def __init__(self) -> None:
        self._signals: SimpleQueue[bool] = SimpleQueue()  # False ends the thread
        self._thread: threading.Thread | None = None

    def note(self, *_: object) -> None:
        """The signal handler. A signal that comes before `start` is acted on after it."""
        self._signals.put(True)

    def start(
        self, load: Callable[[], Config], reloader: Reloader, use: Callable[[Config], str], faults: Faults
    ) -> None:
        """Starts the thread. After each reload `use` is given the new config, and returns a text about its tiers."""

        def run() -> None:
            while self._signals.get():
                with faults.contained(_FAULT):
                    _reload(load, reloader, use, faults)

        self._thread = threading.Thread(target=run, name="kvplug reloading", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Ends the thread. It waits a short time for a reload that is running."""
        self._signals.put(False)
        if self._thread:
            self._thread.join(_CLOSE_SECONDS)


def _reload(load: Callable[[], Config], reloader: Reloader, use: Callable[[Config], str], faults: Faults) -> None:
    try:
        outcome = reloader.apply(load())
    except KVPlugError as error:
        # Log every failure, since an operator waits for this answer. `Faults.record` would log only some.
        log.error("the config was not reloaded, and nothing has changed: %s", error, extra=_fields("reload_failed"))
        return faults.count(_FAULT)
    tiers, changed = use(reloader.config), ", ".join(outcome.changed) or "nothing"
    extra = _fields("reloaded", changed=outcome.changed, needs_restart=outcome.needs_restart)
    level = logging.INFO if log.isEnabledFor(logging.INFO) else logging.WARNING  # an operator waits for this answer
    log.log(level, "reloaded the config; changed: %s; backing tiers: %s", changed, tiers, extra=extra)
    if outcome.needs_restart:
        log.warning("these stay as they were until the server is restarted: %s", ", ".join(outcome.needs_restart))


def _fields(event: str, **more: object) -> dict[str, object]:
    return {"fields": {"event": event, **more}}
