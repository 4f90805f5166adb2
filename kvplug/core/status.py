"""A snapshot of a cache."""

from typing import Literal, TypeAlias, get_args

import msgspec

Cause: TypeAlias = Literal[
    "not_seen", "evicted", "tail", "rank_missing", "deadline", "tier_down", "damaged", "no_room", "slow_tier", "expired"
]
"""Why tokens were not served. docs/misses.md explains each cause."""

CAUSES: tuple[Cause, ...] = get_args(Cause)

PinningState: TypeAlias = Literal["pinning", "pinned", "low_gpu_memory", "failed"]
"""After `low_gpu_memory` and `failed`, the worker tries again later."""


class TierStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    capacity_bytes: int | None
    """`capacity_bytes`, `used_bytes` and `chunks` are None if a backing tier does not report them."""
    used_bytes: int | None
    chunks: int | None
    held_bytes: int = 0
    """The bytes that cannot be evicted now, because a hold, a lease or a backing tier's call uses them."""
    stored_chunks: int
    evicted_chunks: int = 0
    healthy: bool = True
    details: dict[str, int]
    way: str = ""
    """For a tier that workers read themselves: the I/O path that the latest worker reported, and why it took that path.
    """
    expired_chunks: int = 0
    retained_bytes: int = 0
    """The part of `held_bytes` that `Model.retain` keeps."""
    largest_tenants: dict[str, int] = {}
    """By label, the bytes of the ten largest tenants, if the tier knows them. The empty label stands for no tenant."""


class ModelStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    revision: str
    engine: str
    chunk_tokens: int
    ranks: int
    """How many ranks have registered. Lookups miss until all the ranks on this host have."""
    world_size: int
    references: int
    differs: str = ""
    """Why this engine shares no KV with another that seems to serve the same model. Empty if there is no such engine.

    The other engine is a running one, or the last one to leave.
    """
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
    """A small number that identifies the worker: the lowest that was unused when it first reported."""
    process: int
    """The process id, as seen inside the worker's own container."""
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
    """By cause. The missed tokens and `hit_tokens` add up to `asked_tokens`."""
    dropped_chunks: int = 0
    """Chunks that an engine tried to store when the pool had no room for them."""
    expired_holds: int = 0
    dropped_events: int = 0
    loaded_tokens: int = 0
    """Tokens that were copied into an engine, once for each request.

    `hit_tokens` also counts hits that were not loaded.
    """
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
    """How many `Cache` objects are open on this service."""
    workers: list[WorkerStatus] = []
    """The clients that copy to and from a GPU."""
    refused_clients: int = 0
    """How often a server has refused a client that it cannot serve."""
    loads: list[ModelLoads] = []

    @property
    def hit_rate(self) -> float:
        """The share of the tokens looked up that were found, even if the engine's own cache then served them."""
        return self.counters.hit_tokens / (self.counters.asked_tokens or 1)
