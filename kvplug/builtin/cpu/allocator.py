"""Allocates ranges of bytes in the pool."""

from bisect import bisect_left, insort

Extent = tuple[int, int]
"""An offset and a length."""


class Allocator:
    """Best fit over free extents, which merge with their neighbours.

    When no extent is large enough, an allocation is made of several. So freeing n bytes anywhere makes room for n
    bytes, and models with different chunk sizes never force more evictions than their bytes need.
    """

    def __init__(self, capacity: int) -> None:
        self._by_length: list[tuple[int, int]] = []  # (length, offset), sorted
        self._length_at: dict[int, int] = {}
        self._offset_ending_at: dict[int, int] = {}
        self._add(0, capacity)

    def allocate(self, size: int) -> list[Extent]:
        """The caller makes sure that `size` bytes are free."""
        by_length = self._by_length
        if (best := bisect_left(by_length, (size, 0))) < len(by_length):
            # The usual case: the front of an extent is taken, and the rest keeps its place in the order.
            length, offset = by_length[best]
            if length - size > (by_length[best - 1][0] if best else 0):
                by_length[best] = length - size, offset + size
                self._length_at[offset + size] = self._length_at.pop(offset) - size
                self._offset_ending_at[offset + length] = offset + size
                return [(offset, size)]
        extents = []
        while size:
            best = min(bisect_left(self._by_length, (size, 0)), len(self._by_length) - 1)
            length, offset = self._by_length[best]
            self._remove(offset)
            if length > size:
                self._add(offset + size, length - size)
            extents.append((offset, min(length, size)))
            size -= min(length, size)
        return extents

    def free(self, extents: list[Extent]) -> None:
        for offset, length in extents:
            if offset + length in self._length_at:
                length += self._remove(offset + length)
            if offset in self._offset_ending_at:
                offset = self._offset_ending_at[offset]
                length += self._remove(offset)
            self._add(offset, length)

    def _add(self, offset: int, length: int) -> None:
        insort(self._by_length, (length, offset))
        self._length_at[offset] = length
        self._offset_ending_at[offset + length] = offset

    def _remove(self, offset: int) -> int:
        length = self._length_at.pop(offset)
        del self._offset_ending_at[offset + length]
        del self._by_length[bisect_left(self._by_length, (length, offset))]
        return length
