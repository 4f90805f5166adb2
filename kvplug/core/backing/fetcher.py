"""Reads chunks from the tiers into the pool, in batches that searches share."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kvplug.core.backing import untrimmed
from kvplug.core.backing.caller import TierCall
from kvplug.core.backing.sealed import ReadResult
from kvplug.core.backing.search import Search
from kvplug.core.backing.tier_state import MAX_BATCH_CHUNKS, TierState
from kvplug.core.envelope import Header
from kvplug.core.pool.pool import Pool
from kvplug.core.prompt import ShardsByKey
from kvplug.core.status import Cause
from kvplug.core.tiers import Location


@dataclass(eq=False)
class Batch:
    """Chunks that one call reads from one tier."""

    tier: TierState
    chunks: ShardsByKey = field(default_factory=dict)
    size: int = 0
    tenant: str = ""
    searches: set[Search] = field(default_factory=set)
    outcome: "asyncio.Future[list[ReadResult] | None]" = field(init=False)
    promised_to: int | None = None
    """The owner whose budget counts this batch, until the batch has allocated its room."""
    has_queued: bool = False
    started_at: float | None = None
    failure: Cause = "tier_down"
    """The miss cause for keys that the batch did not deliver, unless the tier's `distrusted` has another for them."""


def in_batches(chunks: ShardsByKey, tier_of: Mapping[bytes, Sequence[TierState]]) -> Iterator[Batch]:
    batch = None
    for key, shard in chunks.items():
        tier = tier_of[key][0]
        if (
            batch is None
            or batch.tier is not tier
            or batch.size + shard.size > tier.batch_bytes
            or len(batch.chunks) >= MAX_BATCH_CHUNKS
        ):
            if batch:
                yield batch
            batch = Batch(tier)
        batch.chunks[key] = shard
        batch.size += shard.size
    if batch:
        yield batch


class Fetcher:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.batches: dict[bytes, Batch] = {}
        """For each key that is queued or being read, its batch."""
        self.promised: Counter[int] = Counter()
        """By owner, the bytes that queued batches will allocate."""

    async def fetch(self, search: Search, wanted: ShardsByKey, new: Sequence[Batch]) -> None:
        """Submits the `new` batches, and waits for them and for other searches' batches that have `wanted` keys.

        It may be cancelled at any time.
        """
        batches = {self.batches[key] for key in wanted if key in self.batches}.union(new)
        for batch in batches:
            batch.searches.add(search)
        for batch in new:
            self._submit(batch, search)
        try:
            await asyncio.wait([batch.outcome for batch in batches])
        finally:
            for batch in batches:
                batch.searches.discard(search)
                if not batch.searches and batch.started_at is None:
                    batch.outcome.cancel()
                    self._forget(batch)
        # Each tier gets only one try at a key, so that the search always ends.
        for batch in batches:
            for key in batch.chunks.keys() & search.tiers_with_key.keys():
                search.sources[key] = batch.tier.name
                search.rule_out(batch.tier, key, batch.tier.distrusted.get(key, batch.failure))

    def _submit(self, batch: Batch, search: Search) -> None:
        self.batches.update(dict.fromkeys(batch.chunks, batch))
        batch.promised_to, batch.tenant = search.owner, search.tenant
        self.promised[search.owner] += batch.size
        batch.outcome = batch.tier.reads.call(lambda: self._begin(batch), batch.size, search.asked_at)
        batch.has_queued = True
        batch.outcome.add_done_callback(lambda _: self._forget(batch))

    def _forget(self, batch: Batch) -> None:
        self._end_promise(batch)
        for key in batch.chunks:
            if self.batches.get(key) is batch:
                del self.batches[key]

    def _end_promise(self, batch: Batch) -> None:
        if batch.promised_to is not None:
            self.promised -= Counter({batch.promised_to: batch.size})
            batch.promised_to = None

    def _begin(self, batch: Batch) -> TierCall[list[ReadResult]] | None:
        """Allocates a batch's room when its read starts, so that a long queue of reads evicts nothing ahead of time."""
        self._end_promise(batch)
        pool, index, chunks, tier = self._pool, self._pool.index, batch.chunks, batch.tier
        if tier.clearing or pool.erasures.forbid(batch.tenant, time.monotonic()):
            return None
        # An idle tier is always tried, since it may have become faster.
        if batch.has_queued and tier.reads.work_seconds([batch.size]) > max(s.seconds_left for s in batch.searches):
            batch.failure = "deadline"
            return None
        began = time.monotonic()
        with pool.lock:
            absent = {key: shard for key, shard in chunks.items() if not index.location_of(key)}
            budget = max(
                pool.unpinned_bytes if search.may_fill_pool else pool.fetch_budget(search.owner, search.ticket)
                for search in batch.searches
            )
            places = pool.begin_tier_read(absent, batch.tenant, budget)
            self._pin_for_searches(batch)
            clears = pool.clears.count
        if len(places) < len(absent):
            batch.failure = "no_room"
            for search in batch.searches:
                search.out_of_room = True
        if not places:
            return None
        batch.started_at = began
        wanted = [
            untrimmed.Wanted(key, chunks[key], index.tier.buffers(at, chunks[key].chunk_bytes))
            for key, at in places.items()
        ]
        return TierCall(
            lambda: untrimmed.read(tier.sealed, wanted, batch.tenant),
            lambda results: self._finish_read(batch, places, dict(zip(places, results or (), strict=False)), clears),
            trial=tier.read_trial(next(iter(places)), batch.tenant),
        )

    def _finish_read(
        self, batch: Batch, places: Mapping[bytes, Location], results: Mapping[bytes, ReadResult], clears: int
    ) -> None:
        tier, pool, started_at = batch.tier, self._pool, batch.started_at or 0
        arrived = {key: result.origin.stored_at for key, result in results.items() if isinstance(result, Header)}
        with pool.lock:
            # A read that began before a clear or an erasure must not bring its chunks back.
            was_cleared = pool.clears.count != clears or pool.erasures.forbid(batch.tenant, started_at)
            pool.end_tier_read(batch.chunks, places, {} if was_cleared else arrived)
            self._pin_for_searches(batch)
        tier.record_results(results, batch.tenant)
        seconds = time.monotonic() - started_at
        tier.record_transfer("read", sum(batch.chunks[key].chunk_bytes for key in arrived), seconds)

    def _pin_for_searches(self, batch: Batch) -> None:
        for search in batch.searches:
            self._pool.pin_cached(
                search.ticket, [item for item in batch.chunks.items() if item[0] in search.tiers_with_key]
            )
