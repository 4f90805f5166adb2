"""One backing tier, and what the service knows about it."""

import asyncio
import math
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, TypeVar

import msgspec

from kvplug.core.backing import inventory, untrimmed
from kvplug.core.backing.caller import TierCall, TierCaller
from kvplug.core.backing.long_jobs import run_long_job
from kvplug.core.backing.sealed import EncodingError, Outgoing, ReadResult, SealedTier
from kvplug.core.backing.search import Search
from kvplug.core.backing.sweeper import Sweeper
from kvplug.core.contents import TierCleared
from kvplug.core.envelope import DamagedError, ExpiredError, Origin, UnknownFormatError, WrongKeyError
from kvplug.core.errors import UnavailableError
from kvplug.core.keys import KEY_BYTES
from kvplug.core.observe.recorder import Recorder
from kvplug.core.pool.pool import Pool
from kvplug.core.prompt import ShardsByKey
from kvplug.core.registry import Shard
from kvplug.core.status import Cause, TierStatus
from kvplug.core.tiers import BackingLimits, BackingTier, Location, Usage, WorkerReadTier

T = TypeVar("T")

# The share of the pool that a tier's reads may pin. Its writes may pin as much again.
_IN_FLIGHT_SHARE = 0.25
_MAX_BATCH_BYTES = 16 * 1024**2
MAX_BATCH_CHUNKS = 1024
"""Limits how long one batch holds the pool's lock."""
_MAX_DISTRUSTED = 2**13
# A throttled tier may call a key absent although it has it, so an absent key is distrusted only this long.
_DISTRUST_VANISHED_SECONDS = 10.0
_WAIT_FOR_TOUCH_SECONDS = 0.05
_MAX_WAITING_BACKGROUND_CALLS = 1024
# One step of a job may take this many times `call_seconds`, since a clear may have to list everything.
_JOB_STEP_TIMEOUT_FACTOR = 12


