"""What runs on a tier's threads: its methods, with chunks sealed on the way out and verified on the way in."""

import mmap
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvplug.core.envelope import HEADER_BYTES, NO_CODEC, DamagedError, read_header, seal, unseal
from kvplug.core.tiers import BackingTier, Buffers, Codec

_LARGEST_CHUNK_BYTES = 4 * 1024**3


class EncodingError(Exception):
    """The codec failed, not the tier, so trying again would not help."""


class SealedTier:
    def __init__(self, tier: BackingTier, codec_name: str, codec: Codec, decoder: Callable[[str], Codec]) -> None:
        self.tier = tier
        self._codec_name, self._codec, self._decoder = codec_name, codec, decoder
        self._local = threading.local()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [bool(flag) for flag in _one_each(self.tier.contains(list(keys)), keys)]

    def read(self, keys: Sequence[bytes], chunks: Sequence[Buffers]) -> list[bool | DamagedError]:
        """For each key: True if its chunk arrived, False if it is absent, or what is wrong with it."""
        headers = _headers(len(keys))
        lengths = self.tier.read(list(keys), [[header, *chunk] for header, chunk in zip(headers, chunks, strict=True)])
        results: list[bool | DamagedError] = []
        for key, header, chunk, length in zip(keys, headers, chunks, _one_each(lengths, keys), strict=True):
            try:
                if length is not None:
                    unseal(header, key, chunk, operator.index(length), self._decoder, self._scratch)
                results.append(length is not None)
            except DamagedError as error:
                results.append(type(error)(*error.args))  # its traceback holds views of the pool
        return results

    def check(self, key: bytes) -> bool | DamagedError:
        """As `read`, for a chunk whose model is not known."""
        (header,) = _headers(1)
        if (length := _one_each(self.tier.read([key], [[header]]), [key])[0]) is None:
            return False
        try:
            size = read_header(header, key, length).chunk_bytes
        except DamagedError as error:
            return error
        if not 0 < size <= _LARGEST_CHUNK_BYTES:
            return DamagedError(f"it claims {size} bytes")
        return self.read([key], [[_pages(size)]])[0]

    def write(self, chunks: Mapping[bytes, tuple[Buffers, str]], distrusted: set[bytes]) -> dict[bytes, bool]:
        """Writes the (bytes, dtype) that the tier lacks or holds damaged, and says for each whether that worked."""
        present = self.contains(list(chunks))
        keys = [key for key, found in zip(chunks, present, strict=True) if not found or key in distrusted]
        if not keys:
            return {}
        sizes = [sum(map(len, chunks[key][0])) for key in keys]
        room, values = self._scratch(sum(sizes) + mmap.PAGESIZE * len(keys)), []
        for key, size, header in zip(keys, sizes, _headers(len(keys)), strict=True):
            payload, codec = [piece.toreadonly() for piece in chunks[key][0]], NO_CODEC
            try:
                length = self._codec.encode(payload, chunks[key][1], room[:size])
            except Exception as error:
                raise EncodingError(f"codec {self._codec_name!r}: {error}") from error
            if length is not None and 0 < length < size:
                payload, codec = [room[:length].toreadonly()], self._codec_name
                room = room[length + -length % mmap.PAGESIZE :]
            seal(header, key, payload, codec, size)
            values.append([header.toreadonly(), *payload])
        return dict(zip(keys, map(bool, _one_each(self.tier.write(list(keys), values), keys)), strict=True))

    @staticmethod
    def new_buffer(size: int) -> memoryview:
        return _pages(size)

    def _scratch(self, size: int) -> memoryview:
        """Each thread keeps its own, since fresh pages cost as much as encoding does."""
        if len(getattr(self._local, "memory", b"")) <= size:
            self._local.memory = _pages(size + 1)
        memory: memoryview = self._local.memory
        return memory[:size]


def _pages(size: int) -> memoryview:
    """Aligned, like the pool's chunks, for direct I/O. A page takes memory only once it is written."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))


def _headers(count: int) -> list[memoryview]:
    memory = _pages(count * HEADER_BYTES)
    return [memory[at : at + HEADER_BYTES] for at in range(0, len(memory), HEADER_BYTES)]


def _one_each(answers: Any, keys: Sequence[bytes]) -> list[Any]:
    if len(listed := list(answers)) != len(keys):
        raise ValueError(f"it gave {len(listed)} answers for {len(keys)} keys")
    return listed
