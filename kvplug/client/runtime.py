"""What the models of one cache share."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from kvplug.assembly import create_hasher, create_service
from kvplug.client.copiers import Copier, choose_copier
from kvplug.client.hooked import CoreHooks
from kvplug.client.session import Session
from kvplug.client.transfers import Lane
from kvplug.config import Config
from kvplug.core.errors import ClosedError, ConfigError
from kvplug.core.faults import Faults
from kvplug.core.namespace import Registration
from kvplug.plugins import Plugins

if TYPE_CHECKING:
    import torch

# An observer is a plugin's code, and may hang.
_OBSERVER_SECONDS = 5.0


class Runtime:
    def __init__(self, config: Config) -> None:
        if config.server is not None:
            raise ConfigError("server: this version of kvplug runs only embedded; remove the setting")
        self.config = config
        self.faults = Faults()
        self.stores, self.loads = Lane("store", self.faults), Lane("retrieve", self.faults)
        self._process = os.getpid()
        self._closed = False
        self._sessions: set[Session] = set()
        self._copiers: dict[torch.device, Copier] = {}
        self._admitting = threading.Lock()
        self._setting_up = threading.Lock()
        with ExitStack() as cleanup:
            self.plugins = Plugins()
            cleanup.callback(self.plugins.close, self.faults)
            self.plugins.add_core(CoreHooks())
            self.plugins.activate(config.choices("plugins"))
            self.hasher = create_hasher(config, self.plugins)
            self.service = create_service(config, self.plugins, self.faults, cleanup)
            self.mover = self.service.tier.mover()
            self._cleanup = cleanup.pop_all()

    def check_open(self, session: Session | None = None) -> None:
        if os.getpid() != self._process:
            # The child has a copy of the index and shares the pool, so each would overwrite the other's chunks.
            raise ClosedError("this cache was opened before a fork; open one in each process")
        if self._closed:
            raise ClosedError("the cache is closed")
        if session is not None and session not in self._sessions:
            raise ClosedError(f"model {session.registration.identity.name!r} is closed")

    @contextmanager
    def admitting(self, session: Session | None = None) -> Iterator[None]:
        """What starts in here is seen, and waited for, by a close."""
        with self._admitting:
            self.check_open(session)
            yield

    def open_session(self, registration: Registration) -> Session:
        with self.admitting():
            session = Session(self.service, registration)
            self._sessions.add(session)
            return session

    def copier(self, device: "torch.device") -> Copier:
        with self._setting_up:
            self.check_open()
            if device not in self._copiers:
                self._copiers[device] = choose_copier(device, self.config.copy, self.faults)
                self.mover.prepare(str(device))
            return self._copiers[device]

    def flush(self) -> None:
        self.check_open()
        self._refuse_lane_threads()
        self.stores.drain()
        self.loads.drain()
        self.service.events.flush(_OBSERVER_SECONDS)

    def close_session(self, session: Session) -> None:
        if os.getpid() != self._process:
            return
        self._refuse_lane_threads()
        with self._admitting:
            self._sessions.discard(session)
        self.stores.drain(session)
        self.loads.drain(session)
        session.close()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        self._refuse_lane_threads()
        with self._admitting:
            self._closed = True
        self.stores.close()
        self.loads.close()
        for session in list(self._sessions):
            self.close_session(session)
        self.service.events.flush(_OBSERVER_SECONDS)
        with self._setting_up:
            self._copiers.clear()
            self._cleanup.close()

    def _refuse_lane_threads(self) -> None:
        self.stores.refuse_own_thread()
        self.loads.refuse_own_thread()
