"""How much room the tier's files take, shared by all processes through one small locked file.

Files are created, resized and deleted only under its lock. Room is added to the count before a file takes it, and
subtracted after the file is gone. So a crash can only leave the count too high, until the next scan.
"""

import fcntl
import os
import struct
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from kvplug_storage_disk.folder import BLOCK_BYTES, SHARDS, Folder, room_for, stat_of

_SHARD = struct.Struct("<?qqqQ")
_LOCK_SECONDS = 4.0
_POLL_SECONDS = 0.0005
HOLD_SECONDS, PAUSE_SECONDS = 0.005, 2 * _POLL_SECONDS
"""Long work holds the lock for `HOLD_SECONDS` at a time, and then pauses, since the lock is not fair."""
# The first release adds 1 to `changes` for a file of any size, so the low 16 bits are kept for its counts.
_CHANGES_PER_BLOCK = 2**16


@dataclass
class Shard:
    counted: bool = False
    file_bytes: int = 0
    folder_bytes: int = 0
    chunks: int = 0
    changes: int = 0
    """Grows with the room of every file that is created, renamed or deleted."""

    def add(self, room: int, chunks: int = 0) -> None:
        self.file_bytes, self.chunks = self.file_bytes + room, self.chunks + chunks
        self.note_change(abs(room))
        # Only deleting a file that something else put there can make the count negative. It then needs a recount.
        self.counted &= self.file_bytes >= 0

    def note_change(self, room: int) -> None:
        self.changes += max(room // BLOCK_BYTES, 1) * _CHANGES_PER_BLOCK

    def changed_bytes(self, since: int, largest_file: int) -> int:
        """An upper bound on the bytes of the files that have changed since `changes` had the value `since`."""
        blocks, unsized_files = divmod(self.changes - since, _CHANGES_PER_BLOCK)
        return blocks * BLOCK_BYTES + unsized_files * largest_file


class Ledger:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        data = os.pread(descriptor, SHARDS * _SHARD.size + 4, 0)
        whole = len(data) > SHARDS * _SHARD.size and data[-4:] == _crc(data[:-4])
        self.shards = [Shard(*_SHARD.unpack_from(data, n * _SHARD.size)) if whole else Shard() for n in range(SHARDS)]

    @property
    def is_counted(self) -> bool:
        return all(shard.counted for shard in self.shards)

    @property
    def file_bytes(self) -> int:
        return sum(shard.file_bytes for shard in self.shards)

    @property
    def folder_bytes(self) -> int:
        own = 2 * BLOCK_BYTES  # this file, and the folder that it is in
        return own + sum(shard.folder_bytes for shard in self.shards)

    @property
    def used_bytes(self) -> int:
        return self.file_bytes + self.folder_bytes

    @property
    def chunks(self) -> int:
        return sum(shard.chunks for shard in self.shards)

    def unlink(self, shard: int, path: str, chunks: int = 1) -> int:
        """Deletes a file, and returns the room that it took."""
        if not (found := stat_of(path)):
            return 0
        with suppress(FileNotFoundError):
            os.unlink(path)
        self.shards[shard].add(-room_for(found.st_size), -chunks)
        return room_for(found.st_size)

    def measure_folder(self, shard: int, path: str) -> None:
        found = os.stat(path)
        # A large folder on ext4 takes more blocks than its size says.
        self.shards[shard].folder_bytes = room_for(max(found.st_size, found.st_blocks * 512))

    def save(self) -> None:
        data = b"".join(_SHARD.pack(*vars(shard).values()) for shard in self.shards)
        os.pwrite(self._descriptor, data + _crc(data), 0)


class LedgerFile:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._turn = threading.Lock()

    @contextmanager
    def locked(self) -> Iterator[Ledger]:
        """Locks and reads the ledger, and saves it at the end.

        The file is opened anew each time, since the folder may have been removed or remounted.
        """
        deadline = time.monotonic() + _LOCK_SECONDS
        with ExitStack() as cleanup:
            if not self._turn.acquire(timeout=_LOCK_SECONDS):
                raise TimeoutError(f"another thread keeps {self._folder.ledger} locked")
            cleanup.callback(self._turn.release)
            descriptor = self._open()
            cleanup.callback(os.close, descriptor)
            while not try_to_lock(descriptor):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process keeps {self._folder.ledger} locked")
                time.sleep(_POLL_SECONDS)
            # Closing would not unlock it if a child had been forked meanwhile.
            cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            ledger = Ledger(descriptor)
            cleanup.callback(ledger.save)
            yield ledger

    def read_unlocked(self) -> Ledger | None:
        """Reads the ledger without its lock, which also works on a read-only disk.

        None if the folder is not counted yet.
        """
        try:
            with open(self._folder.ledger, "rb", buffering=0) as file:
                ledger = Ledger(file.fileno())
        except OSError:
            return None
        return ledger if ledger.is_counted else None

    def _open(self) -> int:
        try:
            return os.open(self._folder.ledger, os.O_RDWR | os.O_NOFOLLOW)
        except FileNotFoundError:
            self._folder.create()
            return os.open(self._folder.ledger, os.O_RDWR | os.O_NOFOLLOW | os.O_CREAT, 0o600)


def try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
