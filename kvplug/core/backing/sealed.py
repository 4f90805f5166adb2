"""Wraps a tier, to seal chunks as they are written and to verify them as they are read.

Sealing encodes a chunk, perhaps encrypts it, and puts a header with a checksum before it. This code runs on the tier's
threads.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from kvplug.core import envelope
from kvplug.core.backing.names import Names
from kvplug.core.backing.scratch import Scratch, ScratchLender, new_pages
from kvplug.core.envelope import HEADER_BYTES, NO_CODEC, DamagedError, Header, Origin
from kvplug.core.keys import KEY_BYTES
from kvplug.core.tiers import BackingTier, Buffers, Codec

if TYPE_CHECKING:  # cryptography is slow to import
    from kvplug.core.backing.encryption import Encryption

_LARGEST_CHUNK_BYTES = 4 * 1024**3

ReadResult: TypeAlias = Header | DamagedError | None
"""The header of an intact chunk, or the error that says what is wrong with it, or None if it is absent."""


class EncodingError(Exception):
    """The codec failed, not the tier, so trying again would not help."""


class Outgoing(NamedTuple):
    """A chunk to be written."""

    buffers: Buffers
    dtype: str
    origin: Origin


class SealedTier:
    """A method takes keys and their tenant, or `names`: the keys as the tier stores them, perhaps with a label."""

    def __init__(
        self,
        tier: BackingTier,
        codec_name: str,
        codec: Codec,
        decoder: Callable[[str], Codec],
        *,
        encryption: "Encryption | None" = None,
        max_age_seconds: float | None = None,
        find_unlabelled: bool = True,
        close: Callable[[], None] = lambda: None,
    ) -> None:
        self._close = close
        self.tier, self.names = tier, Names(tier, find_unlabelled)
        self.encryption, self.max_age_seconds = encryption, max_age_seconds
        self._codec_name, self._codec, self._decoder = codec_name, codec, decoder
        self._scratch = ScratchLender()

    def expect_calls(self, at_once: int) -> None:
        """Says how many reads and writes may run at once."""
        self._scratch.keep_at_most(at_once)

    def close(self) -> None:
        """Closing twice is harmless."""
        self._scratch.keep_at_most(0)  # a tier that a reload has replaced may stay referenced for long
        self._close()

    def contains(self, keys: Sequence[bytes], tenant: str = "", *, only_usable: bool = False) -> list[bool]:
        """For each key, whether the tier has it.

        With `only_usable`, expired or wrongly encrypted chunks count as absent.
        """
        flags = self._contains_names(self.names.of(keys, tenant), only_usable)
        if self.names.may_be_unlabelled(tenant) and not all(flags):
            absent = [key for key, flag in zip(keys, flags, strict=True) if not flag]
            unlabelled = set(compress(absent, self._contains_names(absent, only_usable)))
            self.names.remember_unlabelled(unlabelled)
            return [flag or key in unlabelled for key, flag in zip(keys, flags, strict=True)]
        return flags

    def read(self, keys: Sequence[bytes], chunks: Sequence[Buffers], tenant: str = "") -> list[ReadResult]:
        with self._scratch.lend() as scratch:
            results = self._read(self.names.of(keys, tenant), chunks, scratch)
            if self.names.may_be_unlabelled(tenant) and (absent := [at for at, it in enumerate(results) if it is None]):
                again = self._read([keys[at] for at in absent], [chunks[at] for at in absent], scratch)
                for at, result in zip(absent, again, strict=True):
                    results[at] = result
        return results

    def read_headers(self, names: Sequence[bytes]) -> list[ReadResult]:
        """Reads only the headers. It checks that each is intact and belongs to its key, but not the payloads."""
        headers, results = _headers(len(names)), list[ReadResult]()
        lengths = _one_answer_per_key(self.tier.read(list(names), [[header] for header in headers]), names)
        for name, header, length in zip(names, headers, lengths, strict=True):
            try:
                results.append(None if length is None else envelope.read_header(header, name[:KEY_BYTES], length))
            except DamagedError as error:
                results.append(error.with_traceback(None))
        return results

    def check(self, name: bytes, *, reencrypt: bool = False) -> ReadResult:
        """Reads and verifies a chunk whose size is not known.

        With `reencrypt`, rewrites it if it has an old encryption key.
        """
        if not isinstance(found := self.read_headers([name])[0], Header):
            return found
        if not 0 < found.chunk_bytes <= _LARGEST_CHUNK_BYTES:
            return DamagedError(f"it claims {found.chunk_bytes} bytes")
        with self._scratch.lend() as scratch:
            result = self._read([name], [[chunk := new_pages(found.chunk_bytes)]], scratch)[0]
            if reencrypt and isinstance(result, Header) and self.has_old_key(result):
                payload = scratch.buffer("decrypted", result.payload_bytes) if result.codec != NO_CODEC else chunk
                value = self._sealed(name, _headers(1)[0], result, [payload], new_pages(len(payload)))
                if not all(self.tier.write([name], [value])):
                    raise OSError("the tier did not take it back with the new encryption key")
        return result

    def has_old_key(self, found: Header) -> bool:
        return bool(self.encryption and found.encrypted and found.encrypted.key_id != self.encryption.current_key_id)

    def write(self, chunks: Mapping[bytes, Outgoing], distrusted: set[bytes]) -> dict[bytes, bool]:
        """Writes the chunks that the tier lacks or cannot serve.

        Returns, for each of those, whether the write worked.
        """
        names = {key: self.names.of([key], chunk.origin.tenant)[0] for key, chunk in chunks.items()}
        present = self._contains_names(list(names.values()), only_usable=True)
        keys = [key for key, found in zip(chunks, present, strict=True) if not found or key in distrusted]
        if not keys:
            return {}
        sizes = [sum(map(len, chunks[key].buffers)) for key in keys]
        with self._scratch.lend() as scratch:
            rooms, values = scratch.buffers("stored", sizes), []
            for key, size, header, room in zip(keys, sizes, _headers(len(keys)), rooms, strict=True):
                room_to_encode = scratch.buffer("decrypted", size) if self.encryption else room
                codec, payload = self._encoded(chunks[key], room_to_encode)
                fields = Header(codec, size, sum(map(len, payload)), 0, chunks[key].origin)
                values.append(self._sealed(key, header, fields, payload, room))
            worked = _one_answer_per_key(self.tier.write([names[key] for key in keys], values), keys)
        results = dict(zip(keys, map(bool, worked), strict=True))
        self.names.forget_unlabelled(filter(results.get, keys))
        return results

    def _contains_names(self, names: list[bytes], only_usable: bool) -> list[bool]:
        flags = [bool(flag) for flag in _one_answer_per_key(self.tier.contains(names), names)]
        if only_usable and (self.encryption or self.max_age_seconds) and any(flags):
            headers = iter(self.read_headers(list(compress(names, flags))))
            return [flag and self._is_usable(next(headers)) for flag in flags]
        return flags

    def _is_usable(self, found: ReadResult) -> bool:
        with suppress(DamagedError):
            if isinstance(found, Header):
                self._check_usable(found)
                return True
        return False

    def _check_usable(self, found: Header) -> None:
        envelope.check_age(found, self.max_age_seconds)
        (self.encryption.check if self.encryption else envelope.check_not_encrypted)(found)

    def _read(self, names: list[bytes], chunks: Sequence[Buffers], scratch: Scratch) -> list[ReadResult]:
        headers, payloads, results = _headers(len(names)), chunks, list[ReadResult]()
        if self.encryption:  # the library cannot decrypt in place
            payloads = [[room] for room in scratch.buffers("stored", [sum(map(len, c)) for c in chunks])]
        lengths = self.tier.read(names, [[header, *payload] for header, payload in zip(headers, payloads, strict=True)])
        for at, length in enumerate(_one_answer_per_key(lengths, names)):
            try:
                if length is None:
                    results.append(None)
                else:
                    results.append(self._open(names[at], headers[at], payloads[at], length, chunks[at], scratch))
            except DamagedError as error:
                results.append(type(error)(*error.args))  # its traceback holds views of the pool
        return results

    def _open(
        self, name: bytes, header: memoryview, payload: Buffers, bytes_read: int, chunk: Buffers, scratch: Scratch
    ) -> Header:
        found = envelope.checked_header(header, name[:KEY_BYTES], operator.index(bytes_read), sum(map(len, chunk)))
        self._check_usable(found)
        if self.encryption is None:
            envelope.unseal(found, chunk, self._decoder, lambda size: scratch.buffer("stored", size))
        elif found.codec == NO_CODEC:
            self.encryption.decrypt(header, found, payload[0], chunk)
        else:
            encoded = scratch.buffer("decrypted", found.payload_bytes)
            self.encryption.decrypt(header, found, payload[0], [encoded])
            envelope.decode(self._decoder, found.codec, encoded, chunk)
        return found

    def _encoded(self, chunk: Outgoing, room: memoryview) -> tuple[str, Buffers]:
        pieces = [piece.toreadonly() for piece in chunk.buffers]
        try:
            length = self._codec.encode(pieces, chunk.dtype, room)
        except Exception as error:
            raise EncodingError(f"codec {self._codec_name!r}: {error}") from error
        if length is not None and 0 < length < len(room):
            return self._codec_name, [room[:length].toreadonly()]
        return NO_CODEC, pieces

    def _sealed(self, name: bytes, header: memoryview, fields: Header, payload: Buffers, room: memoryview) -> Buffers:
        """The value to write. An encrypted payload goes into `room`."""
        if self.encryption is None:
            envelope.seal(header, name[:KEY_BYTES], payload, fields.codec, fields.chunk_bytes, fields.origin)
            return [header.toreadonly(), *payload]
        self.encryption.encrypt(header, name[:KEY_BYTES], fields, payload, room[: fields.payload_bytes])
        return [header.toreadonly(), room[: fields.payload_bytes].toreadonly()]


def _headers(count: int) -> list[memoryview]:
    memory = new_pages(count * HEADER_BYTES)
    return [memory[at : at + HEADER_BYTES] for at in range(0, len(memory), HEADER_BYTES)]


def _one_answer_per_key(answers: Any, keys: Sequence[bytes]) -> list[Any]:
    if len(listed := list(answers)) != len(keys):
        raise ValueError(f"it gave {len(listed)} answers for {len(keys)} keys")
    return listed
