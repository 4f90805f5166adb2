"""The adapter's own description of an engine and its requests. `engine.py` and `internals.py` fill it in."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import kvplug
from kvplug.connector import Weights


class LoraAdapter(NamedTuple):
    """A LoRA adapter. vLLM's workers know it by its id, and its prefix cache by its name and path."""

    id: int
    name: str
    path: str


@dataclass(frozen=True)
class Group:
    name: str
    """The group's index among vLLM's groups."""
    block_size: int
    window: int | None = None
    recurrent: bool = False
    replicated: bool = False
    chunked: bool = False
    trim: bool = False
    is_at_prompt_end: bool = False
    """Whether a hit needs only the window before the prompt's end. vLLM keeps only the window before a step's end."""

    @property
    def longest_chunk(self) -> float:
        """The most tokens that a chunk of this group may have.

        vLLM keeps a state at the ends of only a few blocks, and frees the blocks that leave a window before a longer
        chunk would be complete.
        """
        if self.recurrent or self.is_at_prompt_end:
            return 1
        return self.window + 1 if self.window else math.inf


@dataclass(frozen=True)
class Engine:
    id: str
    """Unique to this engine, even if the operator gave two engines the same id."""
    deployment: str
    """An id that is the same in all the engine's data-parallel replicas."""
    weights: Sequence[Weights]
    """The model's weights, then a draft model's."""
    settings: Mapping[str, Any]
    groups: Sequence[Group]
    lookahead: int
    """How many later tokens a draft model's KV at one position depends on."""
    names_media: bool
    """False if vLLM numbers media and does not hash them."""
    loads: bool
    saves: bool
    recomputes_failed_loads: bool
    extra_config: Mapping[str, Any]
    delays_saves: bool = False
    """Whether a step's saves start with the next step."""
    replicas: int = 1
    """How many data-parallel replicas share this host's pool."""
    is_first_replica: bool = True
    hosts: int = 1
    """How many hosts one replica is spread over, as far as vLLM's config tells."""
    may_span_hosts: bool = False
    """Ray places the ranks itself, so this may be true with one host."""
    max_running: int = 256
    max_step_tokens: int = 8192
    served_name: str = ""
    steps_alone: bool = False
    """False if its steps are tied to other data-parallel replicas', which any wait would hold up too."""

    @property
    def has_state(self) -> bool:
        return any(group.recurrent for group in self.groups)

    @property
    def block_unit(self) -> int:
        return math.lcm(*(group.block_size for group in self.groups))

    def kv_bytes(self, layouts: Mapping[str, kvplug.Layout], blocks: int, rank: kvplug.Rank, *, in_pool: bool) -> int:
        """Estimates the size of the engine's own cache on this host, over all ranks and replicas, from one rank's.

        With `in_pool`, a replicated group counts once, as in the pool. Groups share one set of blocks, so the largest
        blocks give the size.
        """
        ranks = rank.world_size // self.hosts
        stages = -(-ranks // rank.tp_size)
        sizes: Counter[str] = Counter()
        for name, each in layouts.items():
            sizes[each.engine_group(name)] += each.block_bytes * (stages if in_pool and each.replicated else ranks)
        return max(sizes.values(), default=0) * blocks * self.replicas

    def chunk_tokens(self, wanted: int) -> int:
        unit, limit = self.block_unit, min(group.longest_chunk for group in self.groups)
        rounded = wanted + -wanted % unit
        longest = rounded if rounded <= limit else max(int(limit) // unit, 1) * unit
        # A chunk that crossed the start of a chunked window would lose its first blocks before it was complete.
        starts = math.gcd(*(group.window or 0 for group in self.groups if group.chunked))
        return next((size for size in range(longest, 0, -unit) if starts % size == 0), unit)


@dataclass(frozen=True)
class Prompt:
    """Everything in a request that decides its KV."""

    tokens: Sequence[int]
    salt: str | None = None
    media: Sequence[kvplug.Media] = ()
    adapter: LoraAdapter | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    """The request's `kv_transfer_params`."""


class Hint(NamedTuple):
    """One action of a request's `kv_hints`."""

    message: str
    action: str
    payload: Mapping[str, Any]
