"""The server's sockets, and its one loop."""

import logging
import os
import resource
import selectors
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from queue import Empty, SimpleQueue

import zmq

from kvplug.assembly import DirectChoice, create_hasher, create_service, direct_choice
from kvplug.config import Config, choices_of
from kvplug.core.errors import UnavailableError
from kvplug.core.events import Started, Stopping
from kvplug.core.faults import Faults
from kvplug.core.service import Service
from kvplug.core.status import Status
from kvplug.plugins import Plugins, Side
from kvplug.server import protocol
from kvplug.server.address import Address
from kvplug.server.dispatch import Dispatcher
from kvplug.server.listening import Listening
from kvplug.server.replies import Outbox

log = logging.getLogger("kvplug")

_TICK_MILLISECONDS = 50
# ZeroMQ must hold a whole message before it can be answered. Beyond this it drops the connection instead.
_MOST_BUFFERED_BYTES = 2**31
_FIRST_CLIENT_SECONDS = 30.0
# Of `drain_seconds`, what clients get to finish their copies.
_COPIES_SHARE = 0.2
_EXIT_SECONDS = 1.0
_STATUS_SECONDS = 3.0
_DESCRIPTORS_A_CLIENT = 2


def serve(
    config: Config,
    address: Address,
    *,
    private: bool = False,
    default_pool_bytes: int | None = None,
    ready: Callable[[], None] = lambda: None,
) -> None:
    """Until SIGTERM or SIGINT; a private server also ends when its last client has gone. The process must then exit."""
    with ExitStack() as cleanup:
        listening = cleanup.enter_context(closing(Listening(address, None if private else config.server_group)))
        faults, plugins = Faults(), Plugins()
        cleanup.callback(plugins.close, faults)
        plugins.activate(choices_of(config, "plugins"), Side.SERVICE)
        create_hasher(config, plugins)  # so that a wrong name stops the server, and not each client
        # With no `drain_seconds`: the drain below waits for the writes, so closing the service need not.
        service = create_service(config, plugins, faults, cleanup, default_pool_bytes=default_pool_bytes)
        loop = _Loop(config, direct_choice(config, plugins), address, listening, service, cleanup)
        log.info("serving at %s", address)
        ready()
        loop.run(private)
        log.info("finishing writes, for at most %g s", config.drain_seconds)
        loop.drain()
    # A tier's library may have left a stuck thread, for which Python's exit would wait for ever.
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()


def _most_clients() -> int:
    """ZeroMQ aborts the process when it runs out of descriptors."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    # Half are left for the tiers.
    return limit // 2 // _DESCRIPTORS_A_CLIENT


class _Loop:
    def __init__(
        self,
        config: Config,
        direct: DirectChoice | None,
        address: Address,
        listening: Listening,
        service: Service,
        cleanup: ExitStack,
    ) -> None:
        self._config, self._direct, self._listening, self._service = config, direct, listening, service
        self._dispatcher = Dispatcher(service, self._send, self._later, listening.predecessor_drains)
        self._handed_over: deque[Callable[[], None]] = deque()
        self._most_clients = _most_clients()
        self._signalled = self._had_client = False

        context = zmq.Context()
        cleanup.callback(context.destroy, linger=0)
        self._router = context.socket(zmq.ROUTER)
        self._router.setsockopt(zmq.MAXMSGSIZE, _MOST_BUFFERED_BYTES)
        # Our own socket, since ZeroMQ's would be open to others for a moment, and would replace any file.
        self._router.setsockopt(zmq.USE_FD, os.dup(listening.requests.fileno()))
        self._router.bind(str(address))

        self._selector = cleanup.enter_context(selectors.EpollSelector())
        self._woken, self._waker = map(
            cleanup.enter_context, socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        )
        self._selector.register(self._woken, selectors.EVENT_READ, self._run_handed_over)
        self._selector.register(listening.links, selectors.EVENT_READ, self._accept)
        self._poller = zmq.Poller()
        self._poller.register(self._router, zmq.POLLIN)
        self._poller.register(self._selector.fileno(), zmq.POLLIN)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note_signal)

    def run(self, private: bool) -> None:
        self._service.pool.events.emit(Started(self._status))
        give_up = time.monotonic() + _FIRST_CLIENT_SECONDS
        while not self._signalled:
            self._turn()
            if private and not self._dispatcher.clients and (self._had_client or time.monotonic() > give_up):
                return

    def drain(self) -> None:
        began, seconds = time.monotonic(), self._config.drain_seconds
        self._dispatcher.draining = True
        self._selector.unregister(self._listening.links)
        self._service.pool.events.emit(Stopping())
        self._listening.hand_over()
        while self._service.pool.index.reserved and time.monotonic() < began + _COPIES_SHARE * seconds:
            self._turn()
        if flushed := self._service.flush():
            while not flushed.done() and time.monotonic() < began + seconds:
                self._turn()

    def _turn(self) -> None:
        for source, _ in self._poller.poll(_TICK_MILLISECONDS):
            if source is self._router:
                self._dispatcher.handle(self._receive())
            else:
                for key, _ in self._selector.select(0):
                    with self._service.pool.faults.contained("the server's loop"):
                        key.data()
        self._service.pool.catch_up()
        self._dispatcher.offloads.conclude()

    def _status(self) -> Status:
        answers: SimpleQueue[Status] = SimpleQueue()
        self._later(lambda: answers.put(self._dispatcher.status()))
        try:
            return answers.get(timeout=_STATUS_SECONDS)
        except Empty:
            raise UnavailableError("the server does not answer requests") from None

    def _receive(self) -> list[bytes]:
        # pyzmq's multipart calls take longer than a lookup does.
        frames = [self._router.recv(copy=False)]
        while frames[-1].more:
            frames.append(self._router.recv(copy=False))
        return [frame.bytes for frame in frames]

    def _send(self, route: Sequence[bytes], message: bytes) -> None:
        for frame in route:
            self._router.send(frame, zmq.SNDMORE)
        self._router.send(message)

    def _later(self, action: Callable[[], None]) -> None:
        self._handed_over.append(action)
        with suppress(OSError):  # already woken, or closed
            self._waker.send(b"!")

    def _run_handed_over(self) -> None:
        self._woken.recv(65536)
        while self._handed_over:
            self._handed_over.popleft()()

    def _accept(self) -> None:
        link, _ = self._listening.links.accept()
        if len(self._dispatcher.clients) >= self._most_clients:
            link.close()
            raise UnavailableError(f"a client was turned away: the limit on open files allows {self._most_clients}")
        outbox = Outbox(link, self._selector, lambda: self._dispatcher.leave(client))
        client: int = self._dispatcher.join(outbox.send)
        self._had_client = True
        config, index = self._config, self._service.pool.index
        settings = {key: getattr(config, key) for key in ("hasher", "hold_seconds", "chunk_tokens", "lookup_seconds")}
        epoch, fingerprints = self._dispatcher.epoch, protocol.fingerprints(config)
        hello = protocol.Hello(
            protocol.PROTOCOL_VERSION,
            epoch,
            client,
            index.name,
            settings,
            fingerprints,
            self._direct,
            index.tier.capacity,
        )
        with suppress(ConnectionError):
            socket.send_fds(link, [protocol.encode(hello)], index.tier.share())

    def _note_signal(self, *_: object) -> None:
        self._signalled = True
