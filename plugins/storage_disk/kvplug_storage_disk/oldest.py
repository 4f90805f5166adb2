"""Picks the least recently used chunks out of a scan."""

import heapq
from collections import deque
from collections.abc import Generator, Iterable

_STEP_CHUNKS = 1024


class Oldest:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._heap: list[tuple[int, bytes]] = []  # with times negated, so that the newest is on top

    def add(self, chunks: Iterable[tuple[int, bytes]]) -> None:
        """Each chunk is given as its time of last use and its key."""
        heap = self._heap
        for used_at, key in chunks:
            (heapq.heappush if len(heap) < self._limit else heapq.heappushpop)(heap, (-used_at, key))

    def in_order(self, scan_began: int) -> Generator[None, None, deque[tuple[int, bytes]]]:
        """Returns the chunks, oldest first.

        It works in steps, since one sort would hold the GIL for tens of milliseconds.
        """
        victims: deque[tuple[int, bytes]] = deque()
        while self._heap:
            negated, key = heapq.heappop(self._heap)
            victims.appendleft((-negated, key))
            if len(victims) % _STEP_CHUNKS == 0:
                yield
        # Drop the chunks used since the scan began: it has seen only some of those, and the others may be older.
        while victims and victims[0][0] <= scan_began < victims[-1][0]:
            victims.pop()
        return victims
