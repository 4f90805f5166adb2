"""A snapshot of a cache."""

from typing import Literal, TypeAlias, get_args

import msgspec

Cause: TypeAlias = Literal[
    "not_seen", "evicted", "tail", "rank_missing", "deadline", "tier_down", "damaged", "no_room", "slow_tier", "expired"
]
"""Why tokens were not served. docs/operating.md explains each."""

CAUSES: tuple[Cause, ...] = get_args(Cause)

PinningState: TypeAlias = Literal["pinning", "pinned", "low_gpu_memory", "failed"]
"""In the last two, the worker tries again later."""


class TierStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    capacity_bytes: int | None
    """This and the next two are None where a backing tier does not say."""
    used_bytes: int | None
    chunks: int | None
    held_bytes: int = 0
    """What holds, leases and the backing tiers' calls keep from eviction."""
    stored_chunks: int
    evicted_chunks: int = 0
    healthy: bool = True
    details: dict[str, int]
    way: str = ""
    """For a tier that workers read themselves: how the latest of them did, and why."""
    expired_chunks: int = 0
    retained_bytes: int = 0
    """The part of `held_bytes` that `Model.retain` keeps."""
    largest_tenants: dict[str, int] = {}
    """The bytes of at most ten tenants by label, the largest first, if the tier knows. "" stands for no tenant."""


class ModelStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    revision: str
    engine: str
    chunk_tokens: int
    ranks: int
    """Lookups miss until this reaches `world_size`."""
    world_size: int
    references: int
    differs: str = ""
    """Why it shares no KV with another engine that seems to serve the same model, present or the last to leave."""
    ranks_elsewhere: int = 0
    """How many of its ranks are on other hosts, and so will never register here."""
    served_name: str = ""
    """What the engine's users call the model, if the engine has said."""
    processes: list[int] = []
    """The ids of the processes that have registered it, as they see them in their own containers."""
    instance: str = ""
    """The name of the running engine, if it has given one. Engines in containers may have equal process ids."""


class WorkerStatus(msgspec.Struct, frozen=True, kw_only=True):
    """How much of the pool one process has pinned for its GPU."""

    number: int = 0
    """The lowest that was free when it first reported."""
    process: int
    """Its id, as it sees it in its own container."""
    device: str
    pinned_bytes: int
    state: PinningState


class ModelLoads(msgspec.Struct, kw_only=True):
    """What the engines that serve one model under one name have loaded since the service started."""

    name: str
    served_name: str
    tokens_by_tier: dict[str, int] = {}
    saved_prefill_seconds: float | None = None
    """None if none of these engines had measured its prefill."""


class Counters(msgspec.Struct, kw_only=True):
    lookups: int = 0
    asked_tokens: int = 0
    hit_tokens: int = 0
    hit_tokens_by_tier: dict[str, int] = {}
    missed_tokens: dict[Cause, int] = msgspec.field(default_factory=lambda: dict.fromkeys(CAUSES, 0))
    """With `hit_tokens`, they add up to `asked_tokens`."""
    dropped_chunks: int = 0
    """Offered for storing when there was no room."""
    expired_holds: int = 0
    dropped_events: int = 0
    loaded_tokens: int = 0
    """What arrived in engines' memory, once for each request. A hit counts when it is found, whether loaded or not."""
    loaded_tokens_by_tier: dict[str, int] = {}
    saved_prefill_seconds: float | None = None
    """What engines would have taken to compute the loaded tokens. None while no engine has measured its prefill."""
    untimed_tokens: int = 0
    """The loaded tokens that `saved_prefill_seconds` leaves out, because their engine had not measured its prefill."""


class Status(msgspec.Struct, frozen=True, kw_only=True):
    tiers: list[TierStatus]
    models: list[ModelStatus]
    holds: int
    leases: int
    counters: Counters
    faults: dict[str, int]
    """How often each plugin or kind of copy has failed."""
    clients: int = 1
    """The caches that are open on this service."""
    workers: list[WorkerStatus] = []
    """Those of them that copy on a GPU."""
    refused_clients: int = 0
    """How often a server has refused a client that it cannot serve."""
    loads: list[ModelLoads] = []

    @property
    def hit_rate(self) -> float:
        """The share of the tokens looked up that were found, also if the engine's own cache then served them."""
        return self.counters.hit_tokens / (self.counters.asked_tokens or 1)
