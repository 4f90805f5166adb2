"""Logs the engines that come and go, and the clients that cannot be served."""

import logging
import threading
import time
from collections import Counter
from typing import NamedTuple

from kvplug.core.namespace import Registration

log = logging.getLogger("kvplug")

_REPEAT_SECONDS = 60.0
_MAX_REMEMBERED = 1024


class _Engine(NamedTuple):
    model: str
    revision: str
    served_name: str
    instance: str
    process: int


class EngineLog:
    """Logs an engine at its first registration and at the end of its last, however many ranks it has."""

    def __init__(self) -> None:
        self._keys: dict[int, tuple[object, ...]] = {}  # owner -> its engine's key in the other two tables
        self._engines: dict[tuple[object, ...], _Engine] = {}
        self._registrations: Counter[tuple[object, ...]] = Counter()

    def registered(self, owner: int, registration: Registration, process: int) -> None:
        name, revision, instance = registration.identity.name, registration.identity.revision, registration.instance
        engine = _Engine(name, revision, registration.served_name, instance, registration.process or process)
        key = self._keys[owner] = (name, revision, instance or engine.process)
        self._registrations[key] += 1
        if self._engines.setdefault(key, engine) is engine:
            _note("an engine has come", "engine_came", engine)
        log.debug("process %d has registered %s of model %.500r", engine.process, registration.rank, name)

    def unregistered(self, owner: int) -> None:
        key = self._keys.pop(owner)
        self._registrations[key] -= 1
        if not self._registrations[key]:
            del self._registrations[key]
            _note("an engine has gone", "engine_left", self._engines.pop(key))


class Refusals:
    """Counts and logs the clients that cannot be served.

    Any thread may use it. A client that keeps trying is counted each time, and logged once a minute.
    """

    def __init__(self) -> None:
        self.count = 0
        self._logged_at: dict[tuple[int, str], float] = {}
        self._lock = threading.Lock()

    def record(self, process: int, reason: str) -> None:
        """Records a refusal. `process` is 0 if the client's process id is unknown, as in another container."""
        now, key = time.monotonic(), (process, reason[:500])
        with self._lock:
            self.count = count = self.count + 1
            if key in self._logged_at and now < self._logged_at[key] + _REPEAT_SECONDS:
                return
            if len(self._logged_at) >= _MAX_REMEMBERED:
                self._logged_at.clear()
            self._logged_at[key] = now
        who, fields = f" in process {process}" if process else "", {"event": "client_refused", "process": process}
        log.warning("a client%s cannot be served (%d so far): %s", who, count, key[1], extra={"fields": fields})


def _note(news: str, event: str, engine: _Engine) -> None:
    fields = {key: value[:500] if isinstance(value, str) else value for key, value in engine._asdict().items()}
    words = ", ".join(f"{key.replace('_', ' ')} {value!r}" for key, value in fields.items() if value)
    log.info("%s: %s", news, words, extra={"fields": {"event": event, **fields}})
