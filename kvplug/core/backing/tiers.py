"""The service's way to the backing tiers. Every method returns at once, from any thread."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import compress
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from kvplug.core.backing import inventory
from kvplug.core.backing.reader import Reader
from kvplug.core.backing.sealed import SealedTier
from kvplug.core.backing.search import Search
from kvplug.core.backing.tier_state import TierState
from kvplug.core.backing.touches import PromptTouches
from kvplug.core.backing.worker_tier import WorkerTier
from kvplug.core.backing.writer import Writer
from kvplug.core.contents import Listing, TierCleared
from kvplug.core.errors import ClosedError, InputError, UnavailableError
from kvplug.core.observe.recorder import Recorder
from kvplug.core.pool.pool import Pool
from kvplug.core.pool.tickets import PendingStore
from kvplug.core.status import TierStatus
from kvplug.core.steps import Steps
from kvplug.core.threads import AnsweringThread
from kvplug.core.tiers import BackingLimits, WorkerIOReport

_POLL_SECONDS = 1.0


class BackingTiers:
    def __init__(self, tiers: Mapping[str, SealedTier], pool: Pool, recorder: Recorder, limits: BackingLimits) -> None:
        self._pool, self._recorder = pool, recorder
        self._writers: dict[TierState, Writer] = {}  # this and `_tiers` are replaced, never changed
        self._touches: PromptTouches | None = None
        self._worker_tier: WorkerTier | None = None
        self._reader = Reader([], pool, limits, self._search_in_background)
        self._use(tiers, limits)
        self._retiring: list[asyncio.Task[None]] = []
        self._retired: list[TierState] = []  # those whose writes may yet land
        self.reloads = 0
        self._clears: set[Future[Any]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._admitting, self._stopped = threading.Lock(), False
        self._loop = asyncio.new_event_loop()
        self._thread = AnsweringThread(target=self._run, name="kvplug tiers", daemon=True)
        self._thread.start()

    @property
    def names(self) -> list[str]:
        return [tier.name for tier in self._tiers]

    @property
    def sealed_tiers(self) -> dict[str, SealedTier]:
        return {tier.name: tier.sealed for tier in self._tiers}

    def replace(self, tiers: Mapping[str, SealedTier], limits: BackingLimits, drain_seconds: float) -> "Future[None]":
        """Uses these tiers from now on. The others get `drain_seconds` for their queued writes."""

        async def retire(tier: TierState, writer: Writer) -> None:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(writer.flush(), drain_seconds)
            writer.forget(b"")
            await tier.retire()

        async def change() -> None:
            before = self._writers
            self._use(tiers, limits)
            self.reloads += 1
            gone = [tier for tier in before if tier not in self._writers]
            self._retired = [*(tier for tier in self._retired if tier.writes.stuck), *gone]
            self._retiring = [asyncio.create_task(retire(tier, before[tier])) for tier in gone]
            await asyncio.gather(*self._retiring)

        return self._spawn(change)

    def check_not_clearing(self) -> None:
        if not all(clear.done() for clear in list(self._clears)):
            raise UnavailableError("a clear is under way; try again when it has ended")

    def search(self, search: Search) -> Steps[None]:
        """For a handler: waits until the search has ended or its time is up."""
        yield (searched := self._spawn(lambda: self._reader.run(search), search.seconds_left))
        searched.result()

    def stored(self, store: PendingStore) -> None:
        """Queues a committed span for every tier, also chunks that were cached already: a tier may have lost them."""
        registered, span, find = store.registered, store.span, self._pool.index.find
        # After a gap in a prompt that is longer than the pool, a touch would leave the gap older than this span.
        is_too_long = span.first * registered.deployment.chunk_size > self._pool.index.tier.capacity
        if self._touches and not (is_too_long and store.previous != span.previous):
            self.touch(self._touches.after_store(store), span.context.tenant)
        offered = [
            (chunk, registered.shards[group])
            for group, chunks in span.chunks.items()
            for chunk in compress(chunks, find(registered.shards[group].namespace, [span.digests[at] for at in chunks]))
        ]
        offered.sort(key=itemgetter(0))
        for writer in self._writers.values():
            self._soon(writer.add, store, offered, not (span.is_prompt and registered.has_all_ranks))

    @property
    def takes_writes(self) -> bool:
        return any(not tier.writes.is_failing for tier in self._tiers)

    def wait_for_backlog(self, seconds: float) -> Steps[bool]:
        """For a handler. True once the tiers that work have taken what is queued for them now."""

        async def wait() -> bool:
            await asyncio.gather(*(writer.flush(may_drop=False) for writer in self._working_writers()))
            return True

        yield (waited := self._spawn(wait, seconds))
        return bool(waited.result()) and self.takes_writes

    def write_through(self, number: int, clears: int, seconds: float) -> Steps[bool]:
        """For a handler: writes the chunks that pass under a ticket. True if some tier has them all."""

        async def write() -> bool:
            with self._pool.lock:
                ticket = self._pool.tickets.open.get(number)
                if not ticket or ticket.passing is None or self._pool.index.clears != clears:
                    return False
                if self._pool.erasures.forbid(ticket.tenant, ticket.began):
                    return False
                writers = self._working_writers()
                for shard, location in [*ticket.passing.values()] * len(writers):
                    self._pool.index.pin([location], shard.size)
            # Started before anything can cancel this, since each writer must end its pins.
            outcomes = [writer.write_through(ticket.passing) for writer in writers]
            return any(await asyncio.gather(*outcomes))

        yield (written := self._spawn(write, seconds))
        return bool(written.result())

    def touch(self, keys: list[bytes], tenant: str) -> None:
        for tier in self._tiers:
            if keys and tier.wants_touches:
                self._soon(tier.touch, keys, tenant)

    def worker_tier(self) -> WorkerTier:
        if self._worker_tier is None:
            raise InputError("workers read and write none of these tiers")
        return self._worker_tier

    def record_worker_io(self, report: WorkerIOReport) -> "Future[None]":
        worker_tier = self.worker_tier()
        return self._spawn(lambda: worker_tier.record(report))

    def flush(self) -> "Future[None]":
        return self._spawn(self._flush)

    def clear(self, names: Sequence[str], prefix: bytes) -> "Future[list[TierCleared]]":
        """`names` may include the pool. No tier among them is read or written meanwhile."""
        return self._spawn_clear(lambda: self._clear(names, prefix))

    def erase(
        self, names: Sequence[str], prefix: bytes, tenant: str | None, dry_run: bool
    ) -> "Future[list[TierCleared]]":
        """Clears one tenant, whom the caller keeps from storing meanwhile, or only counts. Others go on as usual."""

        async def erase(tier: TierState) -> TierCleared:
            if dry_run:
                return await tier.clear(prefix, tenant, dry_run=True)
            self._writers[tier].forget(prefix, tenant)
            return await self._after_writes(tier, partial(tier.clear, prefix, tenant))

        async def erase_all() -> list[TierCleared]:
            return await asyncio.gather(*(erase(tier) for tier in self._tiers if tier.name in names))

        return self._spawn_clear(erase_all)

    def list_chunks(self, names: Sequence[str], prefix: bytes, tenant: str | None) -> "Future[Listing]":
        async def list_all() -> Listing:
            listing = Listing([])
            for tier in [tier for tier in self._tiers if tier.name in names]:
                try:
                    job = partial(inventory.list_chunks, tier.name, tier.sealed, prefix, tenant)
                    listing.counts.extend(await tier.run_job("listing", job))
                except UnavailableError as error:
                    listing.errors[tier.name] = str(error)
            return listing

        return self._spawn(list_all, must_finish=True)

    def status(self) -> list[TierStatus]:
        return [tier.status(writer.backlog.keys) for tier, writer in self._writers.items()]

    def close(self) -> None:
        """Answers what is pending with what there is, and leaves stuck calls behind."""
        self._soon(self._loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _use(self, tiers: Mapping[str, SealedTier], limits: BackingLimits) -> None:
        known, writers = {tier.name: tier for tier in self._writers}, {}
        for name, sealed in tiers.items():
            if (old := known.get(name)) and old.made_for == (sealed, limits, sealed.max_age_seconds):
                writers[old] = self._writers[old]
                continue
            tier = TierState(name, sealed, limits, self._pool, self._recorder)
            writers[tier] = Writer(tier, self._pool, limits)
            if old:
                tier.counts, tier.io_path = old.counts, old.io_path
            if tier.is_read_by_workers:
                self._worker_tier = self._worker_tier or WorkerTier(tier, self._pool)
                self._worker_tier.tier = tier
        if not self._touches and any(tier.wants_touches for tier in writers):
            self._touches = PromptTouches(self._pool.index)
        self._writers, self._tiers, self._limits = writers, list(writers), limits
        self._reader.tiers, self._reader.limits = self._tiers, limits

    def _spawn_clear(self, clear: Callable[[], Awaitable[list[TierCleared]]]) -> "Future[list[TierCleared]]":
        async def after_retiring() -> list[TierCleared]:
            # A tier that has been replaced may still be writing to the same place.
            if self._retiring:
                await asyncio.wait(self._retiring)
            return await clear()

        future = self._spawn(after_retiring, must_finish=True)
        self._clears.add(future)
        future.add_done_callback(self._clears.discard)
        return future

    def _working_writers(self) -> list[Writer]:
        return [writer for tier, writer in self._writers.items() if not (tier.writes.is_failing or tier.clearing)]

    def _search_in_background(self, search: Search, tiers: Sequence[TierState]) -> None:
        with suppress(ClosedError):
            self._spawn(lambda: self._reader.run(search, tiers), search.seconds_left)

    async def _flush(self) -> None:
        self._touch_saved_prompts(all_of_them=True)
        await asyncio.gather(*(writer.flush() for writer in self._writers.values()))

    async def _clear(self, names: Sequence[str], prefix: bytes) -> list[TierCleared]:
        index, writers = (
            self._pool.index,
            {tier: writer for tier, writer in self._writers.items() if tier.name in names},
        )
        for tier, writer in writers.items():
            tier.clearing += 1
            writer.forget(prefix)
        try:
            with self._pool.lock:
                of_pool = [TierCleared(index.name, index.clear(prefix))] if index.name in names else []
            clears = (self._after_writes(tier, partial(tier.clear, prefix)) for tier in writers)
            return [*of_pool, *await asyncio.gather(*clears)]
        finally:
            for tier, writer in writers.items():
                tier.clearing -= 1
                writer.resume()

    async def _after_writes(self, tier: TierState, clear: Callable[[], Awaitable[TierCleared]]) -> TierCleared:
        """A write that landed afterwards would bring back what is older than the clear."""
        await self._writers[tier].wait_for_calls()
        workers = self._worker_tier if tier.is_read_by_workers else None
        writes_ended = workers is None or await workers.wait_for_writes(self._limits.call_seconds)
        # A tier from before a reload may have written to the same place, even under another name.
        writes_ended &= not any(
            it.writes.stuck for it in (tier, *self._retired) if type(it.plugin) is type(tier.plugin)
        )
        result = await clear()
        return result if writes_ended or result.error else replace(result, error="a write hangs, and may land later")

    def _touch_saved_prompts(self, *, all_of_them: bool) -> None:
        if self._touches:
            with self._pool.lock:
                due = self._touches.take_due(all_of_them=all_of_them)
            for prompt in due:
                keys = self._touches.keys_of(prompt)
                for tier in self._tiers:
                    tier.touch(keys, prompt.tenant)

    def _spawn(
        self, work: Callable[[], Coroutine[Any, Any, Any]], seconds: float | None = None, must_finish: bool = False
    ) -> "Future[Any]":
        """Runs work on the tiers' thread. Work that is stopped, by `seconds` or by a close, gives None.

        Cancelling the future stops the work too. With `must_finish`, being stopped is an error.
        """
        future: Future[Any] = Future()

        def ended(task: "asyncio.Task[Any]") -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if task.cancelled() and must_finish:
                error = UnavailableError("the cache closed first, so the tiers may not be clear")
            elif error and not isinstance(error, UnavailableError) and not must_finish:
                self._pool.faults.record("the backing tiers' loop", error)
                error = None
            if not future.set_running_or_notify_cancel():
                return
            if error:
                future.set_exception(error)
            else:
                future.set_result(None if task.cancelled() or task.exception() else task.result())

        def start() -> None:
            task = self._loop.create_task(work())
            self._tasks.add(task)
            task.add_done_callback(ended)
            future.add_done_callback(lambda _: self._soon(task.cancel) if future.cancelled() else None)
            if seconds is not None:
                timer = self._loop.call_later(seconds, task.cancel)
                task.add_done_callback(lambda _: timer.cancel())

        with self._admitting:
            if self._stopped:
                raise ClosedError("the cache is closed")
            self._loop.call_soon_threadsafe(start)
        return future

    def _soon(self, function: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # closed
            self._loop.call_soon_threadsafe(function, *arguments)

    def _poll(self) -> None:
        self._touch_saved_prompts(all_of_them=False)
        for tier in self._tiers:
            tier.poll()
        self._loop.call_later(_POLL_SECONDS, self._poll)

    def _run(self) -> None:
        async def wind_down() -> None:
            while self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.sleep(0)

        self._loop.call_soon(self._poll)
        self._loop.run_forever()
        with self._admitting:
            self._stopped = True
        self._loop.run_until_complete(wind_down())
        self._loop.close()
        for tier in self._tiers:
            tier.close()
