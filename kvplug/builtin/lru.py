"""The `lru` eviction policy."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

import kvplug


class LeastRecentlyUsed(kvplug.EvictionPolicy):
    def __init__(self) -> None:
        self._oldest_first: OrderedDict[bytes, None] = OrderedDict()

    def touch(self, keys: Sequence[bytes]) -> None:
        order = self._oldest_first
        # Backwards, so that the head is the most recent and outlives the tail.
        for key in reversed(keys):
            try:
                order.move_to_end(key)
            except KeyError:
                order[key] = None

    def discard(self, key: bytes) -> None:
        self._oldest_first.pop(key, None)

    def victims(self) -> Iterator[bytes]:
        return iter(self._oldest_first)


@kvplug.hookimpl
def kvplug_eviction_policies() -> list[kvplug.Provider[kvplug.EvictionPolicy]]:
    return [kvplug.Provider("lru", lambda _: LeastRecentlyUsed())]
