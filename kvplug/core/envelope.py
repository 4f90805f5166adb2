"""How a chunk is kept in a backing tier: a header of 4 KiB, then the payload. docs/format.md specifies it."""

import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from kvplug._native import checksum
from kvplug.core.errors import KVPlugError
from kvplug.core.keys import LABEL_BYTES
from kvplug.core.tiers import Buffers, Codec

HEADER_BYTES = 4096
FORMAT_VERSION = 2
NO_CODEC = "none"
CODEC_NAME_BYTES = 16
KEY_ID_BYTES, NONCE_BYTES, TAG_BYTES = 8, 32, 16

_MAGIC = b"kvplug\r\n"
# Magic, version, key, codec, the chunk's length, the payload's length, the payload's checksum.
_FIELDS = struct.Struct(f"<8sQ56s{CODEC_NAME_BYTES}sQQQ")
# Since format 2: the time, the tenant's label, the model's name and revision, and the three fields of encryption.
_NEW_FIELDS = struct.Struct(f"<Q{LABEL_BYTES}s1024s256s{KEY_ID_BYTES}s{NONCE_BYTES}s{TAG_BYTES}s")
_HEADER_CHECKSUM = slice(HEADER_BYTES - 8, HEADER_BYTES)

AUTHENTICATED = slice(0, _FIELDS.size + _NEW_FIELDS.size - TAG_BYTES)
"""The part of the header that an encrypted chunk's tag authenticates: every field before the tag."""


class DamagedError(KVPlugError):
    """What a tier returned is not the chunk that was asked for."""


class UnknownFormatError(DamagedError):
    """The chunk may be intact, but this installation cannot read it. Such a chunk is never deleted as damaged."""


class WrongKeyError(UnknownFormatError):
    """The chunk is encrypted with a key that this tier was not given."""


class ExpiredError(DamagedError):
    """The chunk is older than `max_age_seconds`."""


class Origin(NamedTuple):
    """When, for whom and by which model a chunk was computed. Format 1 records none of this."""

    stored_at: float = 0
    """In seconds since 1970, or 0 if that is not known."""
    tenant: str = ""
    model: str = ""
    revision: str = ""


class Encrypted(NamedTuple):
    key_id: bytes
    nonce: bytes
    tag: bytes = b""


class Header(NamedTuple):
    codec: str
    chunk_bytes: int
    payload_bytes: int
    checksum: int
    origin: Origin = Origin()
    encrypted: Encrypted | None = None


def has_expired(stored_at: float, max_age_seconds: float | None) -> bool:
    """A chunk also counts as expired if it has no time, or one so far ahead that its writer's clock was wrong."""
    return max_age_seconds is not None and (not stored_at or abs(time.time() - stored_at) >= max_age_seconds)


def check_age(found: Header, max_age_seconds: float | None) -> None:
    if has_expired(found.origin.stored_at, max_age_seconds):
        raise ExpiredError("it has expired")


def seal(header: memoryview, key: bytes, payload: Buffers, codec: str, chunk_bytes: int, origin: Origin) -> None:
    """Fill in the header that goes before `payload`."""
    write_header(header, key, Header(codec, chunk_bytes, sum(map(len, payload)), checksum(payload), origin))


def write_header(header: memoryview, key: bytes, fields: Header) -> None:
    stored_at, tenant, model, revision = fields.origin
    packed = _FIELDS.pack(_MAGIC, FORMAT_VERSION, key, fields.codec.encode(), *fields[1:4]) + _NEW_FIELDS.pack(
        round(stored_at * 1e6),
        bytes.fromhex(tenant),
        model.encode(),
        revision.encode(),
        *(fields.encrypted or (b"", b"", b"")),
    )
    header[:] = packed.ljust(HEADER_BYTES, b"\0")
    header[_HEADER_CHECKSUM] = _header_checksum(header)


def read_header(header: memoryview, key: bytes, bytes_read: int) -> Header:
    magic, version, stored_key, codec, chunk_bytes, payload_bytes, payload_checksum = _FIELDS.unpack_from(header)
    if bytes_read < HEADER_BYTES or magic != _MAGIC:
        raise DamagedError("it has no kvplug header")
    if header[_HEADER_CHECKSUM] != _header_checksum(header):
        raise DamagedError("its header is damaged")
    if not 1 <= version <= FORMAT_VERSION:
        raise UnknownFormatError(f"it has format version {version}, not {FORMAT_VERSION}")
    if stored_key != key:
        raise DamagedError("it is another key's chunk")
    # Format 1 has zeros here.
    microseconds, label, model, revision, key_id, nonce, tag = _NEW_FIELDS.unpack_from(header, _FIELDS.size)
    origin = Origin(microseconds / 1e6, label.hex() if any(label) else "", _text(model), _text(revision))
    encrypted = Encrypted(key_id, nonce, tag) if any(key_id) else None
    return Header(_text(codec), chunk_bytes, payload_bytes, payload_checksum, origin, encrypted)


def checked_header(header: memoryview, key: bytes, bytes_read: int, length: int) -> Header:
    """Reads a header, and checks its lengths against the expected `length` of the chunk and against `bytes_read`."""
    found, arrived = read_header(header, key, bytes_read), bytes_read - HEADER_BYTES
    if found.chunk_bytes != length:
        raise DamagedError(f"it claims {found.chunk_bytes} bytes, of {length} expected")
    if found.payload_bytes != arrived or arrived > length or (found.codec == NO_CODEC and arrived != length):
        raise DamagedError(f"its payload has {arrived} bytes and claims {found.payload_bytes}")
    return found


def check_not_encrypted(found: Header) -> None:
    if found.encrypted:
        raise WrongKeyError("it is encrypted, and this tier has no `encryption_key_env`")


def unseal(
    found: Header, chunk: Buffers, decoder: Callable[[str], Codec], scratch: Callable[[int], memoryview]
) -> None:
    """Verifies the unencrypted payload that was read into `chunk`, and decodes it in place, or raises DamagedError.

    `found` comes from `checked_header`.
    """
    payload = chunk
    if found.codec != NO_CODEC:
        # The decoded chunk will overwrite the payload, so the payload is copied out first.
        encoded, at = scratch(found.payload_bytes), 0
        for piece in chunk:
            taken = piece[: found.payload_bytes - at]
            encoded[at : at + len(taken)], at = taken, at + len(taken)
        payload = [encoded]
    if checksum(payload) != found.checksum:
        raise DamagedError("its payload is damaged")
    if found.codec != NO_CODEC:
        decode(decoder, found.codec, payload[0], chunk)


def decode(decoder: Callable[[str], Codec], name: str, encoded: memoryview, chunk: Buffers) -> None:
    codec = decoder(name)
    try:
        codec.decode(encoded.toreadonly(), chunk)
    except Exception as error:  # noqa: BLE001 (a plugin's code)
        raise DamagedError(f"codec {name!r} cannot decode it: {error}") from None


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")


def _header_checksum(header: memoryview) -> bytes:
    return checksum([header[: _HEADER_CHECKSUM.start]]).to_bytes(8, "little")
