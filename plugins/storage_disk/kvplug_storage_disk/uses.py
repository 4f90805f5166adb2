"""When each chunk was last used. Its file's modification time stores that, for other processes and for restarts."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress

from kvplug_storage_disk.clock import STEP_NS, Clock
from kvplug_storage_disk.folder import BLOCK_BYTES, File, Folder

_MIN_REMEMBERED, _MAX_REMEMBERED = 2**12, 2**17
_YEAR_NS = 365 * 86400 * 10**9
_YEAR_2037_NS = 67 * _YEAR_NS


class Uses:
    def __init__(self, folder: Folder, size: int) -> None:
        self._limit = min(max(size // BLOCK_BYTES, _MIN_REMEMBERED), _MAX_REMEMBERED)
        self._folder = folder
        self._lock = threading.Lock()
        # A chunk is used before it is written, and the writes of a prompt come in any order.
        self._recent: OrderedDict[bytes, int] = OrderedDict()
        self._unsaved: set[bytes] = set()
        self._clock = Clock(folder.root)

    def note(self, head_first: Sequence[bytes], *, unless_known: bool = False) -> None:
        """Records a use of these chunks. Tails get older times than heads, since a tail is useless without its head."""
        with self._lock:
            if unless_known:
                head_first = [key for key in head_first if key not in self._recent]
            if head_first:
                self._note(head_first)

    def forget(self, key: bytes) -> None:
        """The chunk was evicted. If it is written again, that is a new use."""
        with self._lock:
            self._recent.pop(key, None)
            self._unsaved.discard(key)

    def forget_all(self) -> None:
        with self._lock:
            self._recent.clear()
            self._unsaved.clear()

    def set_back(self, key: bytes, used_at: int) -> None:
        with self._lock:
            self._recent[key] = used_at
        self.stamp(key)

    def latest(self, key: bytes) -> int:
        """The last use by this process, or 0 if it remembers none."""
        return self._recent.get(key, 0)

    def now(self) -> int:
        with self._lock:
            return self._clock.advance(0)

    def last_use(self, key: bytes, file_time: int) -> int:
        """A chunk's last use by any process, given its file's modification time."""
        return max(self._plausible_time(file_time), self.latest(key))

    def of_files(self, files: Sequence[File]) -> list[tuple[int, bytes]]:
        """The last use and key of each chunk among the listed files."""
        chunks = [(self._plausible_time(file.used_at), file.key) for file in files if file.key]
        if chunks and (newest := max(chunks)[0]) > self._clock.latest:
            self._move_past(newest)
        return [(max(used_at, self._recent.get(key, 0)), key) for used_at, key in chunks]

    def save(self) -> None:
        with self._lock:
            keys, self._unsaved = self._unsaved, set()
        for key in keys:
            self.stamp(key)

    def stamp(self, key: bytes, stamped: int = 0) -> None:
        """Sets the file's modification time to the chunk's last use.

        `stamped` is the time that the file already has.
        """
        # Repeat if the chunk was used meanwhile, since this stamp may have overwritten another thread's newer one.
        while (used_at := self._recent.get(key)) and used_at != stamped:
            stamped = used_at
            with suppress(OSError):  # not written yet, evicted, or read-only
                os.utime(self._folder.chunk(key), ns=(used_at, used_at), follow_symlinks=False)

    def _note(self, head_first: Sequence[bytes], after: int = 0) -> None:
        newest = self._clock.advance(len(head_first), after)
        for position, key in enumerate(head_first):
            self._recent[key] = newest - position * STEP_NS
            self._recent.move_to_end(key)
        self._unsaved.update(head_first)
        while len(self._recent) > self._limit:
            self._unsaved.discard(self._recent.popitem(last=False)[0])

    def _move_past(self, file_time: int) -> None:
        """Moves this process's uses past a file's time in the future.

        That file was used before the wall clock stepped back.
        """
        with self._lock:
            if file_time > self._clock.advance(0):
                self._note(sorted(self._recent, key=self._recent.__getitem__, reverse=True), after=file_time)

    def _plausible_time(self, file_time: int) -> int:
        """The file's time, or 0 if it is absurdly far ahead, so that the file is evicted first.

        The clock must not follow such a time, since some file systems cannot store a time after 2038.
        """
        return file_time if file_time < _YEAR_2037_NS or file_time < self._clock.latest + _YEAR_NS else 0
