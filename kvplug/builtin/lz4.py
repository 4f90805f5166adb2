"""The `lz4` codec: the float filter, then LZ4. docs/format.md specifies it."""

import struct
from collections.abc import Iterator

import lz4.block

import kvplug
from kvplug._native import filter_floats, filtered_sizes, unfilter_floats

PLUGIN_API = 1

_BLOCK_BYTES = 512 * 1024  # so that a block stays in the processor's cache from one pass to the next
_LENGTH = struct.Struct("<I")


class Lz4(kvplug.Codec):
    def encode(self, chunk: kvplug.Buffers, dtype: str, into: memoryview) -> int | None:
        width, used = _width(dtype), 1
        filtered = memoryview(bytearray(sum(filtered_sizes(min(len(into), _BLOCK_BYTES), width))))
        into[0] = width
        for pieces in _blocks(chunk):
            values = pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))
            rest, exponents = filtered_sizes(len(values), width)
            filter_floats(values, width, filtered[: rest + exponents])
            for part in filtered[:rest], filtered[rest : rest + exponents]:
                packed = lz4.block.compress(part, store_size=False)
                kept = packed if len(packed) < len(part) else part
                if (end := used + _LENGTH.size + len(kept)) >= len(into):
                    return None
                _LENGTH.pack_into(into, used, len(kept))
                into[end - len(kept) : end], used = kept, end
        return used

    def decode(self, encoded: memoryview, into: kvplug.Buffers) -> None:
        width, used = encoded[0], 1
        for pieces in _blocks(into):
            length, parts = sum(map(len, pieces)), []
            for size in filtered_sizes(length, width):
                start = used + _LENGTH.size
                used = start + _LENGTH.unpack_from(encoded, used)[0]
                kept = encoded[start:used]
                parts.append(kept if len(kept) == size else lz4.block.decompress(kept, uncompressed_size=size))
            values = pieces[0] if len(pieces) == 1 else memoryview(bytearray(length))
            unfilter_floats(parts[0], parts[1], width, values)
            for piece in pieces if len(pieces) > 1 else ():
                piece[:], values = values[: len(piece)], values[len(piece) :]
        if used != len(encoded):
            raise ValueError(f"its parts take {used} bytes of {len(encoded)}")


def _width(dtype: str) -> int:
    """The bytes in one value. Engines keep fp8 in uint8, and 16-bit or 32-bit states in int8.

    A wrong guess only makes the compression worse.
    """
    return 4 if dtype == "float32" else 1 if dtype == "uint8" or dtype.startswith("float8") else 2


def _blocks(buffers: kvplug.Buffers) -> Iterator[list[memoryview]]:
    block, room = [], _BLOCK_BYTES
    for buffer in buffers:
        while buffer:
            block.append(buffer[:room])
            buffer, room = buffer[room:], room - len(block[-1])
            if not room:
                yield block
                block, room = [], _BLOCK_BYTES
    if block:
        yield block


@kvplug.hookimpl
def kvplug_codecs() -> list[kvplug.Provider[kvplug.Codec]]:
    return [kvplug.Provider("lz4", lambda _: Lz4())]
