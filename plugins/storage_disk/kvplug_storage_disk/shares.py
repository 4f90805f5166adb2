"""Fair shares: which tenant must give up a chunk when room is needed, and which of its chunks are the oldest.

Only the files' names record tenants. So a census may be off, by its sampling error and by what other processes have
changed since. A writer that may be over its share within that margin evicts its own chunks.
"""

import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import kvplug
from kvplug_storage_disk.census import Census, Censuses
from kvplug_storage_disk.folder import SHARDS, Folder
from kvplug_storage_disk.ledger import Ledger, LedgerFile
from kvplug_storage_disk.oldest import Oldest
from kvplug_storage_disk.uses import Uses

_CENSUS_FILES = 2048
_SAMPLE_FILES, _SAMPLE_NAMES = 512, 8192
_FILES_PER_VICTIM = 32
# A new census is taken when unseen changes reach a quarter of the share, clamped to these fractions of the tier's size.
_MIN_UNSEEN, _MAX_UNSEEN = 1 / 256, 1 / 16


@dataclass
class Request:
    """A request for room: by one write, or by the background thread if there is no key."""

    key: bytes | None = None
    room: int = 0
    has_taken_census: bool = False
    tenants_without_victims: set[str] = field(default_factory=set)


@dataclass
class Victims:
    """Where the next chunk to evict comes from."""

    chunks: deque[tuple[int, bytes]]
    """The chunks as (last use, key), oldest first. Take from it only under the ledger's lock."""
    find_more: Callable[[], bool]
    """Call it without the ledger's lock when `chunks` is empty. Returns False if no more can be found."""
    few: int = 0
    """When only this many chunks are left, the next scan should begin."""
    tenant: str | None = None
    """The tenant whose chunks these are, or None if they are the oldest of all tenants."""


