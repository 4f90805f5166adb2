"""Clears whole models from the pool. Their chunks become invisible at once, and are freed in steps."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any

from kvplug.core.pool.families import Table
from kvplug.core.pool.index import CHUNKS_PER_SLICE, Index
from kvplug.core.steps import Steps
from kvplug.core.tiers import Location


class Clears:
    """The caller holds the pool's lock."""

    def __init__(self, index: Index) -> None:
        self.count = 0
        """How many clears there have been. Work that began before a clear sees it change, and keeps nothing."""
        self._index = index
        self._count_by_prefix: Counter[bytes] = Counter()
        self._unfreed_tables: list[tuple[bytes, Table]] = []  # each with its namespace
        self._unfreed_links: list[dict[bytes, Any]] = []

    @property
    def has_unfreed_chunks(self) -> bool:
        return bool(self._unfreed_tables)

    def count_for(self, namespace: bytes) -> int:
        """How many clears have covered this namespace."""
        counts = self._count_by_prefix
        return sum(counts[prefix] for prefix in counts if namespace.startswith(prefix)) if counts else 0

    def clear(self, prefix: bytes) -> int:
        """Makes the chunks with this prefix invisible, and returns how many there were. Call `free_all` afterwards."""
        index, chunks = self._index, 0
        self.count += 1
        self._count_by_prefix[prefix] += 1
        index.discard_reservations(prefix)
        for namespace in index.namespaces(prefix):
            family = index.families[namespace]
            self._unfreed_tables.append((namespace, table := index.take_table(namespace)))
            chunks += len(table)
            if not family.tables:
                self._unfreed_links += filter(None, (family.parents, family.child_counts, family.deferred))
        index.watcher.cleared(index.name, prefix, chunks)
        return chunks

    def find_also_cleared(self, namespace: bytes, digests: Iterable[bytes]) -> list[Location | None]:
        """Like `Index.find`, but also finds chunks that were cleared or removed while a hit still pins them."""
        index = self._index
        if not (index.removed_but_pinned or self._unfreed_tables):
            return index.find(namespace, digests)
        return [index.location_of(namespace + digest) or self._find_pinned(namespace, digest) for digest in digests]

    def free_all(self) -> Steps[None]:
        while self._unfreed_tables:
            self.free_some()
            yield None
        # Dropping a dict of millions of entries would free them all without a pause.
        while self._unfreed_links:
            links = self._unfreed_links[-1]
            for _ in range(min(len(links), 16 * CHUNKS_PER_SLICE)):
                links.popitem()
            if not links:
                self._unfreed_links.pop()
            yield None

    def free_some(self) -> None:
        index, (namespace, table), gone = self._index, self._unfreed_tables[-1], []
        for _ in range(min(len(table), CHUNKS_PER_SLICE)):
            digest, location = table.popitem()
            index.free_removed(key := namespace + digest, location)
            if not index.location_of(key):  # it may have been stored again since the clear
                gone.append(key)
        if not table:
            self._unfreed_tables.pop()
        index.order.discard(gone)

    def _find_pinned(self, namespace: bytes, digest: bytes) -> Location | None:
        unfreed = (table.get(digest) for its_namespace, table in self._unfreed_tables if its_namespace == namespace)
        removed = self._index.removed_but_pinned.get(namespace + digest, ())
        return next((location for location in chain(unfreed, removed) if location in self._index.pins), None)
