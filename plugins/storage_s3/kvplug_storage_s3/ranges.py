"""Reads a large object as several ranges at once, since one connection to S3 is slow."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

import kvplug

_MIN_RANGE_BYTES = 8 * 1024**2
_HEADER_BYTES = 4096
_PIECE_BYTES = 256 * 1024  # small enough to be copied out of the processor's cache


class Range(NamedTuple):
    start: int | None
    """None for the whole object."""
    into: kvplug.Buffers


class Received(NamedTuple):
    length: int
    object_bytes: int | None = None
    """None if the range begins after the object's end, as it may for a compressed chunk."""
    version: str | None = None


def split(into: kvplug.Buffers, max_ranges: int) -> list[Range]:
    room = sum(map(len, into))
    if (count := min(room // _MIN_RANGE_BYTES, max_ranges)) < 2:
        # For a header alone, the store must not send the whole chunk.
        return [Range(0 if 0 < room <= _HEADER_BYTES else None, into)]
    bounds = [room * number // count for number in range(count + 1)]
    return [Range(start, _slice(into, start, end)) for start, end in pairwise(bounds)]


def fetch(store: S3Store, name: str, wanted: Range) -> Received | None:
    """None if there is no such object."""
    try:
        if wanted.start is None:
            found = obstore.get(store, name)
        else:
            found = obstore.get(
                store, name, options={"range": (wanted.start, wanted.start + sum(map(len, wanted.into)))}
            )
    except FileNotFoundError:
        return None
    except BaseError as error:
        if "416 Range Not Satisfiable" not in str(error):
            raise
        return Received(0)
    meta = found.meta
    room, length = [buffer for buffer in reversed(wanted.into) if buffer], 0
    for arrived in found.stream(_PIECE_BYTES):
        piece = memoryview(arrived)
        while piece and room:
            count = min(len(piece), len(buffer := room.pop()))
            buffer[:count], piece, length = piece[:count], piece[count:], length + count
            if count < len(buffer):
                room.append(buffer[count:])
        if piece:
            break
    return Received(length, meta["size"], meta["e_tag"])


def total_length(ranges: Sequence[Received | None], into: kvplug.Buffers) -> int | None:
    """The bytes read in all, or None unless every range arrived and all came from the same version of the object.

    Another machine may replace the object between two requests.
    """
    objects = {(each.object_bytes, each.version) for each in ranges if each and each.object_bytes is not None}
    if len(objects) > 1:
        return None
    if not objects:
        return 0 if all(ranges) else None
    length = sum(each.length for each in ranges if each)
    return length if length == min(objects.pop()[0], sum(map(len, into))) else None


def _slice(buffers: kvplug.Buffers, start: int, end: int) -> list[memoryview]:
    pieces = []
    for buffer in buffers:
        if start < len(buffer) and end > 0:
            pieces.append(buffer[max(start, 0) : end])
        start, end = start - len(buffer), end - len(buffer)
    return pieces
