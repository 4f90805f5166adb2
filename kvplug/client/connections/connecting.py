"""Finds a server, and says why if it cannot."""

import errno
import time
from collections.abc import Callable

from kvplug.client.connections.sockets import OnPush, SocketConnection
from kvplug.core.errors import ProtocolError, UnavailableError
from kvplug.core.faults import Faults
from kvplug.server.address import Address

_RETRY_SECONDS = 0.02
_HANDSHAKE_SECONDS = 2.0
_MAX_LATE_STARTS = 2
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


class NoServerError(UnavailableError):
    """Nobody listens at the address."""


def connect(
    address: Address,
    seconds: float,
    faults: Faults,
    on_push: OnPush = lambda *_: None,
    start_server: Callable[[], None] | None = None,
) -> SocketConnection:
    """Waits up to `seconds` for a server to appear."""
    deadline, starts = time.monotonic() + seconds, 0
    while True:
        try:
            return SocketConnection(address, max(deadline - time.monotonic(), _HANDSHAKE_SECONDS), faults, on_push)
        except ProtocolError as error:
            raise ProtocolError(f"cannot use the server at {address}: {error}") from None
        except PermissionError:
            raise UnavailableError(f"this user may not open {address}; see the server's `server_group`") from None
        except OSError as error:
            if error.errno in _OUT_OF_DESCRIPTORS:
                raise UnavailableError(f"cannot connect to {address}: {error.strerror}; see `ulimit -n`") from None
            # A private server is tried after it has started, even if its start has used up the time.
            if time.monotonic() >= deadline and (start_server is None or starts >= _MAX_LATE_STARTS):
                if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                    raise NoServerError(f"no server is running at {address}; run `kvplug serve`") from None
                raise UnavailableError(f"the server at {address} does not answer: {error}") from None
        if start_server:
            start_server()
            starts += 1
        time.sleep(_RETRY_SECONDS)
