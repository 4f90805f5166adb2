"""Writes a tier's backlog."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kvplug.core.backing.backlog import RANK_WAIT_SECONDS, Backlog, Row
from kvplug.core.backing.caller import TierCall
from kvplug.core.backing.tier_state import MAX_BATCH_CHUNKS, TierState
from kvplug.core.pool.pool import Pool
from kvplug.core.pool.tickets import PendingStore
from kvplug.core.prompt import ShardsByKey
from kvplug.core.registry import Shard
from kvplug.core.tiers import BackingLimits, Location

# A row whose writes have failed for this long is dropped, since the row itself may be what the tier cannot take.
_RETRY_SECONDS = 60.0
# How long a flush waits for calls that are already overdue.
_OVERDUE_WAIT_SECONDS = 1.0


@dataclass(eq=False)
class _Batch:
    """The keys of one call. They are pinned until the call has really ended."""

    chunks: ShardsByKey
    locations: dict[bytes, Location]
    rows: dict[bytes, Row]
    place: int
    has_begun: bool = False
    has_worked: bool = False


class Writer:
    """Rows are pinned whole before their first key is written, so that the tier gets all of a row or none."""

    def __init__(self, tier: TierState, pool: Pool, limits: BackingLimits) -> None:
        self._tier, self._pool, self._threads = tier, pool, limits.threads
        self.backlog = Backlog(pool.index, limits.write_queue, lambda keys: tier.counts.update(dropped=keys))
        self._under_way: set[_Batch] = set()
        self._overdue: set[_Batch] = set()
        self._pinned_bytes = 0
        self._hangs = 0
        self._progress = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, store: PendingStore, offered: Sequence[tuple[int, Shard]], alone: bool) -> None:
        digests, batches = store.span.digests, self._under_way
        new = [
            (chunk, shard)
            for chunk, shard in offered
            if not any(shard.namespace + digests[chunk] in batch.chunks for batch in batches)
        ]
        self.backlog.offer(store.registered.deployment, store.span, new, alone)
        self.resume()

    def resume(self) -> None:
        """Starts as many writes as the tier may run now, and sets a timer if the rest must wait."""
        tier, backlog = self._tier, self.backlog
        if not backlog.first():
            backlog.stop_gathering(RANK_WAIT_SECONDS)
        # One call is enough to find out whether a failing tier is back.
        limit = 1 if tier.writes.breaker.is_open else self._threads
        while len(self._under_way) < limit and not (tier.clearing or tier.writes.is_down) and self._write_some():
            pass
        self._progress.set()
        pause = tier.writes.breaker.pause_left if backlog.first() else RANK_WAIT_SECONDS / 4 * backlog.is_gathering
        if pause and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(pause, self._wake_up)

    def forget(self, prefix: bytes, tenant: str | None = None) -> None:
        self.backlog.forget(prefix, tenant)
        for batch in self._under_way | self._overdue:  # so that a failed write does not queue them again
            batch.rows = {key: row for key, row in batch.rows.items() if not row.is_cleared_by(prefix, tenant)}
        self._progress.set()

    async def wait_for_calls(self) -> None:
        """Waits until each write that is running now has ended or passed its deadline."""
        begun = set(self._under_way)
        while not begun.isdisjoint(self._under_way):
            await self._next_progress()

    async def flush(self, *, may_drop: bool = True) -> None:
        """Waits until everything that is queued now has been written or dropped. Later stores do not prolong the wait.

        A failing tier gets one more try. If that try fails, the rows are dropped. If it hangs, they stay queued.
        """
        backlog, breaker, hangs = self.backlog, self._tier.writes.breaker, self._hangs
        backlog.stop_gathering()
        last = backlog.next_place()
        breaker.end_pause()
        self.resume()
        while self._hangs == hangs and (may_drop or not breaker.is_open):
            while breaker.pause_left and (row := backlog.first()) and row.place < last:
                backlog.drop(backlog.take_first(), len(row.shards))
            places = [item.place for item in (*self._under_way, *self._overdue, backlog.first()) if item]
            if min(places, default=last) >= last:
                return
            is_stuck = not (self._under_way or self._tier.clearing)
            if not await self._next_progress(_OVERDUE_WAIT_SECONDS if is_stuck else None):
                return

    def write_through(self, chunks: Mapping[bytes, tuple[Shard, Location]]) -> "asyncio.Future[bool]":
        """Writes chunks that the caller has pinned, ahead of the queue. They get one try, and are then unpinned."""
        batches = self._submit_in_batches(chunks, {})
        for key, (shard, _) in chunks.items():
            self.backlog.allow_tails((shard.deployment, key[len(shard.namespace) :]))

        async def wait() -> bool:
            while not self._under_way.isdisjoint(batches):
                await self._next_progress()
            return all(batch.has_worked for batch in batches)

        return asyncio.ensure_future(wait())

    async def _next_progress(self, seconds: float | None = None) -> bool:
        self._progress.clear()
        with suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(self._progress.wait(), seconds)
        return False

    def _wake_up(self) -> None:
        self._timer = None
        self.resume()

    def _write_some(self) -> bool:
        with self._pool.lock:
            rows = self._take_rows()
            places = {shard.namespace + row.digest: (shard, row) for row in rows for shard in row.shards}
            locations = self._pool.begin_tier_write({key: shard for key, (shard, _) in places.items()})
        chunks = {key: (shard, locations[key]) for key, (shard, _) in places.items()}
        return bool(self._submit_in_batches(chunks, {key: row for key, (_, row) in places.items()}))

    def _submit_in_batches(
        self, chunks: Mapping[bytes, tuple[Shard, Location]], rows: Mapping[bytes, Row]
    ) -> list[_Batch]:
        batches, size = list[_Batch](), 0
        for key, (shard, location) in chunks.items():
            if not batches or size >= self._tier.batch_bytes or len(batches[-1].chunks) >= MAX_BATCH_CHUNKS:
                batches.append(_Batch({}, {}, {}, rows[key].place if rows else self.backlog.next_place()))
                size = 0
            batches[-1].chunks[key], batches[-1].locations[key] = shard, location
            if rows:
                batches[-1].rows[key] = rows[key]
            size += shard.size
            self._pinned_bytes += shard.size
        for batch in batches:
            self._submit(batch)
        return batches

    def _take_rows(self) -> list[Row]:
        """Takes at least one batch of rows. If the pool can spare them, goes on up to a row at which a hit can end."""
        backlog, tier, rows = self.backlog, self._tier, list[Row]()
        size = keys = 0
        while row := backlog.first():
            if not backlog.is_usable(row):
                backlog.drop(backlog.take_first(), len(row.shards))
                continue
            is_enough = size >= tier.batch_bytes or keys >= MAX_BATCH_CHUNKS
            if is_enough and (row.previous != rows[-1].digest or _can_end_a_hit(rows)):
                break
            size, keys = size + sum(shard.size for shard in row.shards), keys + len(row.shards)
            if (rows or self._pinned_bytes) and self._pinned_bytes + size > tier.max_pinned_bytes:
                break
            rows.append(backlog.take_first())
        return rows

    def _submit(self, batch: _Batch) -> None:
        def answered(_: object) -> None:
            if not batch.has_begun:  # the breaker has opened meanwhile
                self._finish(batch, None)
            elif batch in self._under_way:
                self._under_way.remove(batch)
                self._overdue.add(batch)
                self._hangs += 1
            self.resume()

        self._under_way.add(batch)
        self._tier.writes.call(lambda: self._begin(batch)).add_done_callback(answered)

    def _begin(self, batch: _Batch) -> TierCall[dict[bytes, bool]]:
        def finish(results: dict[bytes, bool] | None) -> None:
            was_overdue = batch in self._overdue
            self._finish(batch, results)
            if was_overdue:
                self.resume()

        tier_call = self._tier.write_call(batch.chunks, batch.locations, finish)
        batch.has_begun = True
        return tier_call

    def _finish(self, batch: _Batch, results: dict[bytes, bool] | None) -> None:
        with self._pool.lock:
            self._pool.end_tier_write(batch.chunks, batch.locations)
        self._pinned_bytes -= sum(shard.size for shard in batch.chunks.values())
        self._under_way.discard(batch)
        self._overdue.discard(batch)
        batch.has_worked, now = results is not None and all(results.values()), time.monotonic()
        for key, row in batch.rows.items():
            if results is None:
                row.first_failed_at = row.first_failed_at or now
                if now < row.first_failed_at + _RETRY_SECONDS:
                    self.backlog.put_back(row, {batch.chunks[key]})
                    continue
            if results is None or results.get(key) is False:
                self.backlog.drop(row, 1)


def _can_end_a_hit(rows: Sequence[Row]) -> bool:
    """Whether the last of the rows have the windows and states that a hit needs at its end."""
    deployment = rows[-1].deployment
    chunk_tokens = deployment.first.chunk_tokens if deployment.ranks else 0
    for shard in deployment.shards:
        if shard.layout.kind != "full":
            needed = len(shard.layout.needed_chunks(0, len(rows) * chunk_tokens, chunk_tokens))
            if not all(shard in row.shards for row in rows[len(rows) - needed :]):
                return False
    return True
