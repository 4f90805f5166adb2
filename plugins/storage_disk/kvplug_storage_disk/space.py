"""Keeps the folder within its size and above the floor: books room for files, and evicts the least recently used."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from kvplug_storage_disk.folder import BLOCK_BYTES, SHARDS, Folder, room_for, shard_of, stat_of
from kvplug_storage_disk.free_space import FreeSpace
from kvplug_storage_disk.ledger import HOLD_SECONDS, PAUSE_SECONDS, Ledger, LedgerFile, try_to_lock
from kvplug_storage_disk.scan import MOST_VICTIMS, Scanner
from kvplug_storage_disk.uses import Uses

_FOLDER_GROWTH_BYTES = 2 * BLOCK_BYTES
_LATEST_WRITES = 64
_WAIT_FOR_WRITE_SECONDS = 1


class Space:
    def __init__(
        self, folder: Folder, size: int, free: FreeSpace, uses: Uses, ask_for_scan: Callable[[], None]
    ) -> None:
        self._folder, self._size, self._uses, self._ask_for_scan = folder, size, uses, ask_for_scan
        self.free, self.ledger = free, LedgerFile(folder)
        self.scanner = Scanner(folder, self.ledger, uses, ask_for_scan)
        self.evicted: deque[bytes] = deque(maxlen=MOST_VICTIMS)
        # Threads write a prompt's chunks in any order, so the oldest chunk may be a tail that no scan has seen yet.
        self._latest_writes: deque[tuple[int, bytes]] = deque(maxlen=_LATEST_WRITES)
        self._wait_for_write_until: dict[bytes, float] = {}

    @contextmanager
    def new_file(self, key: bytes, size: int) -> Iterator[int | None]:
        """A descriptor to fill, which becomes the chunk unless the block raises. None if there is no room for it."""
        path = self._folder.new_partial(key)
        if (descriptor := self._book(key, path, size)) is None:
            yield None
            return
        try:
            yield descriptor
            self._publish(key, path, size, descriptor)
        except OSError:
            with suppress(OSError), self.ledger.locked() as ledger:  # or else the next scan does
                ledger.unlink(shard_of(key), path, chunks=0)
            raise
        finally:
            self.free.being_written.pop(path, None)
            self._wait_for_write_until.pop(key, None)
            os.close(descriptor)

    def remove(self, keys: list[bytes]) -> None:
        left = deque(keys)
        while left:
            with self.ledger.locked() as ledger:
                pause_at = time.monotonic() + HOLD_SECONDS
                while left and time.monotonic() < pause_at:
                    key = left.popleft()
                    ledger.unlink(shard_of(key), self._folder.chunk(key))
            if left:
                time.sleep(PAUSE_SECONDS)

    def give_up(self, size: int, key: bytes) -> None:
        """The disk is full although the tier is not: make room for `key` as if it were."""
        if not self.free.shortfall(room_for(size)):  # or else booking does
            for _ in self.free_up(room_for(size), key):
                time.sleep(PAUSE_SECONDS)

    def scan(self) -> None:
        for _ in self.scanner.steps():
            pass

    def trim(self) -> Iterator[None]:
        """Evicts what exceeds the size, which may have been lowered. The caller pauses at each step."""
        return self._evict_in_steps(lambda ledger, _: ledger.used_bytes - self._size if ledger.is_counted else 0, None)

    def free_up(self, room: int, for_key: bytes | None = None) -> Iterator[None]:
        """Evicts this much, if there is that much. The caller pauses at each step."""
        return self._evict_in_steps(lambda _, freed: room - freed, for_key)

    def _book(self, key: bytes, path: str, size: int) -> int | None:
        room, freed, may_count = room_for(size), 0, True
        while True:
            with self.ledger.locked() as ledger:
                if ledger.folder_bytes + room + _FOLDER_GROWTH_BYTES > self._size:
                    return None  # it would not fit if everything went
                shortfall = self.free.shortfall(room)
                if ledger.is_counted and shortfall > ledger.file_bytes:
                    raise self.free.error()
                should_count = may_count and not ledger.is_counted
                if not should_count:
                    # Below the floor a write frees only its own room, and leaves the rest to the keeper.
                    needed = max(self._over_size(ledger, room, freed), min(shortfall, room - freed))
                    got, may_go_on = self._evict(ledger, needed, key)
                    if got >= needed:
                        return self._create(ledger, key, path, size)
                    freed += got
            if should_count:
                may_count = False
                self.scanner.scan_if_small()
            elif not may_go_on:
                return None
            elif self.scanner.victims:
                time.sleep(PAUSE_SECONDS)
            elif not self.scanner.find_victims() and not self._fits(room):
                return None

    def _fits(self, room: int) -> bool:
        """A scan that finds no chunk may have found the ledger too high."""
        with self.ledger.locked() as ledger:
            return self._over_size(ledger, room, freed=0) <= 0 and not self.free.shortfall(room)

    def _over_size(self, ledger: Ledger, room: int, freed: int) -> int:
        """What a write that has freed so much must still free. Where the tier may be too large, only its own room."""
        most = self._size - room - _FOLDER_GROWTH_BYTES
        if ledger.is_counted:
            return ledger.used_bytes - most if ledger.used_bytes <= self._size else room - freed
        # Shards fill evenly, so those that have been counted show whether the tier is far from full.
        counted = [shard.file_bytes + shard.folder_bytes for shard in ledger.shards if shard.counted]
        return 0 if counted and 2 * SHARDS * sum(counted) < most * len(counted) else room - freed

    def _create(self, ledger: Ledger, key: bytes, path: str, size: int) -> int:
        shard = shard_of(key)
        ledger.shards[shard].add(room_for(size))
        ledger.save()
        descriptor = None
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try_to_lock(descriptor)  # which tells a scan that its writer lives
            os.ftruncate(descriptor, size)
            ledger.measure_folder(shard, self._folder.shards[shard])
        except OSError:
            if descriptor is not None:
                os.close(descriptor)
                os.unlink(path)
            ledger.shards[shard].add(-room_for(size))
            self._ask_for_scan()  # which also restores a folder that is missing
            raise
        self.free.being_written[path] = room_for(size)
        if used_at := self._uses.latest(key):
            self._latest_writes.append((used_at, key))
            self._wait_for_write_until[key] = time.monotonic() + _WAIT_FOR_WRITE_SECONDS
        return descriptor

    def _publish(self, key: bytes, path: str, size: int, descriptor: int) -> None:
        shard, chunk = shard_of(key), self._folder.chunk(key)
        # Before it has its name, so that no scan sees it with the file system's time.
        if used_at := self._uses.latest(key):
            with suppress(OSError):
                os.utime(descriptor, ns=(used_at, used_at))
        with self.ledger.locked() as ledger:
            old = stat_of(chunk)
            os.replace(path, chunk)
            if old:
                ledger.shards[shard].add(-room_for(old.st_size))
            else:
                ledger.shards[shard].chunks += 1
            ledger.shards[shard].note_change(room_for(size))
            ledger.measure_folder(shard, self._folder.shards[shard])
            self._uses.stamp(key, used_at)

    def _evict_in_steps(self, still_needed: Callable[[Ledger, int], int], for_key: bytes | None) -> Iterator[None]:
        freed = 0
        while True:
            with self.ledger.locked() as ledger:
                needed = still_needed(ledger, freed)
                got, may_go_on = self._evict(ledger, needed, for_key)
            if got >= needed or not may_go_on or not (self.scanner.victims or self.scanner.find_victims()):
                return
            freed += got
            yield

    def _evict(self, ledger: Ledger, needed: int, for_key: bytes | None) -> tuple[int, bool]:
        """For one hold of the lock. Returns the room freed, and False if all that is left is newer than `for_key`."""
        victims, freed, pause_at = self.scanner.victims, 0, time.monotonic() + HOLD_SECONDS
        while freed < needed and victims:
            used_at, key = oldest = min([victims[0], *self._latest_writes])
            if time.monotonic() < self._wait_for_write_until.get(key, 0):
                break
            found = stat_of(self._folder.chunk(key))
            if found and self._uses.last_use(key, found.st_mtime_ns) <= used_at:
                if for_key and 0 < self._uses.latest(for_key) < used_at:
                    return freed, False
                freed += ledger.unlink(shard_of(key), self._folder.chunk(key))
                self.evicted.append(key)
                self._uses.forget(key)
            if oldest in self._latest_writes:
                self._latest_writes.remove(oldest)
            if oldest == victims[0]:
                victims.popleft()
                if len(victims) == self.scanner.few_victims:
                    self._ask_for_scan()
            if time.monotonic() > pause_at:
                break
        return freed, True
