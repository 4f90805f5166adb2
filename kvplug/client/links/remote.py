"""A server, through all its restarts."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from kvplug.client.direct import DirectAccess
from kvplug.client.links.base import Backend, Link
from kvplug.client.links.pinning import PinningReporter
from kvplug.client.links.route import Route
from kvplug.client.links.sockets import SocketLink
from kvplug.config import Choice, Config
from kvplug.core import calls
from kvplug.core.errors import KVPlugError, UnavailableError
from kvplug.core.faults import Faults
from kvplug.core.namespace import Registration
from kvplug.plugins import Plugins
from kvplug.server import protocol
from kvplug.server.address import Address
from kvplug.server.private import default_pool_size, private_address, start_private_server

log = logging.getLogger("kvplug")

_RETRY_SECONDS = 0.02
_RETRY_AFTER_ERROR_SECONDS = 1.0
_HANDSHAKE_SECONDS = 2.0
_MOST_LATE_STARTS = 2


def connect(
    address: Address,
    seconds: float,
    faults: Faults,
    on_push: Callable[[Link, Any], None] = lambda *_: None,
    start_server: Callable[[], None] | None = None,
) -> SocketLink:
    """Waits up to `seconds` for a server to appear."""
    deadline, starts = time.monotonic() + seconds, 0
    while True:
        try:
            return SocketLink(address, max(deadline - time.monotonic(), _HANDSHAKE_SECONDS), faults, on_push)
        except PermissionError:
            raise UnavailableError(f"this user may not open {address}; see the server's `server_group`") from None
        except OSError as error:
            # However slow a private server was to start, it gets its try.
            if time.monotonic() >= deadline and (start_server is None or starts >= _MOST_LATE_STARTS):
                if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                    raise UnavailableError(f"no server is running at {address}; run `kvplug serve`") from None
                raise UnavailableError(f"the server at {address} does not answer: {error}") from None
        if start_server:
            start_server()
            starts += 1
        time.sleep(_RETRY_SECONDS)


@dataclass
class _Life:
    link: SocketLink
    route: Route
    copies: int = 0


class Remote(Backend):
    def __init__(
        self,
        config: Config,
        private_name: str | None,
        engine_kv_bytes: int,
        plugins: Plugins,
        faults: Faults,
        on_push: Callable[[Link, Any], None],
        cleanup: ExitStack,
    ) -> None:
        self._plugins, self._faults, self._on_push, self._limits = plugins, faults, on_push, config.backing
        self._copy_config, self._pool_bytes = config.copy, 0
        self._leaving: list[threading.Thread] = []
        self._start_server: Callable[[], None] | None = None
        if config.server is None:
            self._address = private_address(private_name or "", config)
            self._pool_bytes = default_pool_size(engine_kv_bytes)
            self._start_server = lambda: start_private_server(config, self._address, self._pool_bytes)
        else:
            self._address = Address.parse(config.server, config.source)
        self._registrations: dict[int, Registration] = {}
        self._devices: set[str] = set()
        self._changed = threading.Condition()
        self._closing = threading.Event()

        life = self._begin_life(config.connect_seconds)
        self._life: _Life | None = life
        with ExitStack() as on_failure:
            # Left to the garbage collector, an open ZeroMQ context would hang the process.
            on_failure.callback(self._end_life, life)
            self.config = self._adopt(config, life.link.hello)
            self._thread = threading.Thread(target=self._follow, args=[life], name="kvplug connection", daemon=True)
            self._thread.start()
            on_failure.pop_all()
        cleanup.callback(self._close)

    def link(self) -> Link:
        return self._current().link

    @contextmanager
    def copying(self) -> Iterator[Route]:
        with self._changed:
            life = self._current()
            life.copies += 1
        try:
            yield life.route
        finally:
            with self._changed:
                life.copies -= 1
                self._changed.notify_all()

    def register(self, owner: int, registration: Registration) -> None:
        call, answer = calls.Register(owner, registration), None
        with self._changed:
            self._registrations[owner] = registration
            if life := self._life:
                answer = life.link.submit(call)
        try:
            if answer:
                answer.result()
        except UnavailableError:
            # A server that is only slow gets it late, or twice, which is harmless; the next gets it like the others.
            assert life
            life.link.send(call)
        except KVPlugError:
            with self._changed:
                del self._registrations[owner]
            raise

    def unregister(self, owner: int) -> None:
        with self._changed:
            known, life = self._registrations.pop(owner, None), self._life
        if known and life:
            try:
                life.link.call(calls.Unregister(owner))
            except KVPlugError:
                life.link.send(calls.Unregister(owner))

    def prepare(self, device: str) -> None:
        with self._changed:
            self._devices.add(device)
        with suppress(UnavailableError), self.copying() as route:
            route.prepare(device)

    def _current(self) -> _Life:
        if (life := self._life) is None:
            raise UnavailableError(f"the server at {self._address} is away")
        return life

    def _begin_life(self, seconds: float) -> _Life:
        link = connect(self._address, seconds, self._faults, self._on_push, self._start_server)
        with ExitStack() as on_failure:
            on_failure.callback(link.close)
            mover = self._plugins.attach(Choice(link.hello.tier, {}, place="the server's tier"), link.descriptors)
            on_failure.callback(mover.close)
            choice = link.hello.direct
            direct = DirectAccess(choice, self._limits, self._plugins, self._faults) if choice else None
            on_failure.pop_all()
        self.has_direct_tier = bool(direct)
        # Whichever rank replaces a private server that has died, the pool keeps its size.
        self._pool_bytes = link.hello.pool_bytes or self._pool_bytes
        pinning = PinningReporter(link, self._copy_config, is_serving=lambda: not self._closing.is_set())
        return _Life(link, Route(link, mover, direct, pinning))

    def _adopt(self, config: Config, hello: protocol.Hello) -> Config:
        if differing := protocol.overruled(config, hello):
            names = ", ".join(differing)
            log.warning(
                "the server at %s decides %s; this config says otherwise, and is overruled", self._address, names
            )
        adopted = {
            key: value for key, value in hello.settings.items() if key in hello.fingerprints or key not in config.given
        }
        return msgspec.structs.replace(config, **adopted)

    def _follow(self, life: _Life | None) -> None:
        while life:
            life.link.ended.wait()
            if not self._closing.is_set():
                log.warning("the server at %s has gone; every request misses until it is back", self._address)
            self._end_life(life)
            life = self._next_life()

    def _end_life(self, life: _Life) -> None:
        with self._changed:
            self._life = None
            self._changed.wait_for(lambda: not life.copies)

        def leave_the_pool() -> None:
            with self._faults.contained("leaving the old pool"):
                life.route.mover.close()
            life.link.close()

        if life.route.direct:
            with self._faults.contained("leaving the old pool"):
                life.route.direct.close()
        if self._closing.is_set() or not any(device.startswith("cuda") for device in self._devices):
            return leave_the_pool()
        # Unpinning a large pool takes long, and the next server's hits need not wait for it.
        thread = threading.Thread(target=leave_the_pool, name="kvplug unpinning", daemon=True)
        thread.start()
        self._leaving = [*(other for other in self._leaving if other.is_alive()), thread]

    def _next_life(self) -> _Life | None:
        pause = 0.0
        while not self._closing.wait(pause):
            pause = _RETRY_AFTER_ERROR_SECONDS
            with self._faults.contained("reconnecting"):
                try:
                    life = self._begin_life(0)
                except UnavailableError:
                    pause = _RETRY_SECONDS
                    continue
                self._resume(life)
                return life
        return None

    def _resume(self, life: _Life) -> None:
        def check(answer: Any) -> None:
            with self._faults.contained("registering again"):
                answer.result()

        with self._changed:
            # Calls arrive in order, so requests may follow at once.
            for owner, registration in self._registrations.items():
                life.link.submit(calls.Register(owner, registration)).add_done_callback(check)
            with self._faults.contained("preparing the new pool"):
                for device in self._devices:
                    life.route.prepare(device)
            self._life = life
            if self._closing.is_set():
                life.link.hang_up()
        log.warning("the server at %s is back", self._address)

    def _close(self) -> None:
        """No copy is running."""
        with self._changed:
            self._closing.set()
            if self._life:
                self._life.link.hang_up()
        self._thread.join()
        for thread in self._leaving:
            thread.join()
