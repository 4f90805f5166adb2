"""An operator's jobs on the backing tiers: clearing them, erasing a tenant, and listing their chunks."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from msgspec.structs import replace

from kvplug.core.backing import inventory
from kvplug.core.backing.loop import TierLoop
from kvplug.core.backing.tier_set import TierSet
from kvplug.core.backing.tier_state import TierState
from kvplug.core.contents import Listing, TierCleared
from kvplug.core.errors import UnavailableError
from kvplug.core.pool.pool import Pool


class TierAdmin:
    """Any thread may call these methods. Each returns at once, and works on the tiers that `names` lists."""

    def __init__(self, loop: TierLoop, in_use: TierSet, pool: Pool) -> None:
        self._loop, self._in_use, self._pool = loop, in_use, pool
        self._clears: set[Future[Any]] = set()

    def check_not_clearing(self) -> None:
        if not all(clear.done() for clear in list(self._clears)):
            raise UnavailableError("a clear is under way; try again when it has ended")

    def clear(self, names: Sequence[str], prefix: bytes) -> "Future[list[TierCleared]]":
        """`names` may include the pool. The named tiers are neither read nor written until the clear has ended."""
        return self._spawn_clear(lambda: self._clear(names, prefix))

    def erase(
        self, names: Sequence[str], prefix: bytes, tenant: str | None, dry_run: bool
    ) -> "Future[list[TierCleared]]":
        """Removes one tenant's chunks, or with `dry_run` only counts chunks. Other tenants are served meanwhile.

        The caller keeps the tenant from storing until the future is done.
        """

        async def erase(tier: TierState) -> TierCleared:
            if dry_run:
                return await tier.clear(prefix, tenant, dry_run=True)
            self._in_use.writers[tier].forget(prefix, tenant)
            return await self._after_writes(tier, partial(tier.clear, prefix, tenant))

        async def erase_all() -> list[TierCleared]:
            return await asyncio.gather(*(erase(tier) for tier in self._in_use.tiers if tier.name in names))

        return self._spawn_clear(erase_all)

    def list_chunks(self, names: Sequence[str], prefix: bytes, tenant: str | None) -> "Future[Listing]":
        async def list_all() -> Listing:
            listing = Listing([])
            for tier in [tier for tier in self._in_use.tiers if tier.name in names]:
                try:
                    job = partial(inventory.list_chunks, tier.name, tier.sealed, prefix, tenant)
                    listing.counts.extend(await tier.run_job("listing", job))
                except UnavailableError as error:
                    listing.errors[tier.name] = str(error)
            return listing

        return self._loop.spawn(list_all, must_finish=True)

    def _spawn_clear(self, clear: Callable[[], Awaitable[list[TierCleared]]]) -> "Future[list[TierCleared]]":
        async def after_retiring() -> list[TierCleared]:
            # A tier that a reload has replaced may still be writing to the same place.
            if self._in_use.retiring:
                await asyncio.wait(self._in_use.retiring)
            return await clear()

        future = self._loop.spawn(after_retiring, must_finish=True)
        self._clears.add(future)
        future.add_done_callback(self._clears.discard)
        return future

    async def _clear(self, names: Sequence[str], prefix: bytes) -> list[TierCleared]:
        pool, pool_name = self._pool, self._pool.index.name
        writers = {tier: writer for tier, writer in self._in_use.writers.items() if tier.name in names}
        for tier, writer in writers.items():
            tier.clearing += 1
            writer.forget(prefix)
        try:
            with pool.lock:
                of_pool = [TierCleared(pool_name, pool.clears.clear(prefix))] if pool_name in names else []
            clears = (self._after_writes(tier, partial(tier.clear, prefix)) for tier in writers)
            return [*of_pool, *await asyncio.gather(*clears)]
        finally:
            for tier, writer in writers.items():
                tier.clearing -= 1
                writer.resume()

    async def _after_writes(self, tier: TierState, clear: Callable[[], Awaitable[TierCleared]]) -> TierCleared:
        """Clears once the writes under way have ended. A write that landed later would bring a cleared chunk back."""
        in_use = self._in_use
        await in_use.writers[tier].wait_for_calls()
        workers = in_use.worker_tier if tier.is_read_by_workers else None
        writes_ended = workers is None or await workers.wait_for_writes(in_use.limits.call_seconds)
        # A tier from before a reload may have written to the same place, even under another name.
        writes_ended &= not any(
            it.writes.stuck for it in (tier, *in_use.retired) if type(it.plugin) is type(tier.plugin)
        )
        result = await clear()
        return result if writes_ended or result.error else replace(result, error="a write hangs, and may land later")
