"""The server's one loop. Clients and paused operations take turns, so that no long job holds up the others."""

import errno
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from kvplug.core import calls
from kvplug.core.errors import ProtocolError, UnavailableError
from kvplug.core.service import STEP_SECONDS, Service
from kvplug.core.status import Status
from kvplug.server import protocol
from kvplug.server.descriptors import max_clients
from kvplug.server.dispatch import Client, Dispatcher
from kvplug.server.listening import Listening
from kvplug.server.stream import Stream, process_of

# How long the loop sleeps when it has a deadline to watch, and when it has none. Each wake-up costs CPU time.
_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.05, 0.5
_STATUS_SECONDS = 3.0
_ACCEPT_PAUSE_SECONDS = 0.5


class Loop:
    def __init__(self, listening: Listening, service: Service, hello: protocol.Hello, cleanup: ExitStack) -> None:
        self.dispatcher = Dispatcher(service, self.wake, listening.predecessor_drains)
        self.hello = hello
        """The greeting for clients that connect from now on. Any thread may replace it."""
        self._listener, self._service = listening.clients, service
        self._accepts_again_at: float | None = None
        self._by_descriptor: dict[int, Client] = {}
        self._with_messages: dict[int, Client] = {}  # clients with messages still to be served, by descriptor
        self._to_flush: set[Stream] = set()
        self._waiting_for_a_turn: list[threading.Event] = []
        self._poller = cleanup.enter_context(select.epoll())
        self._woken, self._waker = map(
            cleanup.enter_context, socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        )
        self._poller.register(self._woken, select.EPOLLIN)
        self._poller.register(self._listener, select.EPOLLIN)
        self._max_clients = max_clients()

    def run_until(self, is_done: Callable[[], bool]) -> None:
        contained = self._service.faults.contained("the server's loop")
        while not is_done():
            with contained:
                self._run_once()

    def stop_accepting(self) -> None:
        self.dispatcher.draining, self._accepts_again_at = True, None
        self._poller.unregister(self._listener)

    def accept_from(self, listener: socket.socket) -> None:
        """Accepts clients from a new listener, in place of one that has been closed."""
        self._listener, self._accepts_again_at = listener, None
        self._poller.register(listener, select.EPOLLIN)

    def status(self) -> Status:
        """Returns the status to another thread. It fails if the loop is stuck, so that a health check fails too."""
        self._waiting_for_a_turn.append(turned := threading.Event())
        self.wake()
        if not turned.wait(_STATUS_SECONDS):
            raise UnavailableError("the server does not answer requests")
        return self.dispatcher.with_clients(self._service.call(calls.GetStatus()))

    def wake(self) -> None:
        """Ends the loop's sleep. Any thread, or a signal handler, may call it."""
        with suppress(OSError):  # already woken, or closed
            self._waker.send(b"!")

    def _run_once(self) -> None:
        dispatcher = self.dispatcher
        if self._accepts_again_at and time.monotonic() >= self._accepts_again_at:
            self._accepts_again_at = None
            self._poller.modify(self._listener, select.EPOLLIN)
        for descriptor, events in self._poller.poll(self._seconds_to_sleep()):
            if client := self._by_descriptor.get(descriptor):
                self._on_socket_event(descriptor, client, events)
            elif descriptor == self._woken.fileno():
                self._woken.recv(65536)
                while self._waiting_for_a_turn:
                    self._waiting_for_a_turn.pop().set()
            else:
                with self._service.faults.contained("the server's loop"):
                    self._accept()
        for descriptor, client in list(self._with_messages.items()):
            self._serve(descriptor, client)
            client.stream.flush()
        if dispatcher.paused:
            dispatcher.advance_one()
        dispatcher.offloads.conclude()
        while self._to_flush:
            self._to_flush.pop().flush()

    def _seconds_to_sleep(self) -> float:
        dispatcher = self.dispatcher
        if dispatcher.paused or self._with_messages:
            return 0
        has_deadline = dispatcher.draining or dispatcher.offloads.any_open or self._accepts_again_at
        return _TICK_SECONDS if has_deadline else _IDLE_TICK_SECONDS

    def _on_socket_event(self, descriptor: int, client: Client, events: int) -> None:
        if events & select.EPOLLOUT:
            client.stream.flush()
        # What a client sends faster than it is served waits in its own socket.
        if events != select.EPOLLOUT and descriptor not in self._with_messages:
            if client.stream.receive():
                self._with_messages[descriptor] = client
            else:
                self._drop(descriptor, client)

    def _serve(self, descriptor: int, client: Client) -> None:
        stop_at = time.perf_counter() + STEP_SECONDS
        try:
            while (message := client.stream.messages.take()) is not None:
                self.dispatcher.handle(client, message)
                if time.perf_counter() >= stop_at:
                    return
        except ProtocolError as error:
            self._service.faults.record("decoding a message", error)
            self.dispatcher.refusals.record(client.stream.process, str(error))
            client.owes_a_call = False
            client.stream.send(protocol.encode_reply(protocol.NO_ID, error))
            self._drop(descriptor, client)
        del self._with_messages[descriptor]

    def _accept(self) -> None:
        refusals = self.dispatcher.refusals
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            # The client stays in the queue, and would keep the loop spinning.
            self._poller.modify(self._listener, 0)
            self._accepts_again_at = time.monotonic() + _ACCEPT_PAUSE_SECONDS
            return refusals.record(0, "the server has run out of file descriptors; raise its `ulimit -n`")
        if len(self._by_descriptor) >= self._max_clients:
            with connection:
                reason = f"it was turned away, since the limit on open files allows {self._max_clients} clients"
                return refusals.record(process_of(connection), reason)
        stream = Stream(connection, self._poller, self._to_flush)
        client = self._by_descriptor[connection.fileno()] = self.dispatcher.join(stream)
        try:
            socket.send_fds(connection, [protocol.encode(self.hello)], self._service.pool_tier.share())
        except ConnectionError:  # the client has stopped waiting
            client.owes_a_call = False

    def _drop(self, descriptor: int, client: Client) -> None:
        del self._by_descriptor[descriptor]
        client.stream.close()
        self.dispatcher.leave(client)
