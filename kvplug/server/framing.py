"""Messages on a stream socket. Each follows its length, in four little-endian bytes."""

import struct

from kvplug.core.errors import ProtocolError

MOST_MESSAGE_BYTES = 64 * 1024**2
"""A lookup of 10M tokens in chunks of 16 takes about 21 MB."""
READ_BYTES = 256 * 1024
"""What a reader asks of its socket at a time."""

_LENGTH = struct.Struct("<I")


def framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def check_size(size: int) -> None:
    if size > MOST_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {size} bytes is past the limit of {MOST_MESSAGE_BYTES}")


class MessageBuffer:
    """Takes what a socket has received, and gives whole messages."""

    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, data: bytes | memoryview) -> None:
        self._data += data

    def take(self) -> bytearray | None:
        """None until the next message is whole. Raises ProtocolError if it is too long to wait for."""
        data = self._data
        if len(data) < _LENGTH.size:
            return None
        (size,) = _LENGTH.unpack_from(data)
        check_size(size)
        if len(data) < (end := _LENGTH.size + size):
            return None
        message = data[_LENGTH.size : end]
        del data[:end]
        return message
