"""The server's end of one client's socket. Nothing here blocks."""

import select
import socket
import struct

from kvplug.server.framing import READ_BYTES, MessageBuffer, framed

# Beyond this, replies are dropped. Hanging up instead would end the leases of a client that may still be copying.
_MAX_UNSENT_BYTES = 256 * 1024**2
_READ_BUFFER = memoryview(bytearray(READ_BYTES))  # shared, since one thread serves all clients
_CREDENTIALS = struct.Struct("iII")


def process_of(connection: socket.socket) -> int:
    """Returns the id of the process at the other end, or 0 if that process is in another container's PID namespace."""
    return int(_CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[0])


class Stream:
    def __init__(self, connection: socket.socket, poller: select.epoll, to_flush: set["Stream"]) -> None:
        """The stream adds itself to `to_flush` when it has something to send."""
        self.messages, self.process = MessageBuffer(), process_of(connection)
        self._socket, self._poller, self._to_flush = connection, poller, to_flush
        self._unsent = bytearray()
        self._waits_for_room = self._is_closed = False
        connection.setblocking(False)
        poller.register(connection, select.EPOLLIN)

    def receive(self) -> bool:
        """Adds what has arrived to `messages`. False if the client has closed its end, or died."""
        try:
            count = self._socket.recv_into(_READ_BUFFER)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        self.messages.add(_READ_BUFFER[:count])
        return count > 0

    def send(self, message: bytes) -> None:
        """Queues a message for the next `flush`, so that several replies can share one system call."""
        if len(self._unsent) < _MAX_UNSENT_BYTES and not self._is_closed:
            self._unsent += framed(message)
            self._to_flush.add(self)

    def flush(self) -> None:
        """Sends what the socket has room for. The poller reports when it has room for the rest."""
        self._to_flush.discard(self)
        if not self._unsent:
            return
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except ConnectionError:
            self._unsent.clear()
        except OSError:  # the socket is full, or the kernel is short of memory
            pass
        if self._waits_for_room != bool(self._unsent):
            self._waits_for_room = bool(self._unsent)
            self._poller.modify(self._socket, select.EPOLLIN | (select.EPOLLOUT if self._unsent else 0))

    def close(self) -> None:
        self.flush()
        self._is_closed = True
        self._unsent.clear()
        self._poller.unregister(self._socket)
        self._socket.close()
