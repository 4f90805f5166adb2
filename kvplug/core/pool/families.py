"""Which cached chunk follows which, so that a prompt's head outlives its tail."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from kvplug.core.tiers import Location

Table: TypeAlias = dict[bytes, Location]
"""One shard's chunks, by digest."""


class Family:
    """The chunks of all the shards of one engine, and of every engine that shares its keys.

    A store tells the eviction policy only of its own span, so to the policy a long prompt's head looks older than its
    tail. When the policy names a chunk that another still follows, the chunk is only marked as deferred. It is evicted
    as soon as the last chunk that follows it has been.
    """

    def __init__(self) -> None:
        self.tables: dict[bytes, Table] = {}
        """By namespace. None is empty."""
        self.parents: dict[bytes, bytes] = {}
        self.child_counts: dict[bytes, int] = {}
        self.deferred: dict[bytes, None] = {}

    def has(self, digest: bytes) -> bool:
        """On any shard."""
        for table in self.tables.values():  # noqa: SIM110 (`any` takes three times as long)
            if digest in table:
                return True
        return False

    def keys_of(self, digest: bytes) -> list[bytes]:
        """On the shards that have it."""
        return [namespace + digest for namespace, table in self.tables.items() if digest in table]

    def link(self, previous: bytes | None, digests: Iterable[bytes]) -> None:
        """These chunks follow one another in a prompt. Those that are not cached are passed over."""
        for digest in digests:
            # Its parent may be an earlier chunk, from when the prompt had a gap.
            if previous is None or self.parents.get(digest) != previous:
                if not self.has(digest):
                    continue
                if previous:
                    self._set_parent(digest, previous)
            previous = digest

    def _set_parent(self, digest: bytes, parent: bytes) -> None:
        # An engine's own keys can come in any order, and chunks in a circle would never be evicted.
        if parent != digest and not (digest in self.child_counts and digest in self.lineage(parent)):
            if digest in self.parents:
                self.unlink(digest)
            self.parents[digest] = parent
            self.child_counts[parent] = self.child_counts.get(parent, 0) + 1

    def unlink(self, digest: bytes) -> bytes | None:
        """The chunk has left every shard. Returns its parent, if that must be evicted next."""
        self.deferred.pop(digest, None)
        if (parent := self.parents.pop(digest, None)) is None:
            return None
        if count := self.child_counts.pop(parent) - 1:
            self.child_counts[parent] = count
        return parent if not count and parent in self.deferred else None

    def lineage(self, digest: bytes | None) -> Iterator[bytes]:
        """A chunk and those before it, as far back as they are linked."""
        while digest is not None:
            yield digest
            digest = self.parents.get(digest)


Chunk: TypeAlias = tuple[Family, bytes]
"""One digest, on all the shards of a family."""
