"""Frames messages on a stream socket. Each message is preceded by its length, in four little-endian bytes."""

import struct

from kvplug.core.errors import ProtocolError

MAX_MESSAGE_BYTES = 64 * 1024**2
"""A lookup of 10M tokens in chunks of 16 takes about 21 MB."""
READ_BYTES = 256 * 1024
"""The most that a reader takes from its socket at a time."""

_LENGTH = struct.Struct("<I")


def framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


def check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {size} bytes is past the limit of {MAX_MESSAGE_BYTES}")


class MessageBuffer:
    """Collects the bytes that a socket receives, and splits them into messages."""

    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, data: bytes | memoryview) -> None:
        self._data += data

    def take(self) -> bytearray | None:
        """Returns the next message, or None until all of it has come. Raises ProtocolError if it is too long."""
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
