"""Keeps the folder within its size, and the free space above its floor, by evicting the least recently used chunks."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import kvplug
from kvplug_storage_disk.folder import BLOCK_BYTES, SHARDS, Folder, room_for, shard_of, stat_of
from kvplug_storage_disk.free_space import FreeSpace
from kvplug_storage_disk.ledger import HOLD_SECONDS, PAUSE_SECONDS, Ledger, LedgerFile, try_to_lock
from kvplug_storage_disk.scan import MAX_VICTIMS, Scanner, is_abandoned
from kvplug_storage_disk.shares import Request, Victims
from kvplug_storage_disk.uses import Uses

_FOLDER_GROWTH_BYTES = 2 * BLOCK_BYTES
_LATEST_WRITES = 64
_PAGE_KEYS = 1024
_WAIT_FOR_WRITE_SECONDS = 1


class Space:
    def __init__(
        self, folder: Folder, size: int, free: FreeSpace, uses: Uses, ask_for_scan: Callable[[], None]
    ) -> None:
        self._folder, self._size, self._uses, self._ask_for_scan = folder, size, uses, ask_for_scan
        self.free, self.ledger = free, LedgerFile(folder)
        self.scanner = Scanner(folder, size, self.ledger, uses, ask_for_scan)
        self.shares, self.censuses = self.scanner.shares, self.scanner.shares.censuses
        self.evicted: deque[bytes] = deque(maxlen=MAX_VICTIMS)
        # Threads write a prompt's chunks in any order, so the oldest chunk may be a tail that no scan has seen yet.
        self._latest_writes: deque[tuple[int, bytes]] = deque(maxlen=_LATEST_WRITES)
        self._wait_for_write_until: dict[bytes, float] = {}

    @contextmanager
    def new_file(self, key: bytes, size: int) -> Iterator[int | None]:
        """Yields a new file's descriptor, or None if there is no room.

        The file becomes the chunk unless the block raises.
        """
        path = self._folder.new_partial(key)
        if (descriptor := self._reserve_room(key, path, size)) is None:
            yield None
            return
        try:
            yield descriptor
            self._publish(key, path, size, descriptor)
        except OSError:
            with suppress(OSError), self.ledger.locked() as ledger:  # if this fails, the next scan deletes the file
                self._unlink(ledger, key, path)
            raise
        finally:
            self.free.being_written.pop(path, None)
            self._wait_for_write_until.pop(key, None)
            os.close(descriptor)

    def remove(self, keys: list[bytes]) -> int:
        """Deletes chunks, and returns how many of them existed."""
        left, removed = deque(keys), 0
        while left:
            with self.ledger.locked() as ledger:
                chunks_before, pause_at = ledger.chunks, time.monotonic() + HOLD_SECONDS
                while left and time.monotonic() < pause_at:
                    self._unlink(ledger, left.popleft())
                removed += chunks_before - ledger.chunks
            if left:
                time.sleep(PAUSE_SECONDS)
        return removed

    def remove_matching(self, matches: Callable[[bytes], bool], in_name: str = "") -> int:
        """Deletes the chunks whose keys match, and dead writers' partial files of them. Returns the number of chunks.

        It reads only the files' names. `in_name` is text that every matching name contains, to skip the others quickly.
        """
        removed = 0
        for shard in range(SHARDS):
            page: list[bytes] = []
            for path, key, is_partial in self._folder.names(shard, containing=in_name, pauses=True):
                if not matches(key):
                    continue
                if is_partial:
                    with self.ledger.locked() as ledger:
                        if stat_of(path) and is_abandoned(path):
                            self._unlink(ledger, key, path)
                    continue
                page.append(key)
                if len(page) == _PAGE_KEYS:
                    removed, page = removed + self.remove(page), []
            removed += self.remove(page)
            self._folder.sync(shard)  # even if nothing matched, since `remove` may have come first
        return removed

    def free_room_on_full_disk(self, size: int, key: bytes) -> None:
        """Evicts chunks to make room for `key`, when the disk is full although the tier is within its size."""
        if not self.free.shortfall(room_for(size)):  # otherwise `_reserve_room` evicts
            for _ in self.free_up(room_for(size), key):
                time.sleep(PAUSE_SECONDS)

    def scan(self) -> None:
        for _ in self.scanner.steps():
            pass

    def trim(self) -> Iterator[None]:
        """Evicts what exceeds the size, which may have been lowered. The caller pauses at each step."""
        return self._evict_in_steps(
            lambda ledger, _: ledger.used_bytes - self._size if ledger.is_counted else 0, Request()
        )

    def free_up(self, room: int, for_key: bytes | None = None) -> Iterator[None]:
        """Evicts `room` bytes, or as many as there are. The caller pauses at each step."""
        return self._evict_in_steps(lambda _, freed: room - freed, Request(for_key, room))

    def _reserve_room(self, key: bytes, path: str, size: int) -> int | None:
        room, freed, may_count = room_for(size), 0, True
        request = Request(key, room)
        while True:
            with self.ledger.locked() as ledger:
                if ledger.folder_bytes + room + _FOLDER_GROWTH_BYTES > self._size:
                    return None  # it would not fit if everything went
                shortfall = self.free.shortfall(room)
                if ledger.is_counted and shortfall > ledger.file_bytes:
                    raise self.free.error()
                should_count = may_count and not ledger.is_counted
                if not should_count:
                    # Below the floor, a write frees only the room that it needs. The background thread frees the rest.
                    needed = max(self._over_size(ledger, room, freed), min(shortfall, room - freed))
                    got, victims = self._evict(ledger, needed, request)
                    if got >= needed:
                        return self._create(ledger, key, path, size)
                    freed += got
            if should_count:
                may_count = False
                self.scanner.scan_if_small()
            elif victims is None:
                return None
            elif victims.chunks:
                time.sleep(PAUSE_SECONDS)
            elif not victims.find_more() and not self._fits(room):
                return None

    def _fits(self, room: int) -> bool:
        """Checks again. A scan that found no chunk to evict may have lowered the ledger's count instead."""
        with self.ledger.locked() as ledger:
            return self._over_size(ledger, room, freed=0) <= 0 and not self.free.shortfall(room)

    def _over_size(self, ledger: Ledger, room: int, freed: int) -> int:
        """How many more bytes a write must free, after the `freed` ones.

        If the tier is over its size, or not counted yet, a write frees only its own `room`.
        """
        limit = self._size - room - _FOLDER_GROWTH_BYTES
        if ledger.is_counted:
            return ledger.used_bytes - limit if ledger.used_bytes <= self._size else room - freed
        # Shards fill evenly, so those that have been counted show whether the tier is far from full.
        counted = [shard.file_bytes + shard.folder_bytes for shard in ledger.shards if shard.counted]
        return 0 if counted and 2 * SHARDS * sum(counted) < limit * len(counted) else room - freed

    def _create(self, ledger: Ledger, key: bytes, path: str, size: int) -> int:
        shard = shard_of(key)
        ledger.shards[shard].add(room_for(size))
        ledger.save()
        descriptor = None
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try_to_lock(descriptor)  # the lock tells a scan that the file's writer is alive
            os.ftruncate(descriptor, size)
            ledger.measure_folder(shard, self._folder.shards[shard])
        except OSError:
            if descriptor is not None:
                os.close(descriptor)
                os.unlink(path)
            ledger.shards[shard].add(-room_for(size))
            self._ask_for_scan()  # which also restores a folder that is missing
            raise
        self.censuses.note_change(key, room_for(size))
        self.free.being_written[path] = room_for(size)
        if used_at := self._uses.latest(key):
            self._latest_writes.append((used_at, key))
            self._wait_for_write_until[key] = time.monotonic() + _WAIT_FOR_WRITE_SECONDS
        return descriptor

    def _publish(self, key: bytes, path: str, size: int, descriptor: int) -> None:
        shard, chunk = shard_of(key), self._folder.chunk(key)
        # Set the time before the rename, so that no scan sees the chunk with the file system's own time.
        if used_at := self._uses.latest(key):
            with suppress(OSError):
                os.utime(descriptor, ns=(used_at, used_at))
        with self.ledger.locked() as ledger:
            old = stat_of(chunk)
            os.replace(path, chunk)
            if old:
                ledger.shards[shard].add(-room_for(old.st_size))
                self.censuses.note_change(key, -room_for(old.st_size))
            else:
                ledger.shards[shard].chunks += 1
            ledger.shards[shard].note_change(room_for(size))
            self.censuses.note_change(key, 0, changed_bytes=room_for(size))
            ledger.measure_folder(shard, self._folder.shards[shard])
            self._uses.stamp(key, used_at)

    def _unlink(self, ledger: Ledger, key: bytes, partial: str | None = None) -> int:
        """Deletes the key's chunk, or else this partial file of it. Returns the room that it took."""
        room = ledger.unlink(shard_of(key), partial or self._folder.chunk(key), chunks=0 if partial else 1)
        self.censuses.note_change(key, -room)
        return room

    def _evict_in_steps(self, still_needed: Callable[[Ledger, int], int], request: Request) -> Iterator[None]:
        freed = 0
        while True:
            with self.ledger.locked() as ledger:
                needed = still_needed(ledger, freed)
                got, victims = self._evict(ledger, needed, request)
            if got >= needed or victims is None or not (victims.chunks or victims.find_more()):
                return
            freed += got
            yield

    def _evict(self, ledger: Ledger, needed: int, request: Request) -> tuple[int, Victims | None]:
        """Evicts for one hold of the ledger's lock. Returns the bytes freed, and where further victims would come from.

        The second result is None if enough was freed, or if every chunk that may be evicted is newer than the
        request's.
        """
        scanner, freed, pause_at = self.scanner, 0, time.monotonic() + HOLD_SECONDS
        while freed < needed:
            victims = self.shares.choose(ledger, request)
            victims = victims or Victims(scanner.victims, scanner.find_victims, scanner.few_victims)
            if not victims.chunks:
                return freed, victims
            used_at, key = oldest = min([victims.chunks[0], *self._latest_writes_of(victims.tenant)])
            if time.monotonic() < self._wait_for_write_until.get(key, 0):
                return freed, victims
            found = stat_of(self._folder.chunk(key))
            if found and self._uses.last_use(key, found.st_mtime_ns) <= used_at:
                # A tenant that is over its share gives way to others, however new its chunks are.
                goes_by_age = request.key and victims.tenant in (None, kvplug.tenant_of(request.key))
                if request.key and goes_by_age and 0 < self._uses.latest(request.key) < used_at:
                    break
                freed += self._unlink(ledger, key)
                self.evicted.append(key)
                self._uses.forget(key)
            if oldest in self._latest_writes:
                self._latest_writes.remove(oldest)
            if oldest == victims.chunks[0]:
                victims.chunks.popleft()
                if len(victims.chunks) == victims.few:
                    self._ask_for_scan()
            if time.monotonic() > pause_at:
                return freed, victims
        return freed, None

    def _latest_writes_of(self, tenant: str | None) -> Iterable[tuple[int, bytes]]:
        if tenant is None:
            return self._latest_writes
        return [write for write in self._latest_writes if kvplug.tenant_of(write[1]) == tenant]
