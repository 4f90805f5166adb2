"""Brings chunks from the tiers into the pool."""

import asyncio
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kvplug.core.backing.caller import TierCall
from kvplug.core.backing.search import Search
from kvplug.core.backing.tier_state import MOST_BATCH_CHUNKS, TierState
from kvplug.core.envelope import DamagedError, UnknownFormatError
from kvplug.core.pool.pool import Pool
from kvplug.core.prompt import ShardsByKey
from kvplug.core.steps import slices, without_pauses
from kvplug.core.tiers import Location


@dataclass(eq=False)
class _Batch:
    tier: TierState
    chunks: ShardsByKey
    searches: set[Search] = field(default_factory=set)
    outcome: "asyncio.Future[list[bool | DamagedError] | None]" = field(init=False)
    started_at: float | None = None


class Reader:
    def __init__(self, tiers: Sequence[TierState], pool: Pool) -> None:
        self._tiers, self._pool = tiers, pool
        self._batches: dict[bytes, _Batch] = {}  # by the keys that they will bring

    async def run(self, search: Search) -> None:
        """Asks one tier after another, until the pool has all that is of use. Cancel it at any time."""
        any_down = False
        for tier in self._tiers:
            missing = search.keys_to_probe(self._pool.index)
            held = await tier.contains(missing)
            any_down = any_down or held is None
            if any_down or tier is self._tiers[-1]:
                search.unanswered_cause = "tier_down" if any_down else None
            search.failures.update({key: tier.distrusted[key] for key in missing if key in tier.distrusted})
            for key in held or ():
                if key not in search.tiers_with_key:
                    search.sources[key] = tier.name
                if tier.is_read_by_workers and not search.pooled:
                    search.left_in_tier.add(key)
                else:
                    search.tiers_with_key.setdefault(key, []).append(tier)
            # After a failed read another tier may have the chunk, or a shorter hit may need other ones.
            while wanted := self._plan(search):
                await self._fetch(search, wanted)
        search.is_over = True

    def _plan(self, search: Search) -> ShardsByKey:
        """Pins what is chosen and in the pool, and returns the rest."""
        if search.out_of_room:
            return {}
        pool = self._pool
        with pool.lock:
            pool.expire_holds()
            without_pauses(pool.finish_unpinning())
            budget = pool.fetch_budget(search.ticket)
        chosen = list(search.chunks_to_pool(pool.index, budget).items())
        for part in slices(0, len(chosen)):
            with pool.lock:
                pool.pin_cached(search.ticket, chosen[part])
        return {
            key: shard
            for key, shard in chosen
            if key in search.tiers_with_key and key not in search.left_in_tier and not pool.index.location_of(key)
        }

    async def _fetch(self, search: Search, wanted: ShardsByKey) -> None:
        batches = {self._batches[key] for key in wanted if key in self._batches}
        new = list(_in_batches({key: shard for key, shard in wanted.items() if key not in self._batches}, search))
        for batch in (*batches, *new):
            batch.searches.add(search)
        for batch in new:
            self._submit(batch)
        batches.update(new)
        try:
            await asyncio.wait([batch.outcome for batch in batches])
        finally:
            for batch in batches:
                batch.searches.discard(search)
                if not batch.searches and batch.started_at is None:
                    batch.outcome.cancel()
                    self._unlist(batch)
        # Each tier gets one try at a key, so the search ends.
        for batch in batches:
            for key in batch.chunks.keys() & search.tiers_with_key.keys():
                search.sources[key] = batch.tier.name
                search.failures[key] = batch.tier.distrusted.get(key, "no_room" if search.out_of_room else "tier_down")
                search.tiers_with_key[key] = [tier for tier in search.tiers_with_key[key] if tier is not batch.tier]
                if not search.tiers_with_key[key]:
                    del search.tiers_with_key[key]

    def _submit(self, batch: _Batch) -> None:
        self._batches.update(dict.fromkeys(batch.chunks, batch))
        weight = sum(shard.size for shard in batch.chunks.values())
        batch.outcome = batch.tier.reads.call(lambda: self._begin(batch), weight)
        batch.outcome.add_done_callback(lambda _: self._unlist(batch))

    def _unlist(self, batch: _Batch) -> None:
        for key in batch.chunks:
            if self._batches.get(key) is batch:
                del self._batches[key]

    def _begin(self, batch: _Batch) -> TierCall[list[bool | DamagedError]] | None:
        """Room is taken only now, so a long queue of reads evicts nothing ahead of time."""
        if batch.tier.clearing:
            return None
        pool, index, chunks = self._pool, self._pool.index, batch.chunks
        with pool.lock:
            absent = {key: shard for key, shard in chunks.items() if not index.location_of(key)}
            places = pool.begin_tier_read(absent, max(pool.fetch_budget(search.ticket) for search in batch.searches))
            clears = index.clears
        if len(places) < len(absent):
            for search in batch.searches:
                search.out_of_room = True
        if not places:
            return None
        batch.started_at = time.monotonic()
        buffers = [index.tier.buffers(location, chunks[key].chunk_bytes) for key, location in places.items()]
        return TierCall(
            lambda: batch.tier.sealed.read(list(places), buffers),
            lambda results: self._finish_read(batch, places, dict(zip(places, results or (), strict=False)), clears),
        )

    def _finish_read(
        self, batch: _Batch, places: Mapping[bytes, Location], results: Mapping[bytes, bool | DamagedError], clears: int
    ) -> None:
        tier, pool = batch.tier, self._pool
        arrived = [key for key, result in results.items() if result is True]
        with pool.lock:
            # After a clear, nothing older may come back.
            pool.end_tier_read(batch.chunks, places, arrived if pool.index.clears == clears else ())
            for search in batch.searches:
                pool.pin_cached(
                    search.ticket, [item for item in batch.chunks.items() if item[0] in search.tiers_with_key]
                )

        damaged = {key: result for key, result in results.items() if isinstance(result, DamagedError)}
        tier.record_read(len(arrived), [key for key, result in results.items() if result is False], list(damaged))
        seconds = time.monotonic() - (batch.started_at or 0)
        tier.record_transfer("read", sum(batch.chunks[key].chunk_bytes for key in arrived), seconds)
        if damaged:
            for error in damaged.values():
                tier.faults.record(f"verifying a chunk of tier {tier.name!r}", error)
            tier.delete([key for key, error in damaged.items() if not isinstance(error, UnknownFormatError)])


def _in_batches(chunks: ShardsByKey, search: Search) -> Iterator[_Batch]:
    batch, weight = None, 0
    for key, shard in chunks.items():
        tier = search.tiers_with_key[key][0]
        if (
            batch is None
            or batch.tier is not tier
            or weight + shard.size > tier.batch_bytes
            or len(batch.chunks) >= MOST_BATCH_CHUNKS
        ):
            if batch:
                yield batch
            batch, weight = _Batch(tier, {}), 0
        batch.chunks[key] = shard
        weight += shard.size
    if batch:
        yield batch
