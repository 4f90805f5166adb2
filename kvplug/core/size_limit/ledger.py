"""The size and last use of each value in a tier. The caller makes one call at a time."""

import heapq
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from kvplug.core.size_limit.listed import ListedValue

_MAX_UNWRITTEN = 2**17
_SPARE_HEAP_ENTRIES = 1024


class Ledger:
    def __init__(self, values: Iterable[ListedValue]) -> None:
        self.values = {value.key: value for value in values}
        self.used_bytes = sum(value.size for value in self.values.values())
        self._latest_ns = max((value.used_at_ns for value in self.values.values()), default=0)
        # The last use of keys that are not written yet. A prompt is touched first, and its writes then come in any
        # order.
        self._unwritten: OrderedDict[bytes, int] = OrderedDict()
        self._rebuild_heap()

    def touch(self, head_first: Sequence[bytes]) -> None:
        # Tails get older times than heads, since a chunk is of no use without those before it.
        for key in reversed(head_first):
            # Never backwards, even if the clock steps back.
            self._latest_ns = max(self._latest_ns + 1, time.time_ns())
            if value := self.values.get(key):
                self.values[key] = ListedValue(key, value.size, self._latest_ns)
            else:
                self._unwritten[key] = self._latest_ns
                self._unwritten.move_to_end(key)
        while len(self._unwritten) > _MAX_UNWRITTEN:
            self._unwritten.popitem(last=False)

    def take_write_times(self, head_first: Sequence[bytes]) -> list[int]:
        """The last use of each key that is about to be written. Writing a key that was not touched is a use."""
        self.touch([key for key in head_first if key not in self._unwritten])
        return [
            self.values[key].used_at_ns if key in self.values else self._unwritten.pop(key, self._latest_ns)
            for key in head_first
        ]

    def put(self, value: ListedValue) -> None:
        """Adds or replaces a value. If its key is known to have been used later, that later time stays."""
        old = self.remove(value.key)
        used_at_ns = max(value.used_at_ns, self._unwritten.pop(value.key, 0), old.used_at_ns if old else 0)
        self.values[value.key] = ListedValue(value.key, value.size, used_at_ns)
        self.used_bytes += value.size
        if old is None:
            heapq.heappush(self._heap, (used_at_ns, value.key))
        if len(self._heap) > 2 * len(self.values) + _SPARE_HEAP_ENTRIES:
            self._rebuild_heap()

    def remove(self, key: bytes) -> ListedValue | None:
        if value := self.values.pop(key, None):
            self.used_bytes -= value.size
        return value

    @contextmanager
    def oldest_first(self) -> Iterator[Iterator[ListedValue]]:
        """Yields the values in the order of eviction, without removing any. The ledger must not change meanwhile."""
        given: dict[bytes, int] = {}

        def pop_each() -> Iterator[ListedValue]:
            # The heap is corrected only here, which keeps a touch cheap. So an entry may be stale, or be there twice.
            while self._heap:
                used_at_ns, key = heapq.heappop(self._heap)
                if key in given or (value := self.values.get(key)) is None:
                    continue
                if value.used_at_ns == used_at_ns:
                    given[key] = used_at_ns
                    yield value
                else:
                    heapq.heappush(self._heap, (value.used_at_ns, key))

        try:
            yield pop_each()
        finally:
            for key, used_at_ns in given.items():
                heapq.heappush(self._heap, (used_at_ns, key))

    def _rebuild_heap(self) -> None:
        self._heap = [(value.used_at_ns, value.key) for value in self.values.values()]
        heapq.heapify(self._heap)
