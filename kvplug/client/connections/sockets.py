"""The connection to one server process: one Unix socket, for requests and replies alike."""

import errno
import itertools
import math
import os
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from kvplug import forks
from kvplug.client.connections.base import Connection, OnAnswer
from kvplug.core import calls
from kvplug.core.errors import KVPlugError, ProtocolError, UnavailableError
from kvplug.core.faults import Faults
from kvplug.core.threads import AnsweringThread
from kvplug.server import protocol
from kvplug.server.address import Address
from kvplug.server.framing import READ_BYTES, MessageBuffer, check_size, framed

# How long a server may take to answer a call that has nothing to wait for.
_ANSWER_SECONDS = 3.0
# Added to a call's own deadline, so that the answer has time to travel.
_GRACE_SECONDS = 0.25
# How often deadlines are checked. With no call pending, the next deadline is at least the grace period away.
_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.05, _GRACE_SECONDS
_PING_SECONDS = 1.0
_MAX_DESCRIPTORS = 16
_WITHOUT_WAITING = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_AWAITED_BY_AN_ENGINE = (calls.Lookup, calls.Exists)
_WITHOUT_A_DEADLINE = (calls.Flush, calls.Clear, calls.ListChunks)

OnPush = Callable[[Connection, protocol.OffloadPush], None]


@dataclass(slots=True)
class _Pending:
    call: calls.Call
    on_answer: OnAnswer | None
    """None once the caller has been told that the answer is late."""
    deadline: float


