"""Chooses the chunks to evict."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from kvplug.core.keys import NAMESPACE_BYTES
from kvplug.core.pool.families import Chunk, Family
from kvplug.core.tiers import Location


class Victim(NamedTuple):
    family: Family
    namespace: bytes
    digest: bytes
    location: Location


class Victims:
    """One pass over the pool, in the policy's order but with tails before their heads. It changes no table.

    A chunk on one rank is useless without the same chunk on the other ranks. So if the policy names one of its keys,
    all are chosen.
    """

    def __init__(
        self, families: Mapping[bytes, Family], pinned: Container[Location], kept: set[Chunk], max_deferred: float
    ) -> None:
        """`kept` are chunks of the prompt that is being stored. Neither they nor the chunks before them are chosen."""
        self.newly_deferred: dict[Chunk, None] = {}
        """Chunks that came up for eviction while another chunk still followed them."""
        self.in_use: list[Victim] = []
        """Chunks that came up for eviction while they were pinned."""
        self._families, self._pinned, self._kept = families, pinned, kept
        self._seen, self._max_deferred = set(kept), max_deferred
        self.has_stopped_early = False
        self._chosen_children: Counter[Chunk] = Counter()

    def among(self, ready: Iterable[Chunk], keys: Iterable[bytes]) -> Iterator[Victim]:
        """Yields victims only among these chunks and their deferred ancestors. Call `choose` afterwards for more."""
        return self._in_order(chain(ready, self._named(keys)))

    def choose(self, ready: Iterable[Chunk], policy_order: Iterable[bytes]) -> Iterator[Victim]:
        """Yields victims: first the `ready` chunks, then those that the policy names, and then any others."""
        # All other chunks follow the policy's, so that a policy which fails or forgets chunks cannot block the pool.
        yield from self._in_order(chain(ready, self._named(policy_order), self._all_chunks()))
        if self.has_stopped_early:
            return
        # Every chunk that is left comes before a chunk in use. A hit pins what it needs, so these may go as a last
        # resort.
        for family, digest in self._kept:
            for ancestor in family.lineage(family.parents.get(digest)):
                if (family, ancestor) in self._kept:
                    break
                self._seen.add((family, ancestor))
        for family, digest in self.newly_deferred:
            if (family, digest) not in self._seen:
                yield from self._unpinned(family, digest)

    def _in_order(self, chunks: Iterable[Chunk]) -> Iterator[Victim]:
        for chunk in chunks:
            if self._max_deferred <= 0:
                self.has_stopped_early = True
                return
            if chunk not in self._seen and chunk not in self.newly_deferred:
                yield from self._with_deferred_ancestors(*chunk)

    def _with_deferred_ancestors(self, family: Family, digest: bytes) -> Iterator[Victim]:
        while family.child_counts.get(digest, 0) <= self._chosen_children.get((family, digest), 0):
            self._seen.add((family, digest))
            is_whole = True
            for namespace, table in reversed(family.tables.items()):
                if (location := table.get(digest)) and location not in self._pinned:
                    yield Victim(family, namespace, digest, location)
                elif location:
                    is_whole = False
                    self.in_use.append(Victim(family, namespace, digest, location))
            if not is_whole or (parent := family.parents.get(digest)) is None:
                return
            self._chosen_children[family, parent] += 1
            if (parent not in family.deferred and (family, parent) not in self.newly_deferred) or (
                family,
                parent,
            ) in self._seen:
                return
            digest = parent
        self._max_deferred -= digest not in family.deferred and (family, digest) not in self.newly_deferred
        self.newly_deferred[family, digest] = None

    def _unpinned(self, family: Family, digest: bytes) -> Iterator[Victim]:
        for namespace, table in reversed(family.tables.items()):
            if (location := table.get(digest)) and location not in self._pinned:
                yield Victim(family, namespace, digest, location)

    def _named(self, keys: Iterable[bytes]) -> Iterator[Chunk]:
        for key in keys:
            namespace, digest = key[:NAMESPACE_BYTES], key[NAMESPACE_BYTES:]
            if (family := self._families.get(namespace)) and digest in family.tables[namespace]:
                yield family, digest

    def _all_chunks(self) -> Iterator[Chunk]:
        return ((family, digest) for namespace, family in self._families.items() for digest in family.tables[namespace])
