"""A ZeroMQ socket at the server's address, for programs that want its status and not its pool."""

import os
import socket
import threading
from collections.abc import Callable

import zmq

from kvplug.core import calls
from kvplug.core.errors import KVPlugError, ProtocolError
from kvplug.core.faults import Faults
from kvplug.core.status import Status
from kvplug.server import protocol
from kvplug.server.address import Address
from kvplug.server.framing import check_size
from kvplug.server.visitors import Refusals

# ZeroMQ must hold a whole message before it can be answered. Beyond this it drops the connection instead.
_MAX_BUFFERED_BYTES = 2**31


class Probes:
    """Answers `Ping` and `GetStatus` on a thread of its own, and every other message with an error."""

    def __init__(
        self,
        address: Address,
        listener: socket.socket,
        status: Callable[[], Status],
        faults: Faults,
        refusals: Refusals,
    ) -> None:
        self._status, self._faults, self._refusals = status, faults, refusals
        self._context = zmq.Context()
        self._router = self._context.socket(zmq.ROUTER)
        self._router.setsockopt(zmq.MAXMSGSIZE, _MAX_BUFFERED_BYTES)
        self._router.setsockopt(zmq.LINGER, 0)
        # ZeroMQ is given our socket. Its own would be open to other users for a moment, and would replace any file.
        self._router.setsockopt(zmq.USE_FD, os.dup(listener.fileno()))
        self._router.bind(str(address))
        threading.Thread(target=self._serve, name="kvplug probes", daemon=True).start()

    def close(self) -> None:
        self._context.term()

    def _serve(self) -> None:
        with self._router:
            try:
                while True:
                    sender, *frames = self._router.recv_multipart()
                    # A REQ socket puts an empty frame first, and expects it back.
                    route = [sender, frames.pop(0)] if len(frames) > 1 and not frames[0] else [sender]
                    self._router.send_multipart([*route, self._reply_to(frames)])
            except zmq.ContextTerminated:
                return

    def _reply_to(self, frames: list[bytes]) -> bytes:
        try:
            if len(frames) != 1:
                raise ProtocolError(f"a message has one frame, not {len(frames)}")
            check_size(len(frames[0]))
            request = protocol.decode_message(frames[0], protocol.WireRequest)
            if not isinstance(request.call, protocol.Ping | calls.GetStatus):
                raise ProtocolError("this socket answers only `ping` and `getstatus`; other calls go to PATH.fd")
            status = self._status()
            return protocol.encode_reply(request.id, status if isinstance(request.call, calls.GetStatus) else None)
        except KVPlugError as error:
            if isinstance(error, ProtocolError):
                self._faults.record("decoding a message", error)
            if isinstance(error, protocol.VersionError):
                self._refusals.record(0, str(error))
            return protocol.encode_reply(protocol.id_of(frames[0]), error)
