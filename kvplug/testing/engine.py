"""An engine whose KV is a known function of prefix, layer, rank and identity, so that every byte can be checked."""

import hashlib
import itertools
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from kvplug.client.cache import Cache
from kvplug.client.model import Model
from kvplug.client.paged import PagedKV
from kvplug.core.keys import Keys, Media
from kvplug.core.layout import Rank

MARKER = 0xA5
"""The byte that fills a block which holds no KV."""


@dataclass(frozen=True)
class MockGroup:
    name: str = "kv"
    layers: int = 2
    block_size: int = 4
    block_shape: tuple[int, ...] = (2, 4, 64)
    dtype: torch.dtype = torch.bfloat16
    order: str = "LB012"
    """The axes from the outermost in memory: Layer, Block, and those of `block_shape` by number."""
    window: int | None = None
    recurrent: bool = False
    replicated: bool = False
    chunked: bool = False
    trim: bool = False

    def allocate(self, blocks: int) -> torch.Tensor:
        """Indexed [layer, block, ...], whatever the order in memory."""
        sizes = dict(zip("LB0123456789", (self.layers, blocks, *self.block_shape), strict=False))
        memory = torch.empty([sizes[axis] for axis in self.order], dtype=_bits(self.dtype))
        memory.view(torch.uint8).fill_(MARKER)
        return memory.permute([self.order.index(axis) for axis in sizes])

    def needed_blocks(self, start: int, end: int) -> range:
        """The blocks that an engine needs to continue at `end`, if it has the tokens before `start`."""
        if end <= start:
            return range(0)
        if self.recurrent:
            return range(end // self.block_size - 1, end // self.block_size)
        reach = end % self.window if self.chunked and self.window else self.window or end
        return range(max(start, end - reach) // self.block_size, end // self.block_size)


@dataclass
class MockRequest:
    tokens: Sequence[int]
    salt: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    media: Sequence[Media] = ()


class MockEngine:
    """Runs all the ranks of one engine in this process, or only `ranks` if that is given. Safe from several threads.

    Further arguments go to `Cache.register`.
    """

    def __init__(
        self,
        cache: Cache,
        name: str = "mock",
        *,
        revision: str = "1",
        groups: Sequence[MockGroup] = (MockGroup(),),
        blocks: int = 256,
        tp_size: int = 1,
        pp_size: int = 1,
        ranks: Sequence[Rank] | None = None,
        seed: int = 0,
        **register: Any,
    ) -> None:
        self.groups = groups
        self._identity = (name, revision, register.get("engine"), register.get("settings"))
        self._free = list(range(blocks))
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        places = itertools.product(range(pp_size), range(tp_size))
        ranks = ranks or [Rank(tp=tp, tp_size=tp_size, pp=pp, pp_size=pp_size) for pp, tp in places]
        self.memory = {rank: {group.name: group.allocate(blocks) for group in groups} for rank in ranks}
        self.models: list[Model] = [
            cache.register(name, revision=revision, kv=self._paged(rank), rank=rank, **register) for rank in ranks
        ]

    def keys(self, request: MockRequest) -> Keys:
        return self.models[0].keys(request.tokens, salt=request.salt, tags=request.tags, media=request.media)

    def save(self, request: MockRequest, *, start: int = 0, end: int | None = None) -> int:
        """Compute a request's KV and store it from every rank. Returns the fewest tokens that a rank reported."""
        with self.blocks_for(request) as blocks:
            self.compute(request, blocks)
            futures = [model.store(self.keys(request), blocks, start=start, end=end) for model in self.models]
            return min([future.result().tokens for future in futures])

    def load(self, request: MockRequest, *, start: int = 0, end: int | None = None) -> int:
        """Look a request up, retrieve it on every rank and check every byte. Returns the tokens that all ranks got."""
        with self.blocks_for(request) as blocks, self.models[0].lookup(self.keys(request), start=start, end=end) as hit:
            results = [future.result() for future in [model.retrieve(hit, blocks) for model in self.models]]
            for model, loaded in zip(self.models, results, strict=True):
                self.check(request, blocks, model.rank, start, loaded.end, attempted_end=hit.end)
            return min(loaded.tokens for loaded in results)

    @contextmanager
    def blocks_for(self, request: MockRequest) -> Iterator[dict[str, list[int]]]:
        """Lends blocks for a request, in random order and filled with `MARKER`."""
        counts = {group.name: -(-len(request.tokens) // group.block_size) for group in self.groups}
        with self._lock:
            taken = self._random.sample(self._free, max(counts.values()))
            self._free = sorted(set(self._free) - set(taken))
        try:
            yield {name: taken[:count] for name, count in counts.items()}
        finally:
            self.overwrite(taken)
            with self._lock:
                self._free += taken

    def overwrite(self, blocks: Sequence[int]) -> None:
        for tensor in (tensor for groups in self.memory.values() for tensor in groups.values()):
            tensor[:, list(blocks)] = _marker(tensor.dtype)

    def compute(
        self, request: MockRequest, blocks: Mapping[str, Sequence[int]], start: int = 0, end: int | None = None
    ) -> None:
        """Writes the KV of the blocks that the tokens [start, end) complete, as a prefill would."""
        end = len(request.tokens) if end is None else end
        for rank, group in itertools.product(self.memory, self.groups):
            for position in range(start // group.block_size, end // group.block_size):
                self.memory[rank][group.name][:, blocks[group.name][position]] = self._kv(
                    request, rank, group, position
                )

    def check(
        self,
        request: MockRequest,
        blocks: Mapping[str, Sequence[int]],
        rank: Rank,
        start: int,
        end: int,
        attempted_end: int | None = None,
    ) -> None:
        """Asserts that the blocks needed at `end` hold the right KV, and that unneeded ones still hold `MARKER`."""
        for group in self.groups:
            needed, attempted = group.needed_blocks(start, end), group.needed_blocks(start, attempted_end or end)
            for position, block in enumerate(blocks[group.name]):
                found = self.memory[rank][group.name][:, block].cpu()
                if position in needed and not torch.equal(found, self._kv(request, rank, group, position)):
                    raise AssertionError(f"block {position} of group {group.name!r} on {rank} holds wrong bytes")
                if position not in needed and position not in attempted and (found != _marker(found.dtype)).any():
                    raise AssertionError(f"block {position} of group {group.name!r} on {rank} was written needlessly")

    def close(self) -> None:
        for model in self.models:
            model.close()

    def _paged(self, rank: Rank) -> dict[str, PagedKV]:
        return {
            group.name: PagedKV(
                self.memory[rank][group.name].view(group.dtype).unbind(),
                group.block_size,
                window=group.window,
                recurrent=group.recurrent,
                replicated=group.replicated,
                chunked=group.chunked,
                trim=group.trim,
                layers=range(rank.pp * group.layers, (rank.pp + 1) * group.layers),
            )
            for group in self.groups
        }

    def _kv(self, request: MockRequest, rank: Rank, group: MockGroup, position: int) -> torch.Tensor:
        """One block's KV for all layers.

        This shares no code with kvplug's keys, so it exposes anything that they leave out.
        """
        end = (position + 1) * group.block_size
        prompt = (
            [int(token) for token in request.tokens[:end]],
            request.salt,
            sorted(request.tags.items()),
            sorted((item.start, item.tokens, item.id) for item in request.media if item.start < end),
        )
        shard = (0 if group.replicated else rank.tp, rank.pp, rank.cp, rank.sizes)
        seed = hashlib.shake_128(ascii((self._identity, shard, group.name, group.dtype, prompt)).encode())
        shape = torch.Size((group.layers, *group.block_shape))
        data = bytearray(seed.digest(shape.numel() * group.dtype.itemsize))
        return torch.frombuffer(data, dtype=_bits(group.dtype)).view(shape)


def _bits(dtype: torch.dtype) -> torch.dtype:
    """An integer type of the same width: torch cannot index every float type, and NaN is not equal to itself."""
    return {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]


def _marker(bits: torch.dtype) -> int:
    return int.from_bytes(bytes([MARKER]) * bits.itemsize, "little", signed=bits.is_signed)
