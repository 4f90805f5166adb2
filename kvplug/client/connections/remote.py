"""A client's access to a server. It reconnects and registers again whenever the server restarts."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from kvplug.client.connections.access import ServiceAccess
from kvplug.client.connections.base import Connection
from kvplug.client.connections.connecting import NoServerError, connect
from kvplug.client.connections.pinning import PinningReporter
from kvplug.client.connections.sockets import OnPush, SocketConnection
from kvplug.client.paths import DataPath, PoolPath
from kvplug.client.worker_io import with_worker_io
from kvplug.config import Choice, Config
from kvplug.core import calls
from kvplug.core.errors import KVPlugError, UnavailableError
from kvplug.core.faults import Faults
from kvplug.core.namespace import Registration
from kvplug.core.status import Status
from kvplug.plugins import Plugins
from kvplug.server import protocol
from kvplug.server.address import Address
from kvplug.server.private import default_pool_size, private_address, start_private_server

log = logging.getLogger("kvplug")

_RETRY_SECONDS = 0.02
_RETRY_AFTER_ERROR_SECONDS = 1.0
# A restarted server may have other values of these. The hasher and `chunk_tokens` stay: they are in the keys.
_ADOPTED_AGAIN = ("hold_seconds", "lookup_seconds")
_IN_THE_KEYS = ("hasher", "chunk_tokens")


@dataclass
class _Server:
    """The connection and the data path to one server process."""

    connection: SocketConnection
    pool: PoolPath
    path: DataPath
    worker_io: ExitStack
    copies: int = 0
    """How many transfers are using `path`."""


class RemoteService(ServiceAccess):
    def __init__(
        self,
        config: Config,
        private_name: str | None,
        engine_kv_bytes: int,
        plugins: Plugins,
        faults: Faults,
        on_push: OnPush,
        cleanup: ExitStack,
    ) -> None:
        self.config, self._plugins, self._faults, self._on_push = config, plugins, faults, on_push
        self._pool_bytes = 0
        self._unpinning: list[threading.Thread] = []
        self._start_server: Callable[[], None] | None = None
        if config.server is None:
            self._address = private_address(private_name or "", config)
            self._pool_bytes = default_pool_size(engine_kv_bytes)
            self._start_server = lambda: start_private_server(config, self._address, self._pool_bytes)
        else:
            self._address = Address.parse(config.server, config.source)
        self.address = str(self._address)
        self._registrations: dict[int, Registration] = {}
        self._unconfirmed: set[int] = set()  # owners whose registration the server has refused or not answered
        self._devices: set[str] = set()
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._has_had_a_server = False
        self._waiting_for_status: list[Callable[[Status], None]] = []
        self._why_unreachable = ""
        self.id, self.hits_are_all_pooled = f"@{self._address.place()}", True

        self._server = server = self._attach_at_the_start()
        with ExitStack() as on_failure:
            if server:
                on_failure.callback(self._detach, server)
                # An engine's processes must agree on their keys, even if only some of them start before the server.
                self._adopt_first_server(
                    server.connection.hello, adopts_keys=config.require_server or private_name is None
                )
            self._thread = threading.Thread(
                target=self._reconnect_until_closed, args=[server], name="kvplug connection", daemon=True
            )
            self._thread.start()
            on_failure.pop_all()
        cleanup.callback(self._close)

    def connection(self) -> Connection:
        return self._current_server().connection

    @contextmanager
    def data_path(self) -> Iterator[DataPath]:
        with self._changed:
            server = self._current_server()
            server.copies += 1
        try:
            yield server.path
        finally:
            with self._changed:
                server.copies -= 1
                self._changed.notify_all()

    def register(self, owner: int, registration: Registration) -> None:
        with self._changed:
            self._registrations[owner] = registration
            answer = self._server and self._server.connection.submit(calls.Register(owner, registration))
        try:
            if answer:
                answer.result()
        except UnavailableError:
            self._unconfirmed.add(owner)
        except KVPlugError:
            with self._changed:
                del self._registrations[owner]
            raise

    def unregister(self, owner: int) -> None:
        with self._changed:
            known, server = self._registrations.pop(owner, None), self._server
        if known and server:
            try:
                server.connection.call(calls.Unregister(owner))
            except UnavailableError:  # a call that wants no answer is sent even to a silent server
                server.connection.start(calls.Unregister(owner))
            except KVPlugError:  # this server had refused the registration
                pass

    def prepare(self, device: str) -> None:
        with self._changed:
            self._devices.add(device)
        with suppress(UnavailableError), self.data_path() as path:
            path.prepare(device)

    def with_status(self, use: Callable[[Status], None]) -> None:
        with self._changed:
            if self._server is None:
                return self._waiting_for_status.append(use)
        super().with_status(use)

    def _current_server(self) -> _Server:
        if (server := self._server) is None:
            raise UnavailableError(f"the server at {self._address} is away")
        return server

    def _attach_at_the_start(self) -> _Server | None:
        is_private = self._start_server is not None
        if self.config.require_server:
            return self._attach(self.config.connect_seconds)
        try:
            return self._attach(self.config.connect_seconds if is_private else 0)
        except KVPlugError as error:
            if is_private and not isinstance(error, UnavailableError):
                raise  # the engine's own config is wrong, and waiting would not mend it
            self._why_unreachable = str(error)
            log.warning("starting without the server, so every request misses until it can be reached: %s", error)
            return None

    def _attach(self, seconds: float) -> _Server:
        connection = connect(self._address, seconds, self._faults, self._on_push, self._start_server)
        hello, worker_io = connection.hello, ExitStack()
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            mover = self._plugins.attach(Choice(hello.tier, {}, place="the server's tier"), connection.descriptors)
            pinning = PinningReporter(connection, self.config.copy, is_serving=lambda: not self._closing.is_set())
            pool = PoolPath(connection, mover, pinning)
            on_failure.callback(pool.close)
            path = with_worker_io(pool, hello.worker_tier, self.config.backing, self._plugins, self._faults, worker_io)
            on_failure.pop_all()
        # The server takes a client that never sends anything to have failed, and logs it as refused.
        connection.start(protocol.Ping())
        self.id, self.hits_are_all_pooled = hello.id, hello.worker_tier is None
        # Whichever rank replaces a private server that has died, the pool keeps its size.
        self._pool_bytes = hello.pool_bytes or self._pool_bytes
        return _Server(connection, pool, path, worker_io)

    def _adopt_first_server(self, hello: protocol.Hello, *, adopts_keys: bool) -> None:
        """Adopts the first server's settings.

        Without `adopts_keys`, this config keeps its `hasher` and `chunk_tokens`.
        """
        self._has_had_a_server = True
        overruled = [key for key in protocol.overruled(self.config, hello) if adopts_keys or key not in _IN_THE_KEYS]
        if overruled:
            log.warning(
                "the server at %s decides %s; this config says otherwise, and is overruled",
                self._address,
                ", ".join(overruled),
            )
        self._adopt(hello, _ADOPTED_AGAIN + _IN_THE_KEYS if adopts_keys else _ADOPTED_AGAIN)
        for key in _IN_THE_KEYS:
            own = getattr(self.config, key)
            if _comes_from_server(key, hello, self.config) and own != hello.settings[key]:
                log.warning(
                    "this client keeps %s = %r, since it may make keys without its server, and so shares no KV with "
                    "clients that take the server's %r. Set the same `%s` in both configs",
                    key,
                    own,
                    hello.settings[key],
                    key,
                )

    def _adopt(self, hello: protocol.Hello, keys: tuple[str, ...]) -> None:
        """Copies into the config those of `keys` that the server decides, or that this config does not set."""
        adopted = {key: hello.settings[key] for key in keys if _comes_from_server(key, hello, self.config)}
        self.config = msgspec.structs.replace(self.config, **adopted)

    def _reconnect_until_closed(self, server: _Server | None) -> None:
        """Runs on the connection's thread until the cache closes: waits for the server to go, and joins the next."""
        server = server or self._wait_for_the_next_server()
        while server:
            while not server.connection.ended.wait(_RETRY_AFTER_ERROR_SECONDS):
                with self._changed:
                    self._register_again(server, self._unconfirmed.copy())
            if not self._closing.is_set():
                log.warning("the server at %s has gone; every request misses until it is back", self._address)
            self._detach(server)
            server = self._wait_for_the_next_server()

    def _detach(self, server: _Server) -> None:
        with self._changed:
            self._server = None
            self._changed.wait_for(lambda: not server.copies)

        def leave_the_pool() -> None:
            with self._faults.contained("leaving the old pool"):
                server.pool.close()
            server.connection.close()

        with self._faults.contained("leaving the old pool"):
            server.worker_io.close()
        if self._closing.is_set() or not any(device.startswith("cuda") for device in self._devices):
            return leave_the_pool()
        # Unpinning a large pool takes long, and the next server's hits need not wait for it.
        server.connection.hang_up()
        thread = threading.Thread(target=leave_the_pool, name="kvplug unpinning", daemon=True)
        thread.start()
        self._unpinning = [*(other for other in self._unpinning if other.is_alive()), thread]

    def _wait_for_the_next_server(self) -> _Server | None:
        pause = 0.0
        while not self._closing.wait(pause):
            pause = _RETRY_AFTER_ERROR_SECONDS
            with self._faults.contained("reconnecting"):
                try:
                    server = self._attach(0)
                except NoServerError:
                    pause = _RETRY_SECONDS
                    continue
                except UnavailableError as error:
                    if str(error) != self._why_unreachable:
                        self._why_unreachable = str(error)
                        log.warning("still without the server: %s", error)
                    continue
                self._resume(server)
                return server
        return None

    def _resume(self, server: _Server) -> None:
        news, self._why_unreachable = "is back" if self._has_had_a_server else "has come, and caching begins", ""
        with self._changed:
            if not self._has_had_a_server:
                self._adopt_first_server(server.connection.hello, adopts_keys=False)
            self._adopt(server.connection.hello, _ADOPTED_AGAIN)
            # Calls start in order, so requests may follow at once.
            self._register_again(server, set(self._registrations))
            with self._faults.contained("preparing the new pool"):
                for device in self._devices:
                    server.path.prepare(device)
            self._server = server
            if self._closing.is_set():
                server.connection.hang_up()
        log.warning("the server at %s %s", self._address, news)
        while self._waiting_for_status:
            with self._faults.contained("checking the server"), suppress(UnavailableError):
                self._waiting_for_status.pop(0)(server.connection.call(calls.GetStatus()))

    def _register_again(self, server: _Server, owners: set[int]) -> None:
        """Sends the registrations of `owners` to the server. The caller holds `_changed`."""

        def check(owner: int, answer: KVPlugError | None) -> None:
            if answer:
                self._unconfirmed.add(owner)
                self._faults.record("registering again", answer)

        self._unconfirmed -= owners
        for owner in owners & self._registrations.keys():
            server.connection.start(calls.Register(owner, self._registrations[owner]), partial(check, owner))

    def _close(self) -> None:
        """Leaves the server. The caller has made sure that no copy is running."""
        with self._changed:
            self._closing.set()
            if self._server:
                self._server.connection.hang_up()
        self._thread.join()
        for thread in self._unpinning:
            thread.join()


def _comes_from_server(key: str, hello: protocol.Hello, config: Config) -> bool:
    return key in hello.settings and (key in hello.fingerprints or key not in config.given)
