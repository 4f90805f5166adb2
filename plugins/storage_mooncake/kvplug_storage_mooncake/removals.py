"""Keeps a value from being removed while this server reads it.

The master reuses a removed value's memory at once, so such a read could get another value's bytes. If another server
removes the value, the service's checksum turns that read into a miss.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class Removals:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: Counter[str] = Counter()
        self._removers: Counter[str] = Counter()

    @contextmanager
    def reading(self, names: Iterable[str]) -> Iterator[list[str]]:
        """Yields the names that are not being removed, without repeats. It never waits."""
        with self._changed:
            readable = Counter({name: 1 for name in names if name not in self._removers})
            self._readers += readable
        try:
            yield list(readable)
        finally:
            with self._changed:
                self._readers -= readable
                self._changed.notify_all()

    @contextmanager
    def removing(self, names: Iterable[str]) -> Iterator[None]:
        """Waits for the reads of these names, each of which has a deadline."""
        removed = Counter(names)
        with self._changed:
            self._removers += removed
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._readers.keys().isdisjoint(removed))
            yield
        finally:
            with self._changed:
                self._removers -= removed
