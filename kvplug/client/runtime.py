"""The state that all the models of one cache share: the service, the plugins, the copiers and the copy queues."""

import _thread
import atexit
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from kvplug.assembly import create_hasher
from kvplug.client.connections.access import ServiceAccess
from kvplug.client.connections.embedded import EmbeddedService
from kvplug.client.copiers import Copier, choose_copier
from kvplug.client.copy_queue import LOAD_THREADS, STORE_THREADS, CopyQueue
from kvplug.client.exports import Exports
from kvplug.client.hooks import CoreHooks, if_wrapped
from kvplug.client.interrupts import uninterrupted
from kvplug.config import Config, choices_of
from kvplug.core import calls
from kvplug.core.errors import ClosedError
from kvplug.core.faults import Faults
from kvplug.core.namespace import Registration
from kvplug.core.threads import refuse_in_callback
from kvplug.plugins import Plugins, Side

if TYPE_CHECKING:
    import torch

_open: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Closes every open cache at exit.

    That finishes its writes, and keeps daemon threads out of the extension while Python shuts down, which would abort
    the process.
    """
    for runtime in list(_open):
        runtime.close()


def _close_abandoned(process: int, queues: Iterable[CopyQueue], cleanup: ExitStack) -> None:
    def close() -> None:
        for queue in queues:
            queue.close()
        cleanup.close()

    # The garbage collector may run while any lock is held, and `Thread.start` takes a lock. So a low-level thread calls
    # `Thread.start`.
    if os.getpid() == process:
        _thread.start_new_thread(lambda: threading.Thread(target=close, name="kvplug closing", daemon=True).start(), ())


class Runtime:
    def __init__(self, config: Config, private_name: str | None, engine_kv_bytes: int) -> None:
        self.faults, self.exports = Faults(), Exports()
        self._process = os.getpid()
        self._closed = False
        self._owners: set[int] = set()
        self._copiers: dict[torch.device, Copier] = {}
        self._admitting = threading.Lock()
        self._setting_up = threading.Lock()
        with ExitStack() as cleanup:
            self.plugins = Plugins()
            cleanup.callback(self.plugins.close, self.faults)
            self.plugins.add_core(CoreHooks())
            self.service = self._open_service(config, private_name, engine_kv_bytes, cleanup)
            self.hasher = create_hasher(self.service.config, self.plugins)
            hooks = self.plugins.hook
            self.lookup_hook, self.store_hook, self.retrieve_hook = map(
                if_wrapped, (hooks.kvplug_lookup, hooks.kvplug_store, hooks.kvplug_retrieve)
            )
            self.stores = cleanup.enter_context(closing(CopyQueue("store", STORE_THREADS)))
            self.loads = cleanup.enter_context(closing(CopyQueue("retrieve", LOAD_THREADS)))
            self._cleanup = cleanup.pop_all()
        self._finalizer = weakref.finalize(
            self, _close_abandoned, self._process, (self.stores, self.loads), self._cleanup
        )
        self._finalizer.atexit = False
        _open.add(self)

    def check_open(self, owner: int | None = None, model: str = "") -> None:
        if os.getpid() != self._process:
            # A forked child has none of the threads, and only a copy of the index or of the sockets.
            raise ClosedError("this cache was opened before a fork; open one in each process")
        if self._closed:
            raise ClosedError("the cache is closed")
        if owner is not None and owner not in self._owners:
            raise ClosedError(f"model {model!r} is closed")

    @contextmanager
    def admitting(self, owner: int, model: str) -> Iterator[None]:
        """Keeps the cache and the model open while a transfer is queued, so that a close waits for that transfer."""
        with self._admitting:
            self.check_open(owner, model)
            yield

    def register(self, owner: int, registration: Registration) -> None:
        def register() -> None:
            with self._setting_up:
                self.check_open()
                self.service.register(owner, registration)
                self._owners.add(owner)

        refuse_in_callback()
        uninterrupted(register)

    def unregister(self, owner: int) -> None:
        def unregister() -> None:
            with self._admitting:
                self._owners.discard(owner)
            self.exports.release_all(owner)
            self.drain(owner)
            self.service.unregister(owner)

        if os.getpid() == self._process:
            refuse_in_callback()
            uninterrupted(unregister)

    def copier(self, device: "torch.device") -> Copier:
        if copier := self._copiers.get(device):
            return copier
        with self._setting_up:
            self.check_open()
            if device not in self._copiers:
                copier = choose_copier(device, self.service.config.copy, self.faults)
                self._cleanup.callback(copier.close)
                uninterrupted(lambda: self.service.prepare(str(device)))
                self._copiers[device] = copier
            return self._copiers[device]

    def drain(self, owner: int | None = None) -> None:
        refuse_in_callback()
        for queue in (self.stores, self.loads):
            queue.drain(owner)

    def flush(self) -> None:
        self.check_open()
        self.drain()
        with self.faults.contained("flush"):
            self.service.connection().call(calls.Flush())
        uninterrupted(self.service.flush_events)

    def close(self) -> None:
        if os.getpid() == self._process:
            refuse_in_callback()
            uninterrupted(self._close)

    def _close(self) -> None:
        with self._admitting:
            self._closed = True
        self._finalizer.detach()
        self.stores.close()
        self.loads.close()
        with self._setting_up:
            while self._owners:
                owner = self._owners.pop()
                self.exports.release_all(owner)
                self.service.unregister(owner)
            self._copiers.clear()
            self._cleanup.close()

    def _open_service(
        self, config: Config, private_name: str | None, engine_kv_bytes: int, cleanup: ExitStack
    ) -> ServiceAccess:
        if config.server is None and private_name is None:
            self.plugins.activate(choices_of(config, "plugins"), Side.ENGINE | Side.SERVICE)
            return EmbeddedService(config, self.plugins, self.faults, cleanup)
        from kvplug.client.connections.remote import RemoteService  # an embedded cache need not import sockets

        self.plugins.activate(choices_of(config, "plugins"), Side.ENGINE)
        return RemoteService(
            config, private_name, engine_kv_bytes, self.plugins, self.faults, self.exports.answer, cleanup
        )
