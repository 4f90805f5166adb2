"""The floor: the free space that the tier leaves on its file system."""

import errno
import os
from pathlib import Path

import kvplug

_DEFAULT_SHARE, _MAX_DEFAULT_BYTES = 0.05, 5 * 1024**3


class FreeSpace:
    def __init__(self, path: Path, min_free: int | None) -> None:
        self._path, self._min_free = path, min_free
        self.being_written: dict[str, int] = {}
        """The room of this process's unfinished files, by path. The file system does not count all of it yet."""

    def shortfall(self, room: int = 0) -> int:
        """How many bytes the free space is below the floor, or would be after a new file of `room` bytes."""
        # Add these up before asking the file system, so that a file which is finished meanwhile is counted at least
        # once.
        wanted = room and room + sum(self.being_written.copy().values())
        found = os.statvfs(self._path)
        # Some file systems report no size at all.
        if not (found.f_blocks and (floor := self._floor(found))):
            return 0
        return max(floor + wanted - found.f_bavail * found.f_frsize, 0)

    def error(self) -> OSError:
        found = os.statvfs(self._path)
        free, floor = map(kvplug.format_size, (found.f_bavail * found.f_frsize, self._floor(found)))
        return OSError(errno.ENOSPC, f"the file system of {self._path} has {free} free, and min_free is {floor}")

    def _floor(self, found: os.statvfs_result) -> int:
        if self._min_free is not None:
            return self._min_free
        return min(int(found.f_blocks * found.f_frsize * _DEFAULT_SHARE), _MAX_DEFAULT_BYTES)
