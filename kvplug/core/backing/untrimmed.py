"""Finds a trimmed window's chunks also under the keys that they have when they are stored whole.

So what was stored before a group was trimmed still hits. Only trimmed chunks are written.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kvplug.core.backing.scratch import new_pages
from kvplug.core.backing.sealed import ReadResult, SealedTier
from kvplug.core.envelope import Header
from kvplug.core.keys import NAMESPACE_BYTES
from kvplug.core.registry import Shard
from kvplug.core.tiers import Buffers


class Wanted(NamedTuple):
    key: bytes
    shard: Shard
    buffers: Buffers


def contains(
    ask_tier: Callable[[Sequence[bytes]], list[bool]], keys: Sequence[bytes], untrimmed_namespaces: dict[bytes, bytes]
) -> list[bool]:
    """Asks for each key, and then for the untrimmed form of each absent one.

    `untrimmed_namespaces` maps each trimmed shard's namespace to its untrimmed one.
    """
    flags = ask_tier(keys)
    others = {
        at: whole + key[NAMESPACE_BYTES:]
        for at, key in enumerate(keys if untrimmed_namespaces else ())
        if not flags[at] and (whole := untrimmed_namespaces.get(key[:NAMESPACE_BYTES]))
    }
    for at, flag in zip(others, ask_tier(list(others.values())) if others else (), strict=True):
        flags[at] = flag
    return flags


def read(tier: SealedTier, wanted: Sequence[Wanted], tenant: str) -> list[ReadResult]:
    results = tier.read([each.key for each in wanted], [each.buffers for each in wanted], tenant)
    for at, (key, shard, buffers) in enumerate(wanted):
        if results[at] is None and (whole := shard.untrimmed):
            chunk = new_pages(whole.blocks * shard.layout.block_bytes)
            results[at] = tier.read([whole.namespace + key[NAMESPACE_BYTES:]], [[chunk]], tenant)[0]
            if isinstance(results[at], Header):
                _fill(buffers, b"".join(_last_blocks(chunk, shard, whole.blocks)))
    return results


def _last_blocks(chunk: memoryview, shard: Shard, blocks: int) -> Iterator[memoryview]:
    """A chunk's bytes are ordered region by region, and within a region block by block."""
    kept, end = shard.chunk_bytes // shard.layout.block_bytes, 0
    for size in shard.layout.trimmed_regions:
        end += blocks * size
        yield chunk[end - kept * size : end]


def _fill(buffers: Buffers, data: bytes) -> None:
    start = 0
    for buffer in buffers:
        buffer[:] = data[start : start + len(buffer)]
        start += len(buffer)
