"""Stores trickle down to a tier."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Mapping

from kvplug.core.backing.caller import TierCall
from kvplug.core.backing.tier_state import MOST_BATCH_CHUNKS, TierState
from kvplug.core.pool.pool import Pool
from kvplug.core.registry import Shard
from kvplug.core.tiers import BackingLimits


class Writer:
    """The queue holds keys and pins nothing, so a slow tier costs the pool no room: it loses what is evicted first."""

    def __init__(self, tier: TierState, pool: Pool, limits: BackingLimits) -> None:
        self._tier, self._pool, self._limits = tier, pool, limits
        self.waiting: OrderedDict[bytes, tuple[int, Shard]] = OrderedDict()  # with their places in line
        self._places = itertools.count()
        self._batches: dict[int, Mapping[bytes, Shard]] = {}  # under way, by the place of their first key
        self._progress = asyncio.Event()

    def add(self, chunks: Mapping[bytes, Shard]) -> None:
        for key, shard in chunks.items():
            if key in self.waiting or any(key in batch for batch in self._batches.values()):
                continue
            if len(self.waiting) < self._limits.write_queue:
                self.waiting[key] = (next(self._places), shard)
            else:
                self._tier.counts["dropped"] += 1
        self.resume()

    def resume(self) -> None:
        while self.waiting and len(self._batches) < self._limits.threads and not self._tier.clearing:
            self._write_batch()
        self._progress.set()

    def forget(self, prefix: bytes) -> None:
        for key in [key for key in self.waiting if key.startswith(prefix)]:
            del self.waiting[key]
        self._progress.set()

    async def flush(self, *, waiting_too: bool = True) -> None:
        """Wait until what is here now has been written or dropped; later stores do not prolong it."""
        last = next(self._places)
        while any(place < last for place in self._batches) or (waiting_too and self._first_waiting(last) < last):
            self._progress.clear()
            await self._progress.wait()

    def _first_waiting(self, default: int) -> int:
        return next((place for place, _ in self.waiting.values()), default)

    def _write_batch(self) -> None:
        batch: dict[bytes, Shard] = {}
        place, weight = self._first_waiting(0), 0
        while self.waiting and (not batch or weight < self._tier.batch_bytes) and len(batch) < MOST_BATCH_CHUNKS:
            key, (_, shard) = self.waiting.popitem(last=False)
            batch[key] = shard
            weight += shard.size

        def done(outcome: "asyncio.Future[dict[bytes, bool] | None]") -> None:
            if outcome.result() is None:
                self._tier.counts["dropped"] += len(batch)
            del self._batches[place]
            self.resume()

        self._batches[place] = batch
        self._tier.writes.call(lambda: self._begin(batch), weight).add_done_callback(done)

    def _begin(self, batch: dict[bytes, Shard]) -> TierCall[dict[bytes, bool]] | None:
        tier, index = self._tier, self._pool.index
        with self._pool.lock:
            found = self._pool.begin_tier_write(batch)
        for evicted in batch.keys() - found.keys():
            tier.counts["dropped"] += 1
            del batch[evicted]
        if not found:
            return None
        chunks = {
            key: (index.tier.buffers(location, batch[key].chunk_bytes), batch[key].layout.dtype)
            for key, location in found.items()
        }
        distrusted, began = {key for key in found if key in tier.distrusted}, time.monotonic()

        def finish_write(results: dict[bytes, bool] | None) -> None:
            with self._pool.lock:
                self._pool.end_tier_write(batch, found)
            written = [key for key, worked in (results or {}).items() if worked]
            tier.record_write(written, dropped=len(results or ()) - len(written))
            tier.record_transfer("write", sum(batch[key].chunk_bytes for key in written), time.monotonic() - began)

        return TierCall(lambda: tier.sealed.write(chunks, distrusted), finish_write)
