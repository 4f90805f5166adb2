"""The service's side of a tier that workers read and write themselves, as with GPUDirect Storage."""

import asyncio
import time
from collections.abc import Sequence
from itertools import chain

from kvplug.core.backing.tier_state import TierState
from kvplug.core.calls import Context, WorkerWrite
from kvplug.core.pool.pool import Pool
from kvplug.core.tiers import WorkerIOReport

_POLL_SECONDS = 0.005


class WorkerTier:
    def __init__(self, tier: TierState, pool: Pool) -> None:
        self.tier, self._pool = tier, pool
        self._writes: dict[int, set[bytes]] = {}  # the keys of each ticket; some tickets may have ended

    def begin_write(self, owner: int, keys: Sequence[bytes], context: Context) -> WorkerWrite:
        """The caller holds the pool's lock. The worker releases the ticket when no write can land any more."""
        ticket = self._pool.open_lease(owner)
        if self._pool.erasures.forbid(context.tenant, time.monotonic() - context.age_seconds):
            return WorkerWrite(ticket, [], busy=list(keys))
        others = {number: its_keys for number, its_keys in self._writes.items() if number in self._pool.tickets.open}
        busy = set(keys).intersection(chain.from_iterable(others.values()))
        self._writes = {**others, ticket: set(keys) - busy}
        return WorkerWrite(ticket, [key for key in keys if key in self.tier.distrusted], list(busy))

    async def wait_for_writes(self, seconds: float) -> bool:
        """Waits for the workers' writes that have begun. Returns False if some did not end in time."""
        loop = asyncio.get_running_loop()
        begun, deadline = self._writes, loop.time() + seconds
        while (any_open := any(number in self._pool.tickets.open for number in begun)) and loop.time() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        return not any_open

    async def record(self, report: WorkerIOReport) -> None:
        tier = self.tier
        tier.io_path = report.io_path
        if report.hung:
            tier.reads.mark_hung()
        elif report.read or report.written:
            tier.reads.mark_healthy()
        tier.record_write(report.written, report.dropped)
        tier.record_read(report.read, report.vanished, report.damaged, report.expired)
        tier.record_transfer("read" if report.read else "write", report.moved_bytes, report.seconds)
        if report.damaged:
            tier.delete(report.damaged, report.tenant)
        tier.sweep(report.expired, report.tenant)
        if report.used:
            tier.touch(report.used, report.tenant)
