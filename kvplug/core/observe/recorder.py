"""Takes one record of each thing that happens, and feeds the counters, the observers and the engines' journals."""

import copy
from typing import Literal

import msgspec

from kvplug.core.calls import CountRequest
from kvplug.core.events import Change, ChunksCleared, ChunksRemoved, ChunksStored, Transferred
from kvplug.core.observe.accounts import Accounts, LookupRecord, RequestKey
from kvplug.core.observe.changes import Journal
from kvplug.core.observe.delivery import EventDelivery
from kvplug.core.observe.loads import Loads
from kvplug.core.observe.workers import Workers
from kvplug.core.status import Counters
from kvplug.core.steps import Steps, slices


class Recorder:
    """The caller holds the pool's lock, except for `transferred`. It is the index's `IndexWatcher`."""

    def __init__(self, pool: str, events: EventDelivery) -> None:
        self.events, self.journal, self.workers, self.loads = events, Journal(pool), Workers(), Loads()
        self._pool, self._accounts = pool, Accounts(pool, events)
        self._pooled_chunks = 0
        self._running_lookups: dict[RequestKey, int] = {}
        self._early_counts: dict[RequestKey, CountRequest] = {}  # they came while a lookup of the request was running

    def begin_lookup(self, request: RequestKey) -> None:
        """The request is not counted before `end_lookup`, or this lookup's record would come too late and stay."""
        self._running_lookups[request] = self._running_lookups.get(request, 0) + 1

    def end_lookup(self, request: RequestKey) -> None:
        if (running := self._running_lookups.pop(request, 0)) > 1:
            self._running_lookups[request] = running - 1
        elif call := self._early_counts.pop(request, None):
            self.count_request(call)

    def looked_up(self, record: LookupRecord) -> Steps[None]:
        # On several hosts a worker makes the lookups, and the scheduler follows the changes.
        follower = None if record.prompt.registered.deployment.host_ranks else record.owner
        if record.owner is not None and self.journal.wants_hits_of(follower):
            yield from self._tell_journal(follower, record)
        if record.is_counted and not record.prompt.registered.registration.purpose:
            yield from self._accounts.count(record)

    def has_seen(self, request: RequestKey | None) -> bool:
        return request in self._accounts.uncounted

    def count_request(self, call: CountRequest) -> None:
        if (call.owner, call.request) in self._running_lookups:
            self._early_counts[call.owner, call.request] = call
        elif call.is_counted:
            self._accounts.count_request((call.owner, call.request), call.tail_tokens, call.end)
        else:
            self._accounts.uncounted.pop((call.owner, call.request), None)

    def stored(self, tier: str, keys: list[bytes]) -> None:
        if keys and (self.events.has_observers or self.journal.is_in_use):
            self._publish(ChunksStored(tier, keys))
        if tier == self._pool:
            self._pooled_chunks += len(keys)
            self._accounts.forget_losses(keys)

    def removed(self, tier: str, keys: list[bytes], *, were_evicted: bool) -> None:
        if keys:
            self._publish(ChunksRemoved(tier, keys))
            self._pooled_chunks -= len(keys) * (tier == self._pool)
            if were_evicted:
                self._accounts.remember_losses(keys, "evicted", self._pooled_chunks)

    def expired(self, tier: str, keys: list[bytes]) -> None:
        self.removed(tier, keys, were_evicted=False)
        self._accounts.remember_losses(keys, "expired", self._pooled_chunks)

    def cleared(self, tier: str, prefix: bytes, chunks: int = 0) -> None:
        self._pooled_chunks -= chunks
        self._publish(ChunksCleared(tier, prefix))

    def dropped(self, keys: list[bytes]) -> None:
        """Records chunks that an engine tried to store when the pool had no room."""
        if keys:
            self._accounts.counters.dropped_chunks += len(keys)
            self._accounts.remember_losses(keys, "no_room", self._pooled_chunks)

    def transferred(self, tier: str, operation: Literal["read", "write"], size: int, seconds: float) -> None:
        if size and self.events.has_observers:
            self.events.emit(Transferred(tier, operation, size, seconds))

    def forget_owner(self, owner: int) -> None:
        self.journal.forget(owner)
        for request in [request for request in self._running_lookups if request[0] == owner]:
            del self._running_lookups[request]
            self._early_counts.pop(request, None)
        for request in [request for request in self._accounts.uncounted if request[0] == owner]:
            self._accounts.count_request(request)

    def counters(self, expired_holds: int) -> Counters:
        counters = copy.deepcopy(self.loads.added_to(self._accounts.counters))
        return msgspec.structs.replace(counters, expired_holds=expired_holds, dropped_events=self.events.dropped)

    def _publish(self, change: Change) -> None:
        self.events.emit(change)
        self.journal.add(change)

    def _tell_journal(self, owner: int | None, record: LookupRecord) -> Steps[None]:
        prompt, search = record.prompt, record.search
        for part in slices(0, record.end // prompt.chunk_tokens, len(prompt.shards)):
            keys = prompt.present_keys(part)
            by_tier = {self._pool: [key for key in keys if key not in search.left_in_tier] if search else keys}
            for key in keys if search else ():
                if search and key in search.sources:
                    by_tier.setdefault(search.sources[key], []).append(key)
            self.journal.add_hit(owner, by_tier)
            yield None
