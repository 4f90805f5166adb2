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

    Such chunks were stored without a salt, by the first release, or by an engine that does not tell the tenant. None if
    the tier cannot count them.
    """
    error: str = ""
    """Why the tier did not confirm the clear, so that chunks may remain. Empty if it did."""


class Cleared(msgspec.Struct, frozen=True):
    """The result of `Cache.clear`, for each tier."""

    tiers: list[TierCleared]
    models: list[str] = []
    """If the clear named a model by its served name: the stored names that were cleared for it."""

    @property
    def chunks(self) -> int:
        """The total of the tiers that count what they remove."""
        return sum(tier.chunks or 0 for tier in self.tiers)

    @property
    def unlabelled_may_remain(self) -> bool:
        """Whether some of an erased tenant's chunks may remain, because they have no label."""
        return any(tier.unlabelled_chunks != 0 for tier in self.tiers)

    def check(self) -> "Cleared":
        """Raises ClearError if some tier did not confirm the clear. Otherwise returns this result."""
        if failed := [tier for tier in self.tiers if tier.error]:
            raise ClearError(
                f"these tiers fail or do not answer, and may not be clear: {', '.join(tier.tier for tier in failed)}"
                + "".join(f"\n{tier.tier}: {tier.error}" for tier in failed),
                self,
            )
        return self


class ClearError(UnavailableError):
    """Some tier has not confirmed a clear. `result` says which tier, and what the other tiers removed."""

    def __init__(self, message: str, result: Cleared | None = None) -> None:
        super().__init__(message)
        self.result = result or Cleared([])


class ChunkCount(msgspec.Struct, kw_only=True, gc=False):
    """The chunks that one tier has of one model, revision and tenant."""

    tier: str
    model: str
    """The stored name.

    Chunks of format 1 do not record it: they show "unknown " and the first hex digits of their keys.
    """
    revision: str
    tenant: str
    """The label, or "" for none."""
    chunks: int = 0
    bytes: int = 0
    oldest: float | None = None
    """When the oldest chunk was stored, in seconds since 1970. None if no chunk records a time."""
    newest: float | None = None


class Listing(msgspec.Struct, frozen=True):
    """The result of `Cache.list_chunks`."""

    counts: list[ChunkCount]
    errors: dict[str, str] = {}
    """For each tier that could not be listed, the reason."""


Names: TypeAlias = tuple[str, str, str]
"""A model, a revision and a tenant."""


class Tally:
    """Counts one tier's chunks by model, revision and tenant."""

    def __init__(self, tier: str) -> None:
        self._tier = tier
        self.counts: dict[Names, ChunkCount] = {}

    def add(self, names: Names, size: int, stored_at: float) -> None:
        if (count := self.counts.get(names)) is None:
            count = self.counts[names] = ChunkCount(tier=self._tier, model=names[0], revision=names[1], tenant=names[2])
        count.chunks, count.bytes = count.chunks + 1, count.bytes + size
        if stored_at:
            count.oldest, count.newest = min(count.oldest or stored_at, stored_at), max(count.newest or 0, stored_at)
