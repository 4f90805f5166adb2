"""Runs a search: asks the tiers what they have, and fetches what has room, can arrive in time and is worth loading."""

import time
from collections.abc import Callable, Sequence
from itertools import islice

from kvplug.core.backing.fetcher import Batch, Fetcher, in_batches
from kvplug.core.backing.prober import FIRST_WAVE_KEYS, Prober
from kvplug.core.backing.search import KeySearch, Plan, Search
from kvplug.core.backing.tier_set import TierSet
from kvplug.core.backing.tier_state import TierState
from kvplug.core.pool.pool import Pool
from kvplug.core.prompt import ShardsByKey
from kvplug.core.status import Cause
from kvplug.core.steps import slices, without_pauses

# The share of a search's remaining time that its reads may be expected to take. If they would take longer, the second
# share limits their time in the queue: the tier is better spent on a search that can get its whole hit.
_READ_SHARE, _QUEUE_SHARE = 0.9, 0.25
# A probe that takes more than this share of the prefill's time is skipped, if what it finds would not be loaded.
_CHEAP_PROBE_SHARE = 0.05
_MEASURE_EVERY_SECONDS = 3.0


class Reader:
    def __init__(
        self, in_use: TierSet, pool: Pool, in_background: Callable[[Search, Sequence[TierState]], None]
    ) -> None:
        self._in_use, self._pool, self._in_background = in_use, pool, in_background
        self._fetcher = Fetcher(pool)
        self._measured_at: dict[TierState, float] = {}

    async def run(self, search: Search, tiers: Sequence[TierState] | None = None) -> None:
        """Asks one tier after another, until the pool has all that is of use. It may be cancelled at any time."""
        probers = [Prober(tier, search, self._pool) for tier in tiers or self._in_use.tiers]
        # A later tier may fill the gap at which an earlier one stopped.
        while any([await self._use_tier(prober, search, probers) for prober in probers][1:]):
            pass
        search.is_over = True

    async def _use_tier(self, prober: Prober, search: Search, probers: Sequence[Prober]) -> bool:
        """Probes one tier, and fetches what it has. Returns whether the tier had any new key."""
        if search.is_put_off or prober.has_stopped:
            return False
        if self._skip_without_probing(prober, search):
            return False
        found = await prober.probe()
        search.has_asked_all = search.has_asked_all or prober is probers[-1]
        if not search.terms.may_fetch:
            search.is_put_off = search.is_put_off or bool(search.tiers_with_key)
        # After a failed read another tier may have the chunk, or a shorter hit may need other ones.
        while not search.is_put_off and await self._fetch_some(search, probers):
            found = await prober.probe() or found
        return found

    async def _fetch_some(self, search: Search, probers: Sequence[Prober]) -> bool:
        """Plans one round of reads, and waits for them. Returns False if there is nothing left to try."""
        pool = self._pool
        if search.out_of_room:
            search.is_put_off = search.terms.can_wait
        if search.out_of_room or not (search.tiers_with_key or isinstance(search, KeySearch)):
            return False
        with pool.lock:
            pool.expire_holds()
            without_pauses(pool.finish_unpinning())
            shared = pool.hit_budget(search.owner, search.ticket, self._fetcher.promised)
            budget, search.may_fill_pool = pool.unpinned_bytes if shared is None else shared, shared is None
            budget = min(budget, pool.room_for(search.tenant)) if pool.index.shares else budget
        plan = search.plan(pool.index, budget, self._fetcher.batches)
        search.is_cut_short = plan.is_cut_short
        if plan.is_cut_short and shared is not None and search.terms.can_wait:
            search.is_put_off = True
            return False
        wanted, new = self._pin_and_batch(search, plan)
        for prober in probers:
            if cause := self._why_skip(prober.tier, search, plan, new):
                prober.has_stopped = True
                for key in list(search.tiers_with_key):
                    search.rule_out(prober.tier, key, cause)
                return True
        if shorter := self._plan_for_the_time_left(search, new):
            wanted, new = self._pin_and_batch(search, shorter)
        if wanted:
            await self._fetcher.fetch(search, wanted, new)
        return bool(wanted)

    def _pin_and_batch(self, search: Search, plan: Plan) -> tuple[ShardsByKey, list[Batch]]:
        """Pins the planned chunks that the pool has.

        Returns the others, and batches for those that nobody is fetching.
        """
        pool, chosen = self._pool, list(plan.chunks.items())
        for part in slices(0, len(chosen)):
            with pool.lock:
                pool.pin_cached(search.ticket, chosen[part])
        wanted = {
            key: shard for key, shard in chosen if key in search.tiers_with_key and not pool.index.location_of(key)
        }
        new = {key: shard for key, shard in wanted.items() if key not in self._fetcher.batches}
        return wanted, list(in_batches(new, search.tiers_with_key))

    def _why_skip(self, tier: TierState, search: Search, plan: Plan, batches: Sequence[Batch]) -> Cause | None:
        """The cause for not reading these batches from `tier`, or None to read them."""
        if not (sizes := [batch.size for batch in batches if batch.tier is tier]):
            return None
        if tier.is_down_for_lookups():
            return "tier_down"
        queue, work = tier.reads.queue_seconds(), tier.reads.work_seconds(sizes)
        if search.terms.is_better_computed(plan.tokens * sum(sizes) / sum(b.size for b in batches), queue + work):
            self._measure_in_background(
                tier, search, {key: shard for batch in batches for key, shard in batch.chunks.items()}
            )
            return "slow_tier"
        left = search.seconds_left
        if queue + work > left * _READ_SHARE and queue > (0 if search.terms.can_wait else left * _QUEUE_SHARE):
            search.is_put_off = search.terms.can_wait
            return "deadline"
        return None

    def _plan_for_the_time_left(self, search: Search, batches: Sequence[Batch]) -> Plan | None:
        """A shorter plan that can be read before the deadline, or None to keep the present plan.

        If the deadline simply cut a hit off, the hit would lack the windows and states at its new end.
        """
        if not batches:
            return None
        reads, sizes = batches[0].tier.reads, [batch.size for batch in batches]
        seconds = search.seconds_left * _READ_SHARE - reads.queue_seconds()
        if (work := reads.work_seconds(sizes)) <= max(seconds, 0):
            return None
        plan = search.plan(self._pool.index, int(sum(sizes) * max(seconds, 0) / work), self._fetcher.batches)
        return plan if plan.tokens > 0 else None

    def _skip_without_probing(self, prober: Prober, search: Search) -> bool:
        """Whether to skip a tier whose probes are slow, because even a hit on the whole prompt would not be loaded."""
        tier, terms = prober.tier, search.terms
        if not terms.prefill_seconds or tier.is_down_for_lookups() or (tier.is_read_by_workers and not search.pooled):
            return False
        probing = tier.probes.queue_seconds() + tier.probes.work_seconds([FIRST_WAVE_KEYS])
        if terms.may_fetch and probing < search.max_tokens * terms.prefill_seconds * _CHEAP_PROBE_SHARE:
            return False
        best = search.best_case(self._pool.index)
        sizes = [batch.size for batch in in_batches(best.chunks, dict.fromkeys(best.chunks, (tier,)))]
        load = probing + tier.reads.queue_seconds() + tier.reads.work_seconds(sizes)
        if not sizes or not terms.is_better_computed(best.tokens, load):
            return False
        prober.stop("slow_tier")
        self._measure_in_background(tier, search, best.chunks)
        return True

    def _measure_in_background(self, tier: TierState, search: Search, chunks: ShardsByKey) -> None:
        """Reads a few chunks from a skipped tier now and then. Nothing else could show that it has become faster."""
        now = time.monotonic()
        if now < self._measured_at.get(tier, 0) + _MEASURE_EVERY_SECONDS or tier.reads.running:
            return
        self._measured_at[tier] = now
        batches = islice(in_batches(chunks, dict.fromkeys(chunks, (tier,))), self._in_use.limits.threads)
        head = {key: shard for batch in batches for key, shard in batch.chunks.items()}
        seconds = 2 * self._in_use.limits.call_seconds
        self._in_background(KeySearch(head, search.tenant, fetch=True, owner=0, ticket=0, seconds=seconds), [tier])
