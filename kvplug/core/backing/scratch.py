"""Memory outside the pool, in which chunks are encoded, decoded, encrypted and decrypted."""

import mmap
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

_MIN_HUGE_BYTES = 4 * 1024**2


class Scratch:
    """The buffers of one call, each with its purpose."""

    def __init__(self) -> None:
        self._by_purpose: dict[str, memoryview] = {}

    def buffer(self, purpose: str, size: int) -> memoryview:
        """Gives the same bytes again for the same purpose, until a larger size is asked for."""
        # One spare byte, since an empty mapping cannot be made.
        if len(self._by_purpose.get(purpose, b"")) <= size:
            self._by_purpose[purpose] = new_pages(size + 1, huge=size >= _MIN_HUGE_BYTES)
        return self._by_purpose[purpose][:size]

    def buffers(self, purpose: str, sizes: Sequence[int]) -> list[memoryview]:
        """Each begins on a page of its own."""
        left, rooms = self.buffer(purpose, sum(sizes) + mmap.PAGESIZE * len(sizes)), []
        for size in sizes:
            rooms.append(left[:size])
            left = left[size + -size % mmap.PAGESIZE :]
        return rooms


class ScratchLender:
    """Lends the same buffers again and again, since faulting in fresh pages would cost as much as encoding does.

    All of a tier's threads share them, so the memory depends on how many calls run at once.
    """

    def __init__(self) -> None:
        self._idle: deque[Scratch] = deque(maxlen=1)

    def keep_at_most(self, calls: int) -> None:
        """Frees the idle buffers, and from now on keeps the buffers of at most this many calls."""
        self._idle = deque(maxlen=calls)

    @contextmanager
    def lend(self) -> Iterator[Scratch]:
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = Scratch()
        try:
            yield scratch
        finally:
            self._idle.append(scratch)


def new_pages(size: int, huge: bool = False) -> memoryview:
    """New memory, page-aligned for direct I/O. A page takes physical memory only once it is written."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if huge:
        with suppress(OSError):  # the kernel has no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
