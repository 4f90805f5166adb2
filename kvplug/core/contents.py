"""What a clear has removed, and what a listing has found."""

from typing import TypeAlias

import msgspec

from kvplug.core.errors import UnavailableError


class TierCleared(msgspec.Struct, frozen=True):
    tier: str
    chunks: int | None
    """How many were removed, or would be in a dry run. None if the tier does not count them."""
    unlabelled_chunks: int | None = 0
    """After the erasure of a tenant: how many are left that have no label, and so may be that tenant's.

    They were stored without a salt, by the first release, or by an engine that does not tell the tenant.
    None if the tier cannot count them.
    """
    error: str = ""
    """Why chunks that were to go may still be there."""


class Cleared(msgspec.Struct, frozen=True):
    """From `Cache.clear`."""

    tiers: list[TierCleared]
    models: list[str] = []
    """If `model` was a served name: the stored names that it stood for."""

    @property
    def chunks(self) -> int:
        """In all the tiers that count them."""
        return sum(tier.chunks or 0 for tier in self.tiers)

    @property
    def unlabelled_may_remain(self) -> bool:
        """Whether some of an erased tenant's chunks may remain, because they have no label."""
        return any(tier.unlabelled_chunks != 0 for tier in self.tiers)

    def check(self) -> "Cleared":
        if failed := [tier for tier in self.tiers if tier.error]:
            raise ClearError(
                f"these tiers fail or do not answer, and may not be clear: {', '.join(tier.tier for tier in failed)}"
                + "".join(f"\n{tier.tier}: {tier.error}" for tier in failed),
                self,
            )
        return self


class ClearError(UnavailableError):
    """Some tier has not confirmed a clear. `result` says which, and what left the others."""

    def __init__(self, message: str, result: Cleared | None = None) -> None:
        super().__init__(message)
        self.result = result or Cleared([])


class ChunkCount(msgspec.Struct, kw_only=True, gc=False):
    """The chunks that one tier has of one model, revision and tenant."""

    tier: str
    model: str
    """Chunks of format 1 do not name theirs. It is then "unknown " and the hex digits with which their keys begin."""
    revision: str
    tenant: str
    """The label, or "" for none."""
    chunks: int = 0
    bytes: int = 0
    oldest: float | None = None
    """When the oldest was stored, in seconds since 1970. None if no chunk has a time."""
    newest: float | None = None


class Listing(msgspec.Struct, frozen=True):
    """From `Cache.list_chunks`."""

    counts: list[ChunkCount]
    errors: dict[str, str] = {}
    """By tier, why its chunks are missing from `counts`."""


Names: TypeAlias = tuple[str, str, str]
"""A model, a revision and a tenant."""


class Tally:
    """Adds one tier's chunks up."""

    def __init__(self, tier: str) -> None:
        self._tier = tier
        self.counts: dict[Names, ChunkCount] = {}

    def add(self, names: Names, size: int, stored_at: float) -> None:
        if (count := self.counts.get(names)) is None:
            count = self.counts[names] = ChunkCount(tier=self._tier, model=names[0], revision=names[1], tenant=names[2])
        count.chunks, count.bytes = count.chunks + 1, count.bytes + size
        if stored_at:
            count.oldest, count.newest = min(count.oldest or stored_at, stored_at), max(count.newest or 0, stored_at)
