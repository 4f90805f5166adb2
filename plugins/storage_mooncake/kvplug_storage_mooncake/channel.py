"""One connection to the client process, with staging memory for the pieces that lie outside the pool."""

import ctypes
import mmap
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import kvplug
from kvplug_storage_mooncake import program
from kvplug_storage_mooncake.program import POOL, STAGING, Piece

_MIN_STAGING_BYTES = 1024**2
_MFD_CLOEXEC = 1


class Pool(NamedTuple):
    """Where the pool lies in this process, and the file through which the client process maps it."""

    address: int
    size: int
    descriptor: int
    min_piece_bytes: int
    """Shorter pieces are copied, so that they join their neighbours in the staging memory."""

    def offset_of(self, buffer: memoryview) -> int | None:
        """The piece's offset in the pool, or None if it must be copied through the staging memory."""
        if len(buffer) < self.min_piece_bytes:
            return None
        offset = address_of(buffer) - self.address
        return offset if 0 <= offset <= self.size - len(buffer) else None


def address_of(view: memoryview) -> int:
    """Through the C API, since ctypes' `from_buffer` refuses a read-only view."""
    py_buffer = (ctypes.c_size_t * 16)()  # it has 11 fields at most, and the first is the address
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), py_buffer, 0)
    address: int = py_buffer[0]
    ctypes.pythonapi.PyBuffer_Release(py_buffer)
    return address


def _create_memory_file() -> int:
    """Through the C library, since conda's Pythons may lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"mooncake-staging", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Placement:
    """Decides where the client process finds each piece of some values: in the pool, or in the staging memory.

    `sizes` are the values' lengths in the store. Mooncake reads a value only into pieces of exactly its length. So
    unused room in the buffers is left out, and bytes that do not fit in them go to the staging memory and are dropped.
    """

    def __init__(self, values: Sequence[kvplug.Buffers], sizes: Sequence[int], pool: Pool | None) -> None:
        self.staging_bytes = 0
        self.staged: list[tuple[int, memoryview]] = []
        """The pieces that must be copied, each with its offset in the staging memory."""
        self._pool = pool
        self.values = [self._place_value(value, size) for value, size in zip(values, sizes, strict=True)]

    def _place_value(self, buffers: kvplug.Buffers, left: int) -> list[Piece]:
        pieces: list[Piece] = []
        for buffer in buffers:
            if not (used := buffer[:left]):
                continue
            left -= len(used)
            if self._pool and (offset := self._pool.offset_of(used)) is not None:
                pieces.append((POOL, offset, len(used)))
            else:
                self.staged.append((self.staging_bytes, used))
                self._add_staging(pieces, len(used))
        if left:
            self._add_staging(pieces, left)
        return pieces

    def _add_staging(self, pieces: list[Piece], length: int) -> None:
        start = pieces.pop()[1] if pieces and pieces[-1][0] == STAGING else self.staging_bytes
        self.staging_bytes += length
        pieces.append((STAGING, start, self.staging_bytes - start))


class Channel:
    """A socket and its staging memory. It carries one request at a time."""

    def __init__(self, control: socket.socket, staging_bytes: int) -> None:
        # A power of two, so that it fits most later requests too.
        self.staging_bytes = 1 << (max(staging_bytes, _MIN_STAGING_BYTES) - 1).bit_length()
        with ExitStack() as cleanup, ExitStack() as theirs:
            self._socket, their_socket = socket.socketpair()
            cleanup.enter_context(self._socket)
            theirs.enter_context(their_socket)
            theirs.callback(os.close, descriptor := _create_memory_file())
            os.ftruncate(descriptor, self.staging_bytes)
            memory = cleanup.enter_context(mmap.mmap(descriptor, 0))
            self._staging = cleanup.enter_context(memoryview(memory))
            socket.send_fds(control, [b"."], [their_socket.fileno(), descriptor], socket.MSG_NOSIGNAL)
            self._cleanup = cleanup.pop_all()

    def request(self, action: str, names: Sequence[str], placement: Placement, seconds: float) -> list[int]:
        """Raises OSError if there is no answer in time."""
        for offset, buffer in placement.staged if action == "put" else ():
            self._staging[offset : offset + len(buffer)] = buffer
        self._socket.settimeout(seconds)
        program.send(self._socket, [action, names, placement.values])
        results: list[int] = program.receive(self._socket)
        for offset, buffer in placement.staged if action in ("get", "get_beginnings") else ():
            buffer[:] = self._staging[offset : offset + len(buffer)]
        return results

    def close(self) -> None:
        self._cleanup.close()
