"""The service in the caller's own process."""

import os
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

from kvplug.assembly import create_service, worker_tier_choice
from kvplug.client.connections.access import ServiceAccess
from kvplug.client.connections.base import Connection, OnAnswer
from kvplug.client.connections.pinning import PinningReporter
from kvplug.client.interrupts import uninterrupted
from kvplug.client.paths import DataPath, PoolPath
from kvplug.client.worker_io import with_worker_io
from kvplug.config import Config
from kvplug.core import calls
from kvplug.core.errors import ClosedError
from kvplug.core.events import Started
from kvplug.core.faults import Faults
from kvplug.core.namespace import Registration
from kvplug.plugins import Plugins


class EmbeddedService(ServiceAccess, Connection):
    def __init__(self, config: Config, plugins: Plugins, faults: Faults, cleanup: ExitStack) -> None:
        self.config, self.id, self._process = config, secrets.token_hex(8), os.getpid()
        self.service = create_service(config, plugins, faults, cleanup, drain_seconds=config.drain_seconds)
        self.service.events.emit(Started(partial(self.call, calls.GetStatus())))
        choice = worker_tier_choice(config, plugins)
        self.hits_are_all_pooled = choice is None
        # This pool is unpinned only when the cache closes, so the engine is not serving by then.
        pinning = PinningReporter(self, config.copy, is_serving=lambda: False)
        pool = PoolPath(self, self.service.pool_tier.mover(), pinning)
        cleanup.callback(pool.close)
        self._path = with_worker_io(pool, choice, config.backing, plugins, faults, cleanup)

    def start(self, call: calls.Call, on_answer: OnAnswer | None = None) -> Callable[[], None]:
        answer = on_answer or (lambda _: None)
        if os.getpid() != self._process:  # the pool's lock may have been taken when the process forked
            answer(ClosedError("this cache was opened before a fork; open one in each process"))
            return lambda: None
        return uninterrupted(lambda: self.service.start(call, answer)).cancel

    def connection(self) -> Connection:
        return self

    def data_path(self) -> AbstractContextManager[DataPath]:
        return nullcontext(self._path)

    def register(self, owner: int, registration: Registration) -> None:
        self.call(calls.Register(owner, registration))

    def unregister(self, owner: int) -> None:
        self.call(calls.Unregister(owner))

    def prepare(self, device: str) -> None:
        self._path.prepare(device)

    def flush_events(self) -> None:
        self.service.events.flush()
