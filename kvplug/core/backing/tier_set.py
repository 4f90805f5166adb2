"""The backing tiers that are in use, and how a reload replaces them."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from kvplug.core.backing.sealed import SealedTier
from kvplug.core.backing.tier_state import TierState
from kvplug.core.backing.touches import PromptTouches
from kvplug.core.backing.worker_tier import WorkerTier
from kvplug.core.backing.writer import Writer
from kvplug.core.observe.recorder import Recorder
from kvplug.core.pool.pool import Pool
from kvplug.core.tiers import BackingLimits


class TierSet:
    """Only the loop's thread changes it. A reload replaces `tiers` and `writers` whole, so any thread may read them."""

    def __init__(self, tiers: Mapping[str, SealedTier], limits: BackingLimits, pool: Pool, recorder: Recorder) -> None:
        self._pool, self._recorder = pool, recorder
        self.writers: dict[TierState, Writer] = {}
        self.prompt_touches: PromptTouches | None = None
        """None while no tier wants to hear which chunks are used."""
        self.worker_tier: WorkerTier | None = None
        self.retiring: list[asyncio.Task[None]] = []
        """One task for each tier that the latest reload replaced. It ends when that tier has drained and closed."""
        self.retired: list[TierState] = []
        """Replaced tiers whose writes may still land."""
        self.reloads = 0
        self._use(tiers, limits)

    async def replace(self, tiers: Mapping[str, SealedTier], limits: BackingLimits, drain_seconds: float) -> None:
        async def retire(tier: TierState, writer: Writer) -> None:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(writer.flush(), drain_seconds)
            writer.forget(b"")
            await tier.retire()

        before = self.writers
        self._use(tiers, limits)
        self.reloads += 1
        gone = [tier for tier in before if tier not in self.writers]
        self.retired = [*(tier for tier in self.retired if tier.writes.stuck), *gone]
        self.retiring = [asyncio.create_task(retire(tier, before[tier])) for tier in gone]
        await asyncio.gather(*self.retiring)

    def working_writers(self) -> list[Writer]:
        return [writer for tier, writer in self.writers.items() if not (tier.writes.is_failing or tier.clearing)]

    def close(self) -> None:
        for tier in self.tiers:
            tier.close()

    def _use(self, tiers: Mapping[str, SealedTier], limits: BackingLimits) -> None:
        known, writers = {tier.name: tier for tier in self.writers}, {}
        for name, sealed in tiers.items():
            if (old := known.get(name)) and old.settings == (sealed, limits, sealed.max_age_seconds):
                writers[old] = self.writers[old]
                continue
            tier = TierState(name, sealed, limits, self._pool, self._recorder)
            writers[tier] = Writer(tier, self._pool, limits)
            if old:
                tier.counts, tier.io_path = old.counts, old.io_path
            if tier.is_read_by_workers:
                self.worker_tier = self.worker_tier or WorkerTier(tier, self._pool)
                self.worker_tier.tier = tier
        if not self.prompt_touches and any(tier.wants_touches for tier in writers):
            self.prompt_touches = PromptTouches(self._pool.index)
        self.writers, self.tiers, self.limits = writers, list(writers), limits
