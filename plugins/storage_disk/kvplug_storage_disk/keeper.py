"""The tier's background thread. It saves times of last use, scans the folder, and evicts when no write does."""

import logging
import threading
import time
from collections.abc import Iterator

from kvplug_storage_disk.folder import Folder
from kvplug_storage_disk.ledger import PAUSE_SECONDS
from kvplug_storage_disk.space import Space
from kvplug_storage_disk.uses import Uses

log = logging.getLogger("kvplug")

_TICK_SECONDS, _RESCAN_SECONDS = 0.2, 600
# Some file systems show a deleted file's room as free only after seconds.
_FREEING_SECONDS = 10


class Keeper:
    def __init__(self, folder: Folder, space: Space, uses: Uses, scan_wanted: threading.Event, *, tends: bool) -> None:
        self._folder, self._space, self._uses = folder, space, uses
        self._scan_wanted, self._tends = scan_wanted, tends
        self._scan_at = self._check_floor_at = self._scan_seconds = 0.0
        self._changes, self._changed_at = 0, 0.0
        self._is_closed = self._has_warned_of_floor = False
        self._thread = threading.Thread(target=self._run, name="kvplug disk", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """A scan is abandoned at its next step."""
        self._is_closed = True
        self._scan_wanted.set()
        self._thread.join()
        self._space.scanner.close()

    def _run(self) -> None:
        complained = False
        while not self._is_closed:
            self._uses.save()
            try:
                if self._is_scan_due():
                    self._scan()
                    complained = False
                if self._tends and time.monotonic() >= self._check_floor_at:
                    self._restore_floor()
            except OSError as error:
                if not complained:
                    log.warning("%s cannot be written for now: %s", self._folder.root, error)
                complained = True
            if not self._is_closed:
                self._scan_wanted.wait(_TICK_SECONDS)

    def _is_scan_due(self) -> bool:
        if self._scan_wanted.is_set() or (self._tends and time.monotonic() >= self._scan_at):
            return not self._is_closed
        if not (self._space.scanner.inexact_shards and (ledger := self._space.ledger.read_unlocked())):
            return False
        # A listing is exact only if no write disturbs it. So wait until there has been no write for as long as a scan
        # takes.
        if (changes := sum(shard.changes for shard in ledger.shards)) != self._changes:
            self._changes, self._changed_at = changes, time.monotonic()
        return time.monotonic() > self._changed_at + max(self._scan_seconds, _TICK_SECONDS)

    def _scan(self) -> None:
        began = time.monotonic()
        self._scan_at, self._changed_at = began + _RESCAN_SECONDS, began + _RESCAN_SECONDS  # in case it fails
        try:
            is_whole = self._work_through(self._space.scanner.steps())
        finally:
            self._scan_wanted.clear()  # this scan also serves those who asked for one while it ran
        self._changed_at = time.monotonic()
        self._scan_seconds = self._changed_at - began
        if is_whole:
            self._work_through(self._space.trim())

    def _restore_floor(self) -> None:
        """Evicts chunks if the free space is below the floor, as when other programs have filled the disk."""
        try:
            shortfall = self._space.free.shortfall()
        except FileNotFoundError:  # the next write restores the folder
            return
        if shortfall:
            if not self._has_warned_of_floor:
                log.warning("evicting chunks, since %s", self._space.free.error().strerror)
            self._has_warned_of_floor = True
            try:
                self._work_through(self._space.free_up(shortfall))
            finally:
                self._check_floor_at = time.monotonic() + _FREEING_SECONDS

    def _work_through(self, steps: Iterator[None]) -> bool:
        """Runs `steps`, with pauses for writers. Returns False if the tier was closed before the end."""
        for _ in steps:
            if self._is_closed:
                return False
            self._uses.save()
            time.sleep(PAUSE_SECONDS)
        return True
