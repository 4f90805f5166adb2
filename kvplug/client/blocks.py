"""Checks a caller's block ids, and picks those that each chunk is copied from or to."""

import operator
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any, TypeAlias

from kvplug._native import SKIP_BLOCK
from kvplug.client.paged import PagedKV
from kvplug.core.errors import InputError, as_int, checked_int, checked_str
from kvplug.core.keys import as_list
from kvplug.core.ranges import MAX_BLOCKS, Ranges, to_ranges

Blocks: TypeAlias = Iterable[Any] | Mapping[str, Iterable[Any]]
"""A prompt's block ids from its first token on, with None for an absent block.

With several groups, it is a mapping from each group's name to such a list.
"""

ChunkBlocks: TypeAlias = dict[int, list[int]]
"""Maps a chunk's position in the prompt to the ids of its blocks in one group."""

_CLOBBERS = "a load would overwrite it"


class BlockTable:
    """One group's block ids for one prompt, checked against the size of the engine's memory."""

    def __init__(self, group: str, kv: PagedKV, ids: Iterable[Any], chunk_tokens: int, tokens: int) -> None:
        self._group = group
        self._layout = kv.layout
        self._chunk_tokens = chunk_tokens
        self.engine_end = 0
        """Where the tail ends, if one is loaded too. The engine has blocks only for the window before that token."""
        self.group_start = 0
        """The request needs none of this group's KV before this token."""
        # The list may be longer than `tokens` need, and a `range` can be longer than memory.
        most = max(tokens // self._layout.block_size, kv.block_count) + 1
        # A range's ids are distinct, so one of the first `block_count + 1` is out of range.
        if isinstance(ids, range) and ids[kv.block_count :]:
            self._checked(list(ids[: kv.block_count + 1]), kv.block_count)
        self._ids = self._checked(as_list(f"the blocks of group {group!r}", ids, most), kv.block_count)

    def listed(self) -> list[int | None]:
        return [None if block == SKIP_BLOCK else block for block in self._ids]

    def to_store(self, start: int, end: int) -> ChunkBlocks:
        """Returns the chunks that overlap the tokens [start, end), except those with an absent block."""
        self._require(end // self._layout.block_size, f"{end} tokens")
        positions = range(start // self._chunk_tokens, end // self._chunk_tokens)
        chunks = self._by_chunk(self._ids, positions)
        if self._layout.kind == "full":
            self._refuse_absent(
                positions.start * self._chunk_tokens // self._layout.block_size, end // self._layout.block_size
            )
        chunks = {chunk: ids for chunk, ids in chunks.items() if SKIP_BLOCK not in ids}
        if self._layout.kind != "full":
            # An engine's null block, or its one slot for a request's state, would be cached as other tokens' KV.
            self._refuse_repeats([block for ids in chunks.values() for block in ids], [], "give None for absent blocks")
        return chunks

    def to_load(self, start: int, end: int) -> ChunkBlocks:
        """Returns the blocks that an engine with `start` tokens needs in order to have `end`.

        All other blocks are skipped, since other requests may share them.
        """
        size, start = self._layout.block_size, max(start, self.group_start)
        stop = end // size
        first = min(self._layout.first_needed_token(start, max(end, self.engine_end)) // size, stop)
        self._require(stop, f"{end} tokens")
        self._refuse_absent(first, stop)
        self._refuse_repeats(self._ids[first:stop], self._ids[:first], _CLOBBERS)
        ids = [SKIP_BLOCK] * first + self._ids[first:stop] + [SKIP_BLOCK] * (-end % self._chunk_tokens // size)
        return self._by_chunk(ids, self._layout.needed_chunks(start, end, self._chunk_tokens))

    def for_keys(self, count: int, loading: bool) -> ChunkBlocks:
        """Returns the blocks for `put` and `get`. The list has one chunk's blocks for each of `count` keys in turn."""
        width = self._layout.blocks_per_chunk(self._chunk_tokens)
        self._require(count * width, f"{count} keys")
        if len(self._ids) > count * width:
            raise InputError(f"too many blocks in group {self._group!r}: {count} keys take {width} each, and no more")
        self._refuse_absent(0, count * width)
        if loading:
            self._refuse_repeats(self._ids, [], _CLOBBERS)
        return {chunk: self._ids[chunk * width : (chunk + 1) * width] for chunk in range(count)}

    def _by_chunk(self, ids: list[int], chunks: range) -> ChunkBlocks:
        step, width = self._chunk_tokens // self._layout.block_size, self._layout.blocks_per_chunk(self._chunk_tokens)
        return {chunk: ids[(chunk + 1) * step - width : (chunk + 1) * step] for chunk in chunks}

    def _checked(self, ids: list[Any], block_count: int) -> list[int]:
        # A connector's job has None for all the blocks before its start, so that case is made fast.
        skipped = len(list(takewhile(partial(operator.is_, None), ids)))
        rest = ids[skipped:]
        if set(map(type, rest)) == {int} and min(rest) >= 0 and max(rest) < block_count:
            return [SKIP_BLOCK] * skipped + rest
        return [self._checked_id(position, block, block_count) for position, block in enumerate(ids)]

    def _checked_id(self, position: int, block: Any, block_count: int) -> int:
        if block is None:
            return SKIP_BLOCK
        where = f"at position {position} of group {self._group!r}"
        if (number := as_int(block)) is None:
            raise InputError(f"block id {block!r} {where} is not an integer")
        if not 0 <= number < block_count:
            raise InputError(f"block id {number} {where} is out of range: there are {block_count} blocks")
        return number

    def _require(self, count: int, purpose: str) -> None:
        if len(self._ids) < count:
            raise InputError(f"too few blocks in group {self._group!r}: {purpose} need {count}, not {len(self._ids)}")

    def _refuse_absent(self, first: int, stop: int) -> None:
        if SKIP_BLOCK in self._ids[first:stop]:
            position = self._ids.index(SKIP_BLOCK, first)
            raise InputError(f"the block at position {position} of group {self._group!r} is None, but is needed")

    def _refuse_repeats(self, written: list[int], kept: list[int], reason: str) -> None:
        if len(distinct := set(written)) == len(written) and distinct.isdisjoint(kept):
            return
        seen = set(kept)
        for block in written:
            if block in seen:
                raise InputError(f"block id {block} appears twice in group {self._group!r}: {reason}")
            seen.add(block)


def block_tables(
    groups: Mapping[str, PagedKV], blocks: Blocks, chunk_tokens: int, tokens: int
) -> dict[str, BlockTable]:
    if not isinstance(blocks, Mapping):
        if len(groups) > 1:
            raise InputError(f"blocks must be a mapping with a list for each of the groups {sorted(groups)}")
        blocks = dict.fromkeys(groups, blocks)
    if blocks.keys() != groups.keys():
        raise InputError(f"blocks are given for the groups {list(blocks)}, but the model has {list(groups)}")
    return {group: BlockTable(group, kv, blocks[group], chunk_tokens, tokens) for group, kv in groups.items()}


def as_ranges(blocks: Blocks) -> Ranges | dict[str, Ranges]:
    """Packs block lists for another process, which will check them against its own memory."""

    def ranges(ids: Iterable[Any]) -> Ranges:
        is_huge = isinstance(ids, range) and bool(ids[MAX_BLOCKS:])
        if is_huge or len(listed := as_list("blocks", ids, MAX_BLOCKS + 1)) > MAX_BLOCKS:
            raise InputError(f"a block list may have at most {MAX_BLOCKS} blocks")
        return to_ranges(block if block is None else checked_int("a block id", block, 0) for block in listed)

    if isinstance(blocks, Mapping):
        return {checked_str("a group's name", group): ranges(ids) for group, ids in blocks.items()}
    return ranges(blocks)