class OldestByTenant:
    """What one scan gathers for the tenants that may have to give up chunks."""

    def __init__(self, tenants: set[str], limit: int) -> None:
        self.tenants = {tenant: Oldest(max(limit // len(tenants), 1)) for tenant in tenants}

    def add(self, chunks: list[tuple[int, bytes]]) -> None:
        for chunk in chunks if self.tenants else ():
            if oldest := self.tenants.get(kvplug.tenant_of(chunk[1])):
                oldest.add([chunk])


class Shares:
    def __init__(
        self, folder: Folder, size: int, ledger: LedgerFile, uses: Uses, scan_if_small: Callable[[], bool]
    ) -> None:
        self._folder, self._size, self._ledger, self._uses = folder, size, ledger, uses
        self._scan_if_small = scan_if_small
        self.share: float | None = None
        self.censuses = Censuses()
        # By tenant, the `chunks` and `few` of `Victims`.
        self._victims: dict[str, tuple[deque[tuple[int, bytes]], int]] = {}
        self._sampling = threading.Lock()
        self._unsampled: Iterator[bytes] = iter(())

    def choose(self, ledger: Ledger, request: Request) -> Victims | None:
        """Chooses the tenant to evict from. None if no tenant is over its share. Call it under the ledger's lock."""
        if (share := self.share) is None:
            return None
        census = self.censuses.latest
        unseen = census.unseen_bytes(ledger) if census else 0
        is_stale = unseen > self._size * min(max(share / 4, _MIN_UNSEEN), _MAX_UNSEEN)
        if census is None or (is_stale and not request.has_taken_census):
            return Victims(deque(), partial(self._take_census, request, census))
        # Without the folders' own bytes, or in a small tier two tenants could never each reach a half.
        limit = share * (self._size - ledger.folder_bytes)
        for tenant in _tenants_to_evict_from(census, unseen, limit, request):
            if tenant not in request.tenants_without_victims:
                chunks, few = self._victims.get(tenant, (deque(), 0))
                return Victims(chunks, partial(self._find_victims, tenant, request), few, tenant)
        if request.key and census.held(kvplug.tenant_of(request.key)) + request.room > limit:
            return Victims(deque(), lambda: False)
        return None

    def begin_scan(self, max_victims: int) -> OldestByTenant:
        return OldestByTenant(self._large_tenants(), max_victims)

    def end_scan(self, gathered: OldestByTenant, oldest_of_all: deque[tuple[int, bytes]], began: int) -> Iterator[None]:
        found: dict[str, deque[tuple[int, bytes]]] = {}
        for tenant, oldest in gathered.tenants.items():
            found[tenant] = yield from oldest.in_order(began)
        # A tenant that was not known to be large may have chunks among the oldest of all.
        others = {tenant: deque[tuple[int, bytes]]() for tenant in self._large_tenants() - found.keys()}
        for chunk in oldest_of_all if others else ():
            if (chunks := others.get(kvplug.tenant_of(chunk[1]))) is not None:
                chunks.append(chunk)
        self._victims = {tenant: (chunks, len(chunks) // 4) for tenant, chunks in (found | others).items()}
        self._unsampled = iter(())

    def close(self) -> None:
        self._unsampled = iter(())  # it has a folder open
        self._victims = {}

    def _large_tenants(self) -> set[str]:
        share, census = self.share, self.censuses.latest
        return set(census.holding_more_than(share * self._size / 2)) if census and share is not None else set()

    def _take_census(self, request: Request, stale: Census | None) -> bool:
        request.has_taken_census = True
        with self._sampling:
            if self.censuses.latest is stale and not self._scan_if_small():
                with self._ledger.locked() as ledger:
                    changes = [shard.changes for shard in ledger.shards]
                    total = ledger.file_bytes if ledger.is_counted else self._size
                # Whole shards, since some file systems list in the order of writing, and so tenant by tenant.
                keys: list[bytes] = []
                for shard in random.sample(range(SHARDS), SHARDS):
                    keys += self._folder.keys(shard) if len(keys) < _CENSUS_FILES else ()
                sample = self._folder.files_of(random.sample(keys, min(len(keys), _CENSUS_FILES)))
                self.censuses.estimate(sample, total, changes)
        return True

    def _find_victims(self, tenant: str, request: Request) -> bool:
        """Takes the oldest chunks of a sample, until a scan has found the tenant's oldest chunks."""
        with self._sampling:
            if not self._has_victims(tenant) and not (self._scan_if_small() and self._has_victims(tenant)):
                chunks = sorted(self._uses.of_files(self._folder.files_of(self._sample_keys(tenant))))
                self._victims[tenant] = deque(chunks[: len(chunks) // _FILES_PER_VICTIM + 1]), 0
                if not chunks:
                    request.tenants_without_victims.add(tenant)
        return True

    def _has_victims(self, tenant: str) -> bool:
        return bool(self._victims.get(tenant, [None])[0])

    def _sample_keys(self, tenant: str) -> set[bytes]:
        """Some of a tenant's keys, from where the last sample ended. Empty only if the whole folder has none."""
        keys: set[bytes] = set()
        for is_from_start in False, True:
            if is_from_start:
                self._unsampled = (key for shard in range(SHARDS) for key in self._folder.keys(shard))
            for listed, key in enumerate(self._unsampled):
                if kvplug.tenant_of(key) == tenant:
                    keys.add(key)
                if len(keys) >= _SAMPLE_FILES or (keys and listed >= _SAMPLE_NAMES):
                    return keys
        return keys


def _tenants_to_evict_from(census: Census, unseen: float, limit: float, request: Request) -> list[str]:
    """First the tenants surely over their share, then the writer if it may be over, then those probably over."""
    over, writers = census.holding_more_than(limit), []
    if request.key:
        held = census.held(writer := kvplug.tenant_of(request.key))
        if held and held + request.room > limit:
            over[writer] = held + request.room
        if held and held + request.room + unseen + census.sampling_error(held) > limit:
            writers.append(writer)
    largest_first = sorted(over, key=over.__getitem__, reverse=True)
    surely = [tenant for tenant in largest_first if over[tenant] - unseen - census.sampling_error(over[tenant]) > limit]
    return surely + writers + largest_first
