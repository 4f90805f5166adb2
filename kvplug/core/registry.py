"""The ranks that are registered, grouped by engine, so that one lookup can answer for all of an engine's ranks."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvplug.core.calls import Span
from kvplug.core.errors import ClosedError, InputError, LayoutError
from kvplug.core.layout import Layout, Rank, groups_difference
from kvplug.core.namespace import Identity, Registration

_MAX_DEPARTED = 64
_MAX_SERVED_NAMES = 4096


class Untrimmed(NamedTuple):
    """The namespace of a trimmed shard's chunks if they are stored untrimmed, and how many blocks they then have."""

    namespace: bytes
    blocks: int


@dataclass(frozen=True, eq=False)
class Shard:
    """One group on one rank, or on all the ranks that share its bytes."""

    group: str
    layout: Layout
    namespace: bytes
    chunk_bytes: int
    size: int
    """The room that one of its chunks takes in the pool."""
    deployment: "Deployment" = field(repr=False)
    identity: Identity = field(repr=False)
    untrimmed: Untrimmed | None = None

    def keys(self, digests: Iterable[bytes]) -> list[bytes]:
        namespace = self.namespace
        return [namespace + digest for digest in digests]


@dataclass(eq=False)
class Deployment:
    """One engine: the ranks that serve requests together."""

    key: Hashable
    ranks: dict[Rank, "Registered"] = field(default_factory=dict)
    references: Counter[Rank] = field(default_factory=Counter)
    owners: dict[int, Registration] = field(default_factory=dict)
    """Each owner's registration. Owners of the same rank differ in their process, and perhaps in their served name."""
    shards: list[Shard] = field(default_factory=list)
    """The shards of all the ranks. The list is replaced and never changed, so a handler may keep it across a pause."""
    set_apart: str = ""
    host_ranks: int | None = None
    """How many ranks a hit needs, if the others use other services."""
    chunk_size: int = 0
    """The room that one chunk takes on all those shards together."""

    @property
    def first(self) -> Registration:
        return self.ranks[min(self.ranks, key=lambda rank: (rank.pp, rank.tp, rank.cp))].registration


@dataclass(frozen=True)
class Registered:
    """One rank of a deployment."""

    deployment: Deployment
    registration: Registration
    shards: dict[str, Shard]
    """This rank's shards, by group."""

    @property
    def has_all_ranks(self) -> bool:
        return len(self.deployment.ranks) >= (self.deployment.host_ranks or self.registration.rank.world_size)

    def shard(self, group: str) -> Shard:
        if group not in self.shards:
            raise InputError(f"the model has no group {group!r}")
        return self.shards[group]

    def check(self, span: Span) -> None:
        for group, chunks in span.chunks.items():
            self.shard(group)
            if chunks and not 0 <= min(chunks) <= max(chunks) < len(span.digests):
                raise InputError(f"the span has no such chunks of group {group!r}")


class Registry:
    def __init__(self, footprint: Callable[[int], int]) -> None:
        self.deployments: dict[Hashable, Deployment] = {}
        self.departed: dict[Hashable, Registration] = {}
        """For each name and set of groups, the last engine that left.

        The status compares running engines with these.
        """
        self._footprint = footprint
        self._by_owner: dict[int, Registered] = {}
        self._served: dict[tuple[str, str], None] = {}  # served and stored names, the latest to register last

    def names_served_as(self, served_name: str) -> list[str]:
        """The stored names of the models that engines serve under this name, or have since the service started."""
        present = [
            (registration.served_name, registration.identity.name)
            for deployment in self.deployments.values()
            for registration in deployment.owners.values()
        ]
        return sorted({name for served, name in (*self._served, *present) if served and served == served_name})

    def get(self, owner: int) -> Registered:
        if (registered := self._by_owner.get(owner)) is None:
            raise ClosedError("the model is not registered with the service")
        return registered

    def add(self, owner: int, registration: Registration) -> Registered:
        if owner in self._by_owner:
            raise InputError(f"owner {owner} is already registered")
        rank = registration.rank
        namespaces = {group: registration.namespace(group) for group in registration.groups}
        # A single rank has no other rank to agree with, so its variants, such as another dtype, are separate
        # deployments.
        instance = registration.instance or (frozenset(namespaces.values()) if rank.world_size == 1 else None)
        key = (registration.identity, rank.sizes, instance, registration.purpose)
        deployment = self.deployments.get(key) or Deployment(key)
        for known in deployment.ranks.values():
            if difference := _conflict(known.registration, registration):
                raise LayoutError(
                    f"model {registration.identity.name!r} conflicts with its registration by "
                    f"{known.registration.rank}: {difference}. "
                    "If these are separate engines, give each an `instance` of its own"
                )
        if rank not in deployment.ranks:
            shards = {group: self._shard(deployment, registration, group, namespaces[group]) for group in namespaces}
            deployment.ranks[rank] = Registered(deployment, registration, shards)
            _list_shards(deployment)
        self.deployments[key] = deployment
        deployment.set_apart = registration.set_apart or deployment.set_apart
        if registration.looks_up_for_host:
            deployment.host_ranks = registration.local_ranks
        deployment.references[rank] += 1
        deployment.owners[owner] = registration
        self._remember_served_name(registration)
        self._by_owner[owner] = deployment.ranks[rank]
        return deployment.ranks[rank]

    def remove(self, owner: int, *, remember: bool) -> None:
        if (registered := self._by_owner.pop(owner, None)) is None:
            return
        deployment, registration, rank = registered.deployment, registered.registration, registered.registration.rank
        deployment.references[rank] -= 1
        del deployment.owners[owner]
        if deployment.references[rank] == 0:
            del deployment.references[rank], deployment.ranks[rank]
            _list_shards(deployment)
        if not deployment.ranks:
            del self.deployments[deployment.key]
        if remember and not (rank.tp or rank.pp or rank.cp or registration.purpose):
            self.departed[registration.identity.name, frozenset(registration.groups)] = registration
            if len(self.departed) > _MAX_DEPARTED:
                del self.departed[next(iter(self.departed))]

    def _remember_served_name(self, registration: Registration) -> None:
        if registration.served_name:
            names = (registration.served_name, registration.identity.name)
            self._served.pop(names, None)
            self._served[names] = None
            if len(self._served) > _MAX_SERVED_NAMES:
                del self._served[next(iter(self._served))]

    def _shard(self, deployment: Deployment, registration: Registration, group: str, namespace: bytes) -> Shard:
        if shared := next((shard for shard in deployment.shards if shard.namespace == namespace), None):
            return shared
        layout = registration.groups[group]
        chunk_bytes = layout.chunk_bytes(registration.chunk_tokens)
        untrimmed = None
        if layout.trimmed_regions:
            blocks = registration.chunk_tokens // layout.block_size
            untrimmed = Untrimmed(registration.namespace(group, untrimmed=True), blocks)
        size = self._footprint(chunk_bytes)
        return Shard(group, layout, namespace, chunk_bytes, size, deployment, registration.identity, untrimmed)


def _list_shards(deployment: Deployment) -> None:
    deployment.shards = list(
        dict.fromkeys(shard for rank in deployment.ranks.values() for shard in rank.shards.values())
    )
    deployment.chunk_size = sum(shard.size for shard in deployment.shards)


def _conflict(known: Registration, new: Registration) -> str | None:
    if known.chunk_tokens != new.chunk_tokens:
        return f"chunk_tokens is {new.chunk_tokens} here and {known.chunk_tokens} there"
    return groups_difference(new.groups, known.groups) if known.rank == new.rank else None