class TierState:
    def __init__(self, name: str, sealed: SealedTier, limits: BackingLimits, pool: Pool, recorder: Recorder) -> None:
        self.name, self.sealed, self.plugin, self.faults = name, sealed, sealed.tier, pool.faults
        self._pool, self._recorder = pool, recorder
        self.settings = (sealed, limits, sealed.max_age_seconds)
        self.is_read_by_workers = isinstance(self.plugin, WorkerReadTier)
        self.wants_touches = type(self.plugin).touch is not BackingTier.touch
        self.io_path = "no worker has used it yet" if self.is_read_by_workers else ""
        self.max_pinned_bytes = int(pool.index.tier.capacity * _IN_FLIGHT_SHARE)
        self.batch_bytes = min(_MAX_BATCH_BYTES, self.max_pinned_bytes // limits.threads)

        def caller(what: str, threads: int = limits.threads, limit: float = math.inf) -> TierCaller:
            return TierCaller(f"{what} tier {name!r}", threads, limits.call_seconds, pool.faults, limit)

        self.probes, self.reads = caller("probing"), caller("reading", limit=self.max_pinned_bytes)
        """The size of a probe is in keys, and that of a read in bytes."""
        self.writes = caller("writing")
        sealed.expect_calls(at_once=2 * limits.threads)
        self._background, self._polls = caller("tending", threads=1), caller("polling", threads=1)
        self._max_wait = _JOB_STEP_TIMEOUT_FACTOR * limits.call_seconds
        self.clearing = 0
        """How many clears are running. While it is not 0, no read or write begins."""
        self.counts: Counter[str] = Counter()
        self.distrusted: OrderedDict[bytes, Cause] = OrderedDict()
        """Keys that the tier said it had and did not deliver, each with its miss cause.

        The tier is not asked for them again for a while. A damaged one is not asked for until it has been rewritten.
        """
        self._usage = Usage()
        self._waiting_background_calls = self._swept_chunks = 0
        self._touched = threading.Event()  # set once the latest touch has ended
        self._touched.set()
        self._sweeper = Sweeper(name, sealed, pool.faults, self._record_expired) if sealed.max_age_seconds else None

    def is_down_for_lookups(self) -> bool:
        """Whether probes or reads are failing. Asking also starts a trial in the background, if one is due."""
        self.probes.start_trial_if_due()
        self.reads.start_trial_if_due()
        return self.probes.is_down or self.reads.is_down

    def probe_call(self, keys: Sequence[bytes], search: Search) -> TierCall[list[bool]]:
        # If no read through the pool follows, the probe itself must check that the chunks can be used.
        is_promised = search.probe_only or (self.is_read_by_workers and not search.pooled)
        ask = partial(self.sealed.contains, tenant=search.tenant, only_usable=is_promised)
        return TierCall(
            lambda: untrimmed.contains(ask, keys, search.untrimmed_namespaces),
            trial=lambda: self.sealed.contains(keys[:1]),
        )

    def read_trial(self, key: bytes, tenant: str) -> Callable[[], object]:
        """A trial read into separate memory, so that it pins none of the pool if it hangs."""
        return lambda: self.sealed.check(self.sealed.names.as_last_found([key], tenant)[0])

    def write_call(
        self,
        chunks: ShardsByKey,
        locations: Mapping[bytes, Location],
        on_done: Callable[[dict[bytes, bool] | None], None],
    ) -> TierCall[dict[bytes, bool]]:
        """The call's result says, for each key that the tier lacked, whether the write worked.

        A result of None means that the whole call failed, and may be retried.
        """
        values = {key: self._outgoing(shard, locations[key]) for key, shard in chunks.items()}
        distrusted, began = {key for key in chunks if key in self.distrusted}, time.monotonic()

        cannot_encode, touched = False, self._touched

        def write() -> dict[bytes, bool]:
            nonlocal cannot_encode
            # Wait for the latest touch: it tells a full tier whether this chunk is newer than the chunks that it would
            # evict.
            if not touched.wait(_WAIT_FOR_TOUCH_SECONDS):
                touched.set()
            try:
                return self.sealed.write(values, distrusted)
            except EncodingError:
                cannot_encode = True
                raise

        def finish(results: dict[bytes, bool] | None) -> None:
            written = [key for key, worked in (results or {}).items() if worked]
            self.record_write(written, dropped=0)
            if self._sweeper:
                origins, names = {key: values[key].origin for key in written}, self.sealed.names
                self._sweeper.add((names.of([key], it.tenant)[0], it.stored_at) for key, it in origins.items())
            self.record_transfer("write", sum(chunks[key].chunk_bytes for key in written), time.monotonic() - began)
            on_done(dict.fromkeys(chunks, False) if cannot_encode else results)

        return TierCall(write, finish)

    def record_results(self, results: Mapping[bytes, ReadResult], tenant: str) -> None:
        """Counts the results of one read, and deletes the chunks that were damaged or expired."""
        vanished = [key for key, result in results.items() if result is None]
        errors = {key: result for key, result in results.items() if isinstance(result, DamagedError)}
        expired = [key for key, error in errors.items() if isinstance(error, ExpiredError)]
        damaged = {key: error for key, error in errors.items() if not isinstance(error, ExpiredError)}
        self.record_read(len(results) - len(vanished) - len(errors), vanished, list(damaged), expired)
        for error in damaged.values():
            if isinstance(error, WrongKeyError):
                self.faults.record(f"decrypting a chunk of tier {self.name!r}", error, log_once=True)
            else:
                self.faults.record(f"verifying a chunk of tier {self.name!r}", error)
        if damaged:
            self.delete([key for key, error in damaged.items() if not isinstance(error, UnknownFormatError)], tenant)
        self.sweep(expired, tenant)

    def record_read(self, chunks: int, vanished: list[bytes], damaged: list[bytes], expired: list[bytes]) -> None:
        self.counts.update(read=chunks, vanished=len(vanished), damaged=len(damaged), expired=len(expired))
        self.distrusted.update(dict.fromkeys(vanished, "evicted"))
        self.distrusted.update(dict.fromkeys(expired, "expired"))
        if gone := vanished + expired:
            asyncio.get_running_loop().call_later(_DISTRUST_VANISHED_SECONDS, self._trust_again, gone)
        self.distrusted.update(dict.fromkeys(damaged, "damaged"))
        while len(self.distrusted) > _MAX_DISTRUSTED:
            self.distrusted.popitem(last=False)
        self._record_removed(gone + damaged)

    def record_write(self, keys: list[bytes], dropped: int) -> None:
        self.counts.update(written=len(keys), dropped=dropped)
        for key in keys:
            self.distrusted.pop(key, None)
        with self._pool.lock:
            self._recorder.stored(self.name, keys)

    def record_transfer(self, operation: Literal["read", "write"], size: int, seconds: float) -> None:
        self._recorder.transferred(self.name, operation, size, seconds)

    def delete(self, keys: list[bytes], tenant: str) -> None:
        """Deletes damaged chunks, so that other servers which share the store do not read them too."""
        names = self.sealed.names.as_last_found
        self._call_in_background(
            lambda: self.plugin.delete(names([key for key in keys if key in self.distrusted], tenant))
        )

    def sweep(self, expired: list[bytes], tenant: str) -> None:
        """Hands expired chunks to the sweeper.

        It checks them again first, since a store may be about to replace them.
        """
        if self._sweeper:
            self._sweeper.add((name, 0) for name in self.sealed.names.as_last_found(expired, tenant))

    def touch(self, keys: list[bytes], tenant: str) -> None:
        def touch() -> None:
            try:
                self.plugin.touch(self.sealed.names.as_last_found(keys, tenant))
            finally:
                touched.set()

        if self.wants_touches:
            touched = self._touched = threading.Event()
            self._call_in_background(touch)

    def poll(self) -> None:
        def ask() -> list[bytes]:
            self._usage = msgspec.convert(msgspec.structs.asdict(self.plugin.usage()), Usage)
            return [name[:KEY_BYTES] for name in msgspec.convert(list(self.plugin.evicted()), list[bytes])]

        def record_evictions(evicted: list[bytes] | None) -> None:
            if evicted:
                self.counts["evicted"] += len(evicted)
                with self._pool.lock:
                    self._recorder.removed(self.name, evicted, were_evicted=True)

        if not self._polls.running:
            self._polls.call(lambda: TierCall(ask, record_evictions))

    async def clear(self, prefix: bytes, tenant: str | None = None, dry_run: bool = False) -> TierCleared:
        job = partial(inventory.clear, self.name, self.sealed, prefix, tenant, dry_run)
        try:
            result = await self.run_job("clearing", job)
        except UnavailableError as error:
            result = TierCleared(self.name, None, error=str(error))
        if tenant is None and not dry_run:
            with self._pool.lock:
                self._recorder.cleared(self.name, prefix)
        return result

    async def run_job(self, what: str, job: Callable[[inventory.JobProgress], T]) -> T:
        """Runs a function from `inventory`. Raises UnavailableError if it fails or stops making progress."""
        return await run_long_job(
            f"{what} tier {self.name!r}",
            lambda progress: job(inventory.JobProgress(progress, self._record_removed)),
            self._max_wait,
            self.faults,
        )

    def status(self, waiting_writes: int) -> TierStatus:
        counts, callers = self.counts.copy(), (self.probes, self.reads, self.writes, self._polls)
        return TierStatus(
            name=self.name,
            capacity_bytes=self._usage.capacity_bytes,
            used_bytes=self._usage.used_bytes,
            chunks=self._usage.chunks,
            stored_chunks=counts["written"],
            evicted_chunks=counts["evicted"],
            healthy=not any(caller.is_failing for caller in callers),
            way=self.io_path,
            expired_chunks=counts["expired"] + self._swept_chunks,
            largest_tenants=dict(Counter(self._usage.largest_tenants).most_common(10)),
            details={
                "read_chunks": counts["read"],
                "damaged_chunks": counts["damaged"],
                "vanished_chunks": counts["vanished"],
                "dropped_writes": counts["dropped"],
                "waiting_writes": waiting_writes,
                "stuck_calls": sum(caller.stuck for caller in callers),
            },
        )

    async def retire(self) -> None:
        """Stops starting reads and writes, and closes the tier once its calls have ended or passed their deadline."""
        self.clearing += 1
        while not all(
            caller.is_idle for caller in (self.probes, self.reads, self.writes, self._background, self._polls)
        ):
            await asyncio.sleep(_WAIT_FOR_TOUCH_SECONDS)
        self.close()

    def close(self) -> None:
        for caller in (self.probes, self.reads, self.writes, self._background, self._polls):
            caller.close()
        if self._sweeper:
            self._sweeper.close()

    def _outgoing(self, shard: Shard, location: Location) -> Outgoing:
        index, identity = self._pool.index, shard.identity
        stored_at, tenant = index.origins.time_at(location), index.origins.tenant_at(location)
        origin = Origin(stored_at, tenant, identity.name, identity.revision)
        return Outgoing(index.tier.buffers(location, shard.chunk_bytes), shard.layout.dtype, origin)

    def _record_removed(self, keys: list[bytes]) -> None:
        with self._pool.lock:
            self._recorder.removed(self.name, keys, were_evicted=False)

    def _record_expired(self, keys: list[bytes]) -> None:
        with self._pool.lock:
            self._swept_chunks += len(keys)
            self._recorder.expired(self.name, keys)

    def _trust_again(self, keys: list[bytes]) -> None:
        for key in keys:
            if self.distrusted.get(key) in ("evicted", "expired"):
                del self.distrusted[key]

    def _call_in_background(self, action: Callable[[], None]) -> None:
        """Queues a call that nobody waits for. It is dropped if too many are queued."""

        def done(_: "asyncio.Future[bool | None]") -> None:
            self._waiting_background_calls -= 1

        if self._waiting_background_calls < _MAX_WAITING_BACKGROUND_CALLS:
            self._waiting_background_calls += 1
            self._background.call(lambda: _plain_call(action)).add_done_callback(done)


def _plain_call(action: Callable[[], None]) -> TierCall[bool]:
    def work() -> bool:
        action()
        return True

    return TierCall(work)
