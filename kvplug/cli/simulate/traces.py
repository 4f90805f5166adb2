"""Reads a trace in Mooncake's format."""

import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from kvplug.core.errors import InputError
from kvplug.core.sizes import format_size

_MOONCAKES_BLOCK_TOKENS = 512
_MAX_BYTES = 4 * 1024**3
_MAX_LINE_CHARACTERS = 32 * 1024**2


class _Line(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int]
    block_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


@dataclass(frozen=True)
class Trace:
    requests: list[list[int]]
    """Each request's whole blocks. Blocks are numbered from 0 in the order in which they first appear."""
    distinct_blocks: int
    block_tokens: int

    @property
    def blocks(self) -> int:
        return sum(map(len, self.requests))


def read_trace(path: Path, block_tokens: int | None) -> Trace:
    """`block_tokens` applies to lines that give no block size. If it is set, lines with another size are skipped."""
    requests, numbers, sizes = [], dict[int, int](), set()
    decoder = msgspec.json.Decoder(_Line)
    for number, text in _lines(path):
        try:
            line = decoder.decode(text)
            size = line.block_tokens or block_tokens or _MOONCAKES_BLOCK_TOKENS
            if block_tokens not in (None, size):
                continue
            sizes.add(size)
            requests.append(_chained(_whole_blocks(line, size, sizes), numbers))
        except RecursionError:
            raise InputError(f"{path}, line {number}: it is nested too deeply; a request needs two levels") from None
        except (ValueError, msgspec.DecodeError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not requests:
        raise InputError(f"{path} has no requests")
    return Trace(requests, len(numbers), sizes.pop())


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    too_large = InputError(f"{path} is larger than the limit of {format_size(_MAX_BYTES)}; replay a part of it")
    try:
        with path.open("rb") as raw:
            if os.fstat(raw.fileno()).st_size > _MAX_BYTES:
                raise too_large
            # Fields that are not read may be in any encoding.
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "replace")
            characters = 0  # for a pipe, which has no size
            for number, text in enumerate(iter(partial(file.readline, _MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(text) > _MAX_LINE_CHARACTERS:
                    limit = f"{_MAX_LINE_CHARACTERS:,} characters"
                    raise InputError(f"{path}, line {number}: it is longer than the limit of {limit}")
                if (characters := characters + len(text)) > _MAX_BYTES:
                    raise too_large
                # Files that were joined have a byte-order mark where each began.
                if text := text.lstrip("\ufeff").strip():
                    yield number, text
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _chained(ids: list[int], numbers: dict[int, int]) -> list[int]:
    """Numbers each block by its id and its whole prefix, as kvplug's keys do. Some traces' ids cover only the block."""
    chained, previous = [], -1
    for block in ids:
        # One integer takes much less memory than a pair.
        previous = numbers.setdefault((block << 32) + previous + 1, len(numbers))
        chained.append(previous)
    return chained


def _whole_blocks(line: _Line, size: int, sizes: set[int]) -> list[int]:
    whole, ids = line.input_length // size, len(line.hash_ids)
    if len(sizes) > 1:
        raise ValueError(f"its blocks have {size} tokens, unlike those before; choose with --block-tokens")
    if not whole <= ids <= whole + 1:
        raise ValueError(f"{ids} ids do not fit {line.input_length} tokens in blocks of {size}; see --block-tokens")
    return line.hash_ids[:whole]
