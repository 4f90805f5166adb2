"""What the models of one cache share."""

import _thread
import atexit
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from kvplug.assembly import create_hasher
from kvplug.client.callbacks import refuse_in_callback
from kvplug.client.copiers import Copier, choose_copier
from kvplug.client.exports import Exports
from kvplug.client.hooked import CoreHooks
from kvplug.client.lanes import LOAD_THREADS, STORE_THREADS, Lane
from kvplug.client.links import Backend
from kvplug.client.links.embedded import Embedded
from kvplug.client.session import Session
from kvplug.config import Config, choices_of
from kvplug.core import calls
from kvplug.core.errors import ClosedError
from kvplug.core.faults import Faults
from kvplug.core.namespace import Registration
from kvplug.plugins import Plugins, Side

if TYPE_CHECKING:
    import torch

_open: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Writes are finished, and no daemon thread is inside the extension when Python shuts down, which would abort."""
    for runtime in list(_open):
        runtime.close()


def _close_abandoned(process: int, lanes: Iterable[Lane], cleanup: ExitStack) -> None:
    def close() -> None:
        for lane in lanes:
            lane.close()
        cleanup.close()

    # The garbage collector may run under any lock, and `Thread.start` takes one. So a bare thread calls that.
    if os.getpid() == process:
        _thread.start_new_thread(lambda: threading.Thread(target=close, name="kvplug closing", daemon=True).start(), ())


class Runtime:
    def __init__(self, config: Config, private_name: str | None, engine_kv_bytes: int) -> None:
        self.faults, self.exports = Faults(), Exports()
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
            self.backend = self._open_backend(config, private_name, engine_kv_bytes, cleanup)
            self.config = self.backend.config
            self.hasher = create_hasher(self.config, self.plugins)
            self.stores = cleanup.enter_context(closing(Lane("store", STORE_THREADS)))
            self.loads = cleanup.enter_context(closing(Lane("retrieve", LOAD_THREADS)))
            self._cleanup = cleanup.pop_all()
        self._finalizer = weakref.finalize(
            self, _close_abandoned, self._process, (self.stores, self.loads), self._cleanup
        )
        self._finalizer.atexit = False
        _open.add(self)

    def check_open(self, session: Session | None = None) -> None:
        if os.getpid() != self._process:
            # The child has none of the threads, and a copy of the index or of the sockets.
            raise ClosedError("this cache was opened before a fork; open one in each process")
        if self._closed:
            raise ClosedError("the cache is closed")
        if session is not None and session not in self._sessions:
            raise ClosedError(f"model {session.registration.identity.name!r} is closed")

    @contextmanager
    def admitting(self, session: Session) -> Iterator[None]:
        """What starts in here is seen, and waited for, by a close."""
        with self._admitting:
            self.check_open(session)
            yield

    def open_session(self, registration: Registration) -> Session:
        refuse_in_callback()
        with self._setting_up:
            self.check_open()
            session = Session(self.backend, registration, self.faults)
            self._sessions.add(session)
            return session

    def copier(self, device: "torch.device") -> Copier:
        if copier := self._copiers.get(device):
            return copier
        with self._setting_up:
            self.check_open()
            if device not in self._copiers:
                copier = choose_copier(device, self.config.copy, self.faults)
                self._cleanup.callback(copier.close)
                self.backend.prepare(str(device))
                self._copiers[device] = copier
            return self._copiers[device]

    def drain(self, session: Session | None = None) -> None:
        refuse_in_callback()
        for lane in (self.stores, self.loads):
            lane.drain(session)

    def flush(self) -> None:
        self.check_open()
        self.drain()
        with self.faults.contained("flush"):
            self.backend.link().call(calls.Flush())
        if isinstance(self.backend, Embedded):
            self.backend.service.pool.flush_events()

    def close_session(self, session: Session) -> None:
        if os.getpid() != self._process:
            return
        refuse_in_callback()
        with self._admitting:
            self._sessions.discard(session)
        self.exports.release_all(session)
        self.drain(session)
        session.close()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        refuse_in_callback()
        with self._admitting:
            self._closed = True
        self._finalizer.detach()
        self.stores.close()
        self.loads.close()
        with self._setting_up:
            while self._sessions:
                session = self._sessions.pop()
                self.exports.release_all(session)
                session.close()
            self._copiers.clear()
            self._cleanup.close()

    def _open_backend(
        self, config: Config, private_name: str | None, engine_kv_bytes: int, cleanup: ExitStack
    ) -> Backend:
        if config.server is None and private_name is None:
            self.plugins.activate(choices_of(config, "plugins"), Side.ENGINE | Side.SERVICE)
            return Embedded(config, self.plugins, self.faults, cleanup)
        from kvplug.client.links.remote import Remote  # only now, since ZeroMQ is slow to import

        self.plugins.activate(choices_of(config, "plugins"), Side.ENGINE)
        return Remote(config, private_name, engine_kv_bytes, self.plugins, self.faults, self.exports.answer, cleanup)
