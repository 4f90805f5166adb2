"""Lists the folder, to correct the ledger and to find the chunks to evict. No listing holds the ledger's lock."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from kvplug_storage_disk.folder import SHARDS, File, Folder
from kvplug_storage_disk.ledger import LedgerFile, Shard, try_to_lock
from kvplug_storage_disk.oldest import Oldest
from kvplug_storage_disk.shares import Shares
from kvplug_storage_disk.uses import Uses

MAX_VICTIMS = 2**15
_STEP_FILES = 256
_SAMPLE_FILES, _SAMPLE_VICTIMS = 512, 16


@dataclass
class _Listing:
    """What was found in one shard."""

    changes_before: int
    file_bytes: int = 0
    chunks: int = 0
    partials: list[str] = field(default_factory=list)


class Scanner:
    def __init__(
        self, folder: Folder, size: int, ledger: LedgerFile, uses: Uses, ask_for_scan: Callable[[], None]
    ) -> None:
        self._folder, self._ledger, self._uses, self._ask_for_scan = folder, ledger, uses, ask_for_scan
        self.victims: deque[tuple[int, bytes]] = deque()
        """The next chunks to evict, as (last use, key), oldest first.

        A scan may replace the deque at any time. Take from it only under the ledger's lock.
        """
        self.few_victims = 0
        """When only this many victims are left, the next scan should begin."""
        self.inexact_shards: set[int] = set()
        """The shards that were recounted while their files were changing."""
        self.shares = Shares(folder, size, ledger, uses, self.scan_if_small)
        self._largest_file = 0
        self._sampling = threading.Lock()
        self._unsampled: Iterator[File] = iter(())

    def steps(self) -> Iterator[None]:
        """One scan: it recounts, deletes dead writers' partial files, and finds the oldest chunks.

        It may be abandoned.
        """
        oldest, by_tenant = Oldest(MAX_VICTIMS), self.shares.begin_scan(MAX_VICTIMS)
        began = self._uses.now()
        with self.shares.censuses.taking() as census:
            for shard in range(SHARDS):
                with self._ledger.locked() as ledger:
                    listing = _Listing(ledger.shards[shard].changes)
                files = self._folder.files(shard)
                while some := list(islice(files, _STEP_FILES)):
                    self._count(some, listing)
                    census.count(some)
                    oldest.add(chunks := self._uses.of_files(some))
                    by_tenant.add(chunks)
                    if len(some) == _STEP_FILES:
                        yield
                census.end_shard(listing.changes_before)
                self._recount(shard, listing)
        victims = yield from oldest.in_order(began)
        yield from self.shares.end_scan(by_tenant, victims, began)
        self.victims, self.few_victims, self._unsampled = victims, len(victims) // 4, iter(())

    def scan_if_small(self) -> bool:
        """Scans now if the folder is no larger than a sample.

        Otherwise asks for a background scan, and returns False.
        """
        if self._folder.has_more_files_than(_SAMPLE_FILES):
            self._ask_for_scan()
            return False
        for _ in self.steps():
            pass
        return True

    def find_victims(self) -> bool:
        """Refills `victims` from a sample, if they run out before a scan has ended. Returns False if there is no chunk.

        File names are hashes, so any run of a listing is a fair sample. Its oldest chunks are among the oldest few
        percent of all.
        """
        with self._sampling:
            if self.victims or self.scan_if_small():
                return bool(self.victims)
            sample = list(islice(self._unsampled, _SAMPLE_FILES))
            if len(sample) < _SAMPLE_FILES:
                self._unsampled = unsampled = (file for shard in range(SHARDS) for file in self._folder.files(shard))
                sample += islice(unsampled, _SAMPLE_FILES - len(sample))
            oldest = sorted(self._uses.of_files(sample))[:_SAMPLE_VICTIMS]
            self.victims = self.victims or deque(oldest)
            return bool(oldest)

    def close(self) -> None:
        self._unsampled = iter(())  # it has a folder open
        self.victims = deque()
        self.shares.close()

    def _count(self, files: list[File], listing: _Listing) -> None:
        partials = [file.path for file in files if not file.key]
        listing.file_bytes += sum(file.room for file in files)
        listing.chunks += len(files) - len(partials)
        listing.partials += partials
        self._largest_file = max(self._largest_file, *(file.room for file in files))

    def _recount(self, shard: int, listing: _Listing) -> None:
        with self._ledger.locked() as ledger:
            os.makedirs(self._folder.shards[shard], 0o700, exist_ok=True)
            ledger.measure_folder(shard, self._folder.shards[shard])
            self._correct(shard, ledger.shards[shard], listing)
            for path in listing.partials:
                if is_abandoned(path):
                    ledger.unlink(shard, path, chunks=0)

    def _correct(self, shard: int, counts: Shard, listing: _Listing) -> None:
        """Corrects a shard's counts.

        A listing may miss files that changed meanwhile, so it may be off by their bytes.
        """
        if counts.changes < listing.changes_before:  # the ledger was lost meanwhile
            self.inexact_shards.add(shard)
            return
        margin = 0
        if counts.changes == listing.changes_before:
            self.inexact_shards.discard(shard)
        else:
            # Nothing says how large the first release's files are, until one has been seen.
            margin = counts.changed_bytes(listing.changes_before, self._largest_file or abs(counts.file_bytes))
            if counts.counted and abs(counts.file_bytes - listing.file_bytes) <= margin:
                return
            self.inexact_shards.add(shard)
        counts.counted, counts.file_bytes, counts.chunks = True, listing.file_bytes + margin, listing.chunks


def is_abandoned(path: str) -> bool:
    """Whether a partial file's writer has died.

    Call it under the ledger's lock, since a writer holds that lock until it has locked its new file.
    """
    with suppress(FileNotFoundError), open(path, "r+b", buffering=0) as file:
        return try_to_lock(file.fileno())
    return False