class SocketConnection(Connection):
    """Any thread may send. One thread of the connection reads replies, and another sends what did not fit at once."""

    def __init__(self, address: Address, seconds: float, faults: Faults, on_push: OnPush) -> None:
        """Raises OSError if nobody listens, or if this process has run out of descriptors."""
        self.ended = threading.Event()
        self._address, self._faults, self._on_push, self._process = address, faults, on_push, os.getpid()
        self._ids = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        self._silent_since: float | None = None  # when an answer became overdue, if none has come since
        self._pinged_at = self._tick_seconds = 0.0
        self._sending = threading.RLock()  # a signal handler or a destructor may send while its thread is sending
        self._unsent: deque[tuple[bytes, list[int]]] = deque()  # each message, and how much of it a first try has sent
        self._wake_sender: SimpleQueue[bool] = SimpleQueue()  # False ends that thread
        with ExitStack() as cleanup:
            self.socket = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            forks.close_in_children(self.socket.fileno())
            cleanup.callback(forks.forget, self.socket.fileno())
            self.socket.settimeout(seconds)
            self.socket.connect(address.for_clients)
            self.hello, self.descriptors = _receive_hello(self.socket, cleanup)
            # Python's own timeout would cost each send and receive a second system call.
            self.socket.settimeout(None)
            self._set_tick(_TICK_SECONDS)
            for name, work in ("kvplug sending", self._send_backlog), ("kvplug replies", self._receive):
                (thread := AnsweringThread(target=work, name=name, daemon=True)).start()
                cleanup.callback(thread.join)
                cleanup.callback(self.hang_up)
            self._cleanup = cleanup.pop_all()

    def start(self, call: calls.Call, on_answer: OnAnswer | None = None) -> Callable[[], None]:
        number = next(self._ids) if on_answer else protocol.NO_ID
        try:
            if on_answer and self._silent_since and self._would_wait_in_vain(call, self._silent_since):
                raise UnavailableError(f"the server at {self._address} does not answer")
            message = protocol.encode((protocol.PROTOCOL_VERSION, number, call))
            check_size(len(message))
            pending = _Pending(call, on_answer, time.monotonic() + _seconds_for(call)) if on_answer else None
            self._send(number, framed(message), pending)
        except KVPlugError as error:
            if on_answer:
                on_answer(error)
        return partial(self._cancel, number)

    def hang_up(self) -> None:
        """Shuts the socket down. The server then ends this client's leases, so no copy may be running."""
        self._wake_sender.put(False)
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._cleanup.close()

    def _cancel(self, number: int) -> None:
        self.start(protocol.Cancel(number))

    def _would_wait_in_vain(self, call: calls.Call, silent_since: float) -> bool:
        """Whether to fail a call at once, because the server has gone silent.

        Lookups fail as soon as one answer is overdue, since an engine waits for them. A transfer is not given up for a
        short silence.
        """
        return isinstance(call, _AWAITED_BY_AN_ENGINE) or time.monotonic() - silent_since >= _ANSWER_SECONDS

    def _send(self, number: int, data: bytes, pending: _Pending | None) -> None:
        """Sends a message without blocking.

        An interrupt may come at any line, and the sending thread then finishes the message at the next tick.
        """
        if os.getpid() != self._process:
            raise UnavailableError("this cache was opened before a fork; open one in each process")
        with self._sending:
            if self.ended.is_set():
                raise UnavailableError(f"the server at {self._address} has gone")
            if pending:
                self._pending[number] = pending
            # The queue has no limit: sending must not block, and a dropped release would leak its chunks.
            sent: list[int] = []
            self._unsent.append((data, sent))
            if len(self._unsent) == 1:
                with suppress(OSError):  # the socket is full, or the server has gone, which the reading thread will see
                    # One call into C both sends and notes the count, so no interrupt can come between the two.
                    sent.extend(map(self.socket.send, [data], [_WITHOUT_WAITING]))
                if sent == [len(data)]:
                    self._unsent.popleft()
                    return
            self._wake_sender.put(True)

    def _send_backlog(self) -> None:
        while self._wake_sender.get():
            while message := self._oldest_unsent():
                data, sent = message
                try:
                    self.socket.sendall(memoryview(data)[sum(sent) :], socket.MSG_NOSIGNAL)
                except OSError:  # no later message may follow half of this one
                    with suppress(OSError):
                        self.socket.shutdown(socket.SHUT_RD)
                    return
                with self._sending:
                    self._unsent.popleft()

    def _oldest_unsent(self) -> tuple[bytes, list[int]] | None:
        with self._sending:  # the lock is held during a message's first try
            return self._unsent[0] if self._unsent else None

    def _receive(self) -> None:
        with self._faults.contained("reading the server's replies"):
            self._read_until_the_end()
        with self._sending:
            self.ended.set()
        while self._pending:
            self._deliver(self._pending.popitem()[1], UnavailableError(f"the server at {self._address} has gone"))

    def _read_until_the_end(self) -> None:
        room, messages, next_check = memoryview(bytearray(READ_BYTES)), MessageBuffer(), 0.0
        while True:
            try:
                if not (count := self.socket.recv_into(room)):
                    return
                messages.add(room[:count])
                self._silent_since = None
            except BlockingIOError:  # a tick has passed
                pass
            except ConnectionError:
                return
            while (message := messages.take()) is not None:
                with self._faults.contained("handling the server's reply"):
                    self._handle(protocol.decode(message, protocol.WireReply))
            if (now := time.monotonic()) >= next_check:
                self._check_deadlines(now)
                if self._unsent:
                    self._wake_sender.put(True)
                self._set_tick(_TICK_SECONDS if self._pending or self._unsent else _IDLE_TICK_SECONDS)
                next_check = now + _TICK_SECONDS

    def _set_tick(self, seconds: float) -> None:
        """Sets how long a read waits for the server. Each wake-up costs CPU time, also in an idle engine."""
        if seconds != self._tick_seconds:
            self._tick_seconds = seconds
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(seconds * 1e6)))

    def _handle(self, reply: protocol.WireReply) -> None:
        if reply.id == protocol.NO_ID:
            if error := reply.exception():
                raise error
            if push := protocol.decode_push(reply.result):
                self._on_push(self, push)
            return
        if (pending := self._pending.pop(reply.id, None)) is None:
            return
        try:
            answer = reply.exception() or protocol.decode_answer(reply.result, pending.call.answer)
        except ProtocolError as malformed:
            answer = malformed
        if pending.on_answer:
            self._deliver(pending, answer)
        elif isinstance(pending.call, calls.OwnerCall) and (ticket := getattr(answer, "ticket", None)):
            self.start(calls.Release(pending.call.owner, ticket))

    def _check_deadlines(self, now: float) -> None:
        # A flush or a clear has no deadline, as long as the server answers pings.
        is_hung = self._silent_since is not None and now - self._silent_since >= _GRACE_SECONDS
        needs_ping = False
        for pending in list(self._pending.values()):
            has_no_deadline = pending.deadline == math.inf
            if pending.on_answer and (is_hung if has_no_deadline else now >= pending.deadline):
                # The call stays pending, so that the ticket in a late answer is released.
                self._silent_since = self._silent_since or now
                self._deliver(pending, UnavailableError(f"the server at {self._address} did not answer in time"))
                # One slow answer is no reason to give up a server that answers others.
                needs_ping = needs_ping or not isinstance(pending.call, protocol.Ping)
            elif pending.on_answer and has_no_deadline and now - self._pinged_at >= _PING_SECONDS:
                needs_ping = True
        if needs_ping:
            self._pinged_at = now
            self.start(protocol.Ping(), lambda _: None)

    def _deliver(self, pending: _Pending, answer: Any) -> None:
        on_answer, pending.on_answer = pending.on_answer, None
        if on_answer:
            with self._faults.contained("handling the server's reply"):
                on_answer(answer)


def _receive_hello(connection: socket.socket, cleanup: ExitStack) -> tuple[protocol.Hello, list[int]]:
    greeting, descriptors, flags, _ = socket.recv_fds(connection, 65536, _MAX_DESCRIPTORS)
    for descriptor in descriptors:
        cleanup.callback(os.close, descriptor)
        forks.close_in_children(descriptor)
        cleanup.callback(forks.forget, descriptor)
    if flags & socket.MSG_CTRUNC:  # the kernel had no room for the pool's descriptors
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    if not greeting:
        raise ConnectionResetError("it hung up; it is shutting down, or has too many clients")
    return protocol.decode_message(greeting, protocol.Hello), descriptors


def _seconds_for(call: calls.Call) -> float:
    if isinstance(call, _AWAITED_BY_AN_ENGINE):
        return call.seconds + _GRACE_SECONDS
    if isinstance(call, _WITHOUT_A_DEADLINE):
        return math.inf
    return _ANSWER_SECONDS + (getattr(call, "seconds", None) or 0)
