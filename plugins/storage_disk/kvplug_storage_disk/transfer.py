"""Moves a value between memory and a file, with direct I/O for as much of it as is aligned."""

import ctypes
import errno
import fcntl
import os
from collections.abc import Callable, Sequence

import kvplug
from kvplug_storage_disk.folder import BLOCK_BYTES

_MAX_PIECES = os.sysconf("SC_IOV_MAX")
# Smaller files are left to the kernel, which writes many of them in one go.
_MIN_BYTES_TO_WRITE_BACK_EARLY = 1024**2
_SYNC_FILE_RANGE_WRITE = 2
_LIBC = ctypes.CDLL(None)


def read(descriptor: int, into: kvplug.Buffers, size: int, direct: bool) -> int:
    """`size` is the file's size. Returns the number of bytes read."""
    return _move(os.preadv, descriptor, into, min(size, sum(map(len, into))), direct)


def write(descriptor: int, value: kvplug.Buffers, direct: bool) -> None:
    size = sum(map(len, value))
    if _move(os.pwritev, descriptor, value, size, direct) < size:
        raise OSError(errno.EIO, "the file took only part of a chunk")
    if not direct and size >= _MIN_BYTES_TO_WRITE_BACK_EARLY:
        _start_writing_back(descriptor)


def _start_writing_back(descriptor: int) -> None:
    """So that the disk writes this file while the next one is copied to the page cache. It is only a hint."""
    whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
    _LIBC.sync_file_range(descriptor, *whole_file, _SYNC_FILE_RANGE_WRITE)


def _move(
    call: Callable[[int, Sequence[memoryview], int], int],
    descriptor: int,
    buffers: kvplug.Buffers,
    size: int,
    direct: bool,
) -> int:
    done = 0

    def move_until(end: int) -> None:
        nonlocal done
        while done < min(end, size) and (count := call(descriptor, _between(buffers, done, end)[:_MAX_PIECES], done)):
            done += count

    if direct:
        room = sum(map(len, buffers))
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
            move_until(room - room % BLOCK_BYTES)
        except OSError as error:
            # EINVAL means that the file system, or the memory's alignment, allows no direct I/O.
            if error.errno != errno.EINVAL:
                raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    move_until(size)
    return done


def _between(buffers: kvplug.Buffers, start: int, end: int) -> list[memoryview]:
    pieces = []
    for buffer in buffers:
        if piece := buffer[max(start, 0) : max(end, 0)]:
            pieces.append(piece)
        start, end = start - len(buffer), end - len(buffer)
    return pieces
