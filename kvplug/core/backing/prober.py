"""Asks one tier which of a search's keys it has. It asks in growing waves, so that a miss costs few requests."""

import asyncio
import time
from itertools import compress

from kvplug.core.backing.caller import TierCall
from kvplug.core.backing.search import Search
from kvplug.core.backing.tier_state import MAX_BATCH_CHUNKS, TierState
from kvplug.core.keys import NAMESPACE_BYTES
from kvplug.core.pool.pool import Pool
from kvplug.core.status import Cause

FIRST_WAVE_KEYS, _WAVE_GROWTH = 32, 4
# Waiting this long for a thread is not yet a sign of overload.
_SHORT_WAIT_SECONDS = 0.05


class Prober:
    def __init__(self, tier: TierState, search: Search, pool: Pool) -> None:
        self.tier, self._search, self._pool = tier, search, pool
        self._asked: set[bytes] = set()
        self._wave = FIRST_WAVE_KEYS
        self.has_stopped = False

    def stop(self, cause: Cause) -> None:
        """Stops asking this tier. Keys that it has not been asked about then miss with `cause`."""
        self.has_stopped = True
        self._search.unanswered_cause = self._search.unanswered_cause or cause

    async def probe(self) -> bool:
        """Asks until the tier can add nothing more to the hit. Returns whether it found any new key."""
        search, pool, found, began = self._search, self._pool, False, time.monotonic()
        while not (self.has_stopped or self.tier.clearing or pool.erasures.forbid(search.tenant, search.asked_at)):
            if not search.terms.may_fetch and search.tiers_with_key:
                break  # this search only needs to know whether a tier has more
            if found and time.monotonic() - began > search.seconds_left:  # the reads need time too
                search.stop_growing(pool.index)
            with pool.lock:
                budget = pool.fetch_budget(search.owner, search.ticket)
            if not (keys := search.keys_to_probe(pool.index, self._asked, self._wave, budget)):
                break
            found = await self._ask(keys) or found
            self._wave *= _WAVE_GROWTH
        return found

    async def _ask(self, keys: list[bytes]) -> bool:
        search, tier, is_first = self._search, self.tier, not self._asked
        self._asked.update(keys)
        search.failures.update({key: tier.distrusted[key] for key in keys if key in tier.distrusted})
        keys = [key for key in keys if key not in tier.distrusted]
        if not keys:
            return False
        if tier.is_down_for_lookups():
            self.stop("tier_down")
            return False
        # Overload refuses only a search's first probe. A search that has begun may finish.
        max_wait = self._max_wait(len(keys)) if is_first else search.seconds_left
        if is_first and tier.probes.queue_seconds() > max_wait:
            self._refuse_for_overload()
            return False
        start_by = time.monotonic() + max_wait
        parts = [keys[first : first + MAX_BATCH_CHUNKS] for first in range(0, len(keys), MAX_BATCH_CHUNKS)]
        return any(await asyncio.gather(*(self._ask_part(part, start_by, part is parts[0]) for part in parts)))

    async def _ask_part(self, keys: list[bytes], start_by: float, is_head: bool) -> bool:
        search, tier = self._search, self.tier

        def begin() -> TierCall[list[bool]] | None:
            if is_head and time.monotonic() > start_by:
                self._refuse_for_overload()
            return None if self.has_stopped else tier.probe_call(keys, search)

        flags = await tier.probes.call(begin, len(keys), search.asked_at)
        if flags is None:
            self.stop("tier_down")
            return False
        for key in compress(keys, flags):
            search.sources[key] = tier.name
            # Workers cannot trim a chunk that was stored whole.
            if (
                tier.is_read_by_workers
                and not search.pooled
                and key[:NAMESPACE_BYTES] not in search.untrimmed_namespaces
            ):
                search.left_in_tier.add(key)
            else:
                search.tiers_with_key.setdefault(key, []).append(tier)
        return any(flags)

    def _max_wait(self, keys: int) -> float:
        """How long the first probe may queue: half of the time that would be left after that probe and one read."""
        tier = self.tier
        needed = tier.probes.work_seconds([keys]) + tier.reads.work_seconds([tier.batch_bytes])
        return max((self._search.seconds_left - needed) / 2, _SHORT_WAIT_SECONDS)

    def _refuse_for_overload(self) -> None:
        self.stop("deadline")
        self._search.is_put_off = self._search.terms.can_wait
