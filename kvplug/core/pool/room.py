"""Makes room in the pool for a store, or for a read from a backing tier."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from kvplug.core.pool.clears import Clears
from kvplug.core.pool.index import Index
from kvplug.core.pool.victims import Victim, Victims
from kvplug.core.registry import Shard

_DEFERRED_PER_STEP = 128


def make_room(
    index: Index,
    clears: Clears,
    demands: Sequence[int],
    tenant: str,
    budget: float = math.inf,
    shards: Sequence[Shard] = (),
    keep: Iterable[bytes] = (),
    may_pause: bool = False,
) -> int | None:
    """Evicts chunks until as many `demands` as possible fit, in order, and returns how many do.

    The demands are sizes in bytes. Nothing is evicted for a demand that cannot be met, or that exceeds `budget`.
    `keep` are digests of the prompt that is being stored on `shards`. Those chunks and their ancestors are not evicted.
    With `may_pause`, a long search for victims stops early and returns None. The next call continues the search.
    """
    totals = [total for total in accumulate(demands) if total <= budget]
    while totals and totals[-1] > index.free_bytes and clears.has_unfreed_chunks:
        clears.free_some()
    if not totals or totals[-1] <= (free := index.free_bytes):
        return len(totals)
    family = index.family_of(shards)
    search = Victims(
        index.families,
        index.pins,
        {(family, digest) for digest in keep} if family else set(),
        _DEFERRED_PER_STEP if may_pause else math.inf,
    )
    victims, free_after = [], [free]  # free_after[n]: the free bytes once the first n victims have gone

    def take(chosen: Iterable[Victim]) -> None:
        for victim in chosen:
            victims.append(victim)
            free_after.append(free_after[-1] + index.tier.footprint_of(victim.location))
            if free_after[-1] >= totals[-1]:
                break

    if index.shares and (excess := index.shares.excess(tenant, totals[-1])):
        take(_victims_over_shares(index, search, excess))
        # A tenant that is over its share gets no room from tenants that are within theirs.
        allowed = max(free_after[-1], totals[-1] - excess.get(tenant, 0))
        totals = [total for total in totals if total <= allowed]
    if totals and free_after[-1] < totals[-1]:
        take(search.choose(index.order.ready_chunks(), index.order.policy_victims(index.chunks)))
    met = [total for total in totals if total <= free_after[-1]]
    index.defer(search.newly_deferred)
    if index.retentions.chunks:
        _touch_retained(index, search.in_use)
    if search.has_stopped_early:
        return None
    index.evict(victims[: next(count for count, free in enumerate(free_after) if not met or free >= met[-1])])
    return len(met)


def _victims_over_shares(index: Index, search: Victims, excess: dict[str, int]) -> Iterator[Victim]:
    """Yields chunks of the tenants in `excess`, and subtracts each chunk's size from its tenant's excess."""
    assert index.shares
    tenant_at = index.origins.tenant_at
    ready = (
        (family, digest)
        # Other tenants' chunks may stay at the queue's front for long, and stale entries would pile up behind them.
        for family, digest in index.order.compact_ready_chunks()
        if any(excess.get(tenant_at(table[digest]), 0) > 0 for table in family.tables.values() if digest in table)
    )
    keys = index.shares.keys_to_evict(excess, index.order.policy_victims(index.chunks), index.location_of)
    for victim in search.among(ready, keys):
        if (tenant := tenant_at(victim.location)) in excess:
            excess[tenant] -= index.tier.footprint_of(victim.location)
        yield victim


def _touch_retained(index: Index, victims: Iterable[Victim]) -> None:
    """Marks retained chunks as used. Otherwise the policy would name them first for every store."""
    for family, digest in {(it.family, it.digest) for it in victims if it.location in index.retentions.chunks}:
        index.touch_keys(family.keys_of(digest))
