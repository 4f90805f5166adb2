"""What the service's handlers ask of the backing tiers. Any thread may call these methods, and none of them blocks."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import compress
from operator import itemgetter

from kvplug.core.backing.admin import TierAdmin
from kvplug.core.backing.loop import TierLoop
from kvplug.core.backing.reader import Reader
from kvplug.core.backing.sealed import SealedTier
from kvplug.core.backing.search import Search
from kvplug.core.backing.tier_set import TierSet
from kvplug.core.backing.tier_state import TierState
from kvplug.core.backing.worker_tier import WorkerTier
from kvplug.core.errors import ClosedError, InputError
from kvplug.core.observe.recorder import Recorder
from kvplug.core.pool.pool import Pool
from kvplug.core.pool.tickets import PendingStore
from kvplug.core.status import TierStatus
from kvplug.core.steps import Steps
from kvplug.core.tiers import BackingLimits, WorkerIOReport

_POLL_SECONDS = 1.0


class BackingTiers:
    """The methods that return `Steps` are for a handler to run with `yield from`."""

    def __init__(self, tiers: Mapping[str, SealedTier], pool: Pool, recorder: Recorder, limits: BackingLimits) -> None:
        self._pool = pool
        self.in_use = TierSet(tiers, limits, pool, recorder)
        self._reader = Reader(self.in_use, pool, self._search_in_background)
        self._loop = TierLoop(pool.faults, on_stop=self.in_use.close)
        self.admin = TierAdmin(self._loop, self.in_use, pool)
        self._loop.call_soon(self._poll)

    def search(self, search: Search) -> Steps[None]:
        """Runs a search, until it has ended or its time is up."""
        yield (searched := self._loop.spawn(lambda: self._reader.run(search), search.seconds_left))
        searched.result()

    def stored(self, store: PendingStore) -> None:
        """Queues a committed span for every tier, including chunks that the pool already had: a tier may lack them."""
        registered, span, find = store.registered, store.span, self._pool.index.find
        # If a prompt is longer than the pool and has a gap, a touch would leave the gap older than this span.
        is_too_long = span.first * registered.deployment.chunk_size > self._pool.index.tier.capacity
        if (touches := self.in_use.prompt_touches) and not (is_too_long and store.previous != span.previous):
            self.touch(touches.after_store(store), span.context.tenant)
        offered = [
            (chunk, registered.shards[group])
            for group, chunks in span.chunks.items()
            for chunk in compress(chunks, find(registered.shards[group].namespace, [span.digests[at] for at in chunks]))
        ]
        offered.sort(key=itemgetter(0))
        for writer in self.in_use.writers.values():
            self._loop.call_soon(writer.add, store, offered, not (span.is_prompt and registered.has_all_ranks))

    def touch(self, keys: list[bytes], tenant: str) -> None:
        """Tells the tiers that these chunks of one prompt, head first, were used."""
        for tier in self.in_use.tiers:
            if keys and tier.wants_touches:
                self._loop.call_soon(tier.touch, keys, tenant)

    def flush(self) -> "Future[None]":
        return self._loop.spawn(self._flush)

    def status(self) -> list[TierStatus]:
        return [tier.status(writer.backlog.keys) for tier, writer in self.in_use.writers.items()]

    def replace(self, tiers: Mapping[str, SealedTier], limits: BackingLimits, drain_seconds: float) -> "Future[None]":
        """Uses these tiers from now on. Each tier that goes gets `drain_seconds` to finish its queued writes."""
        return self._loop.spawn(lambda: self.in_use.replace(tiers, limits, drain_seconds))

    def close(self) -> None:
        """Pending searches end with what they have found so far. Calls that hang are left behind."""
        self._loop.close()

    # For prompts that are longer than the pool

    @property
    def takes_writes(self) -> bool:
        return any(not tier.writes.is_failing for tier in self.in_use.tiers)

    def wait_for_backlog(self, seconds: float) -> Steps[bool]:
        """Waits until the working tiers have written what is queued now. False if that failed or took too long."""

        async def wait() -> bool:
            await asyncio.gather(*(writer.flush(may_drop=False) for writer in self.in_use.working_writers()))
            return True

        yield (waited := self._loop.spawn(wait, seconds))
        return bool(waited.result()) and self.takes_writes

    def write_through(self, number: int, clears: int, seconds: float) -> Steps[bool]:
        """Writes the chunks of the passage with this ticket number. True if some tier now has them all."""

        async def write() -> bool:
            with self._pool.lock:
                ticket = self._pool.tickets.open.get(number)
                if not ticket or ticket.passing is None or self._pool.clears.count != clears:
                    return False
                if self._pool.erasures.forbid(ticket.tenant, ticket.began):
                    return False
                writers = self.in_use.working_writers()
                for shard, location in [*ticket.passing.values()] * len(writers):
                    self._pool.index.pin([location], shard.size)
            # Each writer ends its own pins, so all must start before this task can be cancelled.
            outcomes = [writer.write_through(ticket.passing) for writer in writers]
            return any(await asyncio.gather(*outcomes))

        yield (written := self._loop.spawn(write, seconds))
        return bool(written.result())

    # For a tier that workers read and write themselves

    def worker_tier(self) -> WorkerTier:
        if self.in_use.worker_tier is None:
            raise InputError("workers read and write none of these tiers")
        return self.in_use.worker_tier

    def record_worker_io(self, report: WorkerIOReport) -> "Future[None]":
        worker_tier = self.worker_tier()
        return self._loop.spawn(lambda: worker_tier.record(report))

    # On the loop's thread

    def _search_in_background(self, search: Search, tiers: Sequence[TierState]) -> None:
        with suppress(ClosedError):
            self._loop.spawn(lambda: self._reader.run(search, tiers), search.seconds_left)

    async def _flush(self) -> None:
        self._touch_saved_prompts(all_of_them=True)
        await asyncio.gather(*(writer.flush() for writer in self.in_use.writers.values()))

    def _poll(self) -> None:
        self._touch_saved_prompts(all_of_them=False)
        for tier in self.in_use.tiers:
            tier.poll()
        asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)

    def _touch_saved_prompts(self, *, all_of_them: bool) -> None:
        if touches := self.in_use.prompt_touches:
            with self._pool.lock:
                due = touches.take_due(all_of_them=all_of_them)
            for prompt in due:
                keys = touches.keys_of(prompt)
                for tier in self.in_use.tiers:
                    tier.touch(keys, prompt.tenant)
