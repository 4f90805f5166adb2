"""How a chunk is kept in a backing tier: a header of 4 KiB, then the payload. docs/format.md specifies it."""

import struct

from kvplug._native import checksum
from kvplug.core.errors import KVPlugError
from kvplug.core.tiers import Buffers

HEADER_BYTES = 4096
FORMAT_VERSION = 1

_MAGIC = b"kvplug\r\n"
_NO_CODEC = b"none".ljust(16, b"\0")
# Magic, version, key, codec, the chunk's length, the payload's length, the payload's checksum.
_FIELDS = struct.Struct("<8sQ56s16sQQQ")
_HEADER_CHECKSUM = slice(HEADER_BYTES - 8, HEADER_BYTES)


class DamagedError(KVPlugError):
    """What a tier returned is not the chunk that was asked for."""


def seal(header: memoryview, key: bytes, chunk: Buffers) -> None:
    """Fill in the header that goes before `chunk`."""
    length = sum(map(len, chunk))
    fields = _FIELDS.pack(_MAGIC, FORMAT_VERSION, key, _NO_CODEC, length, length, checksum(chunk))
    header[:] = fields.ljust(HEADER_BYTES, b"\0")
    header[_HEADER_CHECKSUM] = _header_checksum(header)


def verify(header: memoryview, key: bytes, chunk: Buffers, bytes_read: int) -> None:
    """Raises unless a read into `header` and `chunk` brought this key's chunk, whole. Stored lengths size nothing."""
    magic, version, stored_key, codec, chunk_bytes, payload_bytes, expected = _FIELDS.unpack_from(header)
    length = sum(map(len, chunk))
    if bytes_read < HEADER_BYTES or magic != _MAGIC:
        raise DamagedError("it has no kvplug header")
    if version != FORMAT_VERSION:
        raise DamagedError(f"it has format version {version}, not {FORMAT_VERSION}")
    if header[_HEADER_CHECKSUM] != _header_checksum(header):
        raise DamagedError("its header is damaged")
    if stored_key != key:
        raise DamagedError("it is another key's chunk")
    if codec != _NO_CODEC:
        raise DamagedError(f"its codec {codec.rstrip(bytes(1))!r} is unknown")
    if not chunk_bytes == payload_bytes == bytes_read - HEADER_BYTES == length:
        raise DamagedError(f"it has {bytes_read - HEADER_BYTES} bytes and claims {chunk_bytes}, of {length} expected")
    if checksum(chunk) != expected:
        raise DamagedError("its payload is damaged")


def _header_checksum(header: memoryview) -> bytes:
    return checksum([header[: _HEADER_CHECKSUM.start]]).to_bytes(8, "little")
