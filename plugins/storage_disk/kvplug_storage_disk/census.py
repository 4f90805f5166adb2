"""How much room each large tenant takes: what a scan or a sample counted, plus this process's changes since."""

import heapq
import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import itemgetter

import kvplug
from kvplug_storage_disk.folder import SHARDS, File, shard_of
from kvplug_storage_disk.ledger import Ledger

# Small tenants are forgotten when there are too many. A large one's files are spread over the listing, so it is kept.
_KEPT_TENANTS, _MAX_TENANTS = 1024, 4096
_STANDARD_DEVIATIONS = 4


class Census:
    def __init__(self, bytes_per_sampled_file: float = 0) -> None:
        self._bytes_per_sampled_file = bytes_per_sampled_file  # 0 if every file is counted
        self._lock = threading.Lock()
        self._held: dict[str, int] = {}
        self._changes_before: list[int] = []  # each shard's `changes` in the ledger when its listing began
        self._own_changed_bytes = self._largest_file = 0

    def count(self, files: Iterable[File], scale: float = 1) -> None:
        with self._lock:
            for file in files:
                self._held[file.tenant] = self._held.get(file.tenant, 0) + int(file.room * scale)
                self._largest_file = max(self._largest_file, file.room)
            self._forget_small_tenants()

    def end_shard(self, changes_before: int) -> None:
        """Call it when the next shard has been counted. From then on, `note_change` adds that shard's changes."""
        self._changes_before.append(changes_before)

    def note_change(self, key: bytes, room: int, changed_bytes: int) -> None:
        if shard_of(key) < len(self._changes_before):
            tenant = kvplug.tenant_of(key)
            with self._lock:
                self._held[tenant] = max(self._held.get(tenant, 0) + room, 0)
                self._own_changed_bytes += changed_bytes
                self._forget_small_tenants()

    def held(self, tenant: str) -> int:
        return self._held.get(tenant, 0)

    def holding_more_than(self, size: float) -> dict[str, int]:
        with self._lock:
            return {tenant: held for tenant, held in self._held.items() if held > size}

    def largest(self, count: int) -> dict[str, int]:
        return dict(heapq.nlargest(count, self.holding_more_than(0).items(), itemgetter(1)))

    def sampling_error(self, held: int) -> float:
        """The margin of error of a tenant's `held` bytes, given that only a sample of the files was counted."""
        step = self._bytes_per_sampled_file
        return _STANDARD_DEVIATIONS * math.sqrt((held + step) * step)

    def unseen_bytes(self, ledger: Ledger) -> float:
        """The most by which a tenant's figure can be off through unseen changes, such as other processes'."""
        shards = list(zip(ledger.shards, self._changes_before, strict=True))
        if any(shard.changes < before for shard, before in shards):  # the ledger was lost meanwhile
            return math.inf
        changed = sum(shard.changed_bytes(before, self._largest_file or shard.file_bytes) for shard, before in shards)
        return max(changed - self._own_changed_bytes, 0)

    def _forget_small_tenants(self) -> None:
        if len(self._held) > _MAX_TENANTS:
            self._held = dict(heapq.nlargest(_KEPT_TENANTS, self._held.items(), itemgetter(1)))


class Censuses:
    """The latest census, and those that scans are still taking."""

    def __init__(self) -> None:
        self.latest: Census | None = None
        self._unfinished: set[Census] = set()

    @contextmanager
    def taking(self) -> Iterator[Census]:
        """A new census to fill. It becomes the latest if the block runs to its end."""
        self._unfinished.add(census := Census())
        try:
            yield census
            self.latest = census
        finally:
            self._unfinished.discard(census)

    def estimate(self, sample: list[File], total_bytes: int, changes_before: list[int]) -> None:
        census = Census(total_bytes / max(len(sample), 1))
        census.count(sample, total_bytes / max(sum(file.room for file in sample), 1))
        for shard in range(SHARDS):
            census.end_shard(changes_before[shard])
        self.latest = census

    def note_change(self, key: bytes, room: int, changed_bytes: int | None = None) -> None:
        """Call it under the ledger's lock.

        The key's tenant now takes `room` more bytes, and the ledger noted `changed_bytes`.
        """
        for census in {*self._unfinished.copy(), self.latest}:
            if census:
                census.note_change(key, room, abs(room) if changed_bytes is None else changed_bytes)
