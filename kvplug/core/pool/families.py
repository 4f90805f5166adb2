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
        """By namespace. An empty table is removed."""
        self.parents: dict[bytes, bytes] = {}
        self.child_counts: dict[bytes, int] = {}
        self.deferred: dict[bytes, None] = {}

    def has(self, digest: bytes) -> bool:
        """Whether any shard has the chunk."""
        for table in self.tables.values():  # noqa: SIM110 (`any` takes three times as long)
            if digest in table:
                return True
        return False

    def keys_of(self, digest: bytes) -> list[bytes]:
        """The chunk's key on each shard that has it."""
        return [namespace + digest for namespace, table in self.tables.items() if digest in table]

    def link(self, previous: bytes | None, digests: Iterable[bytes]) -> None:
        """Records that these chunks follow `previous`, and one another, in a prompt. Uncached chunks are skipped."""
        for digest in digests:
            # A chunk's parent may be further back, if the prompt had a gap when the chunk was linked.
            if previous is None or self.parents.get(digest) != previous:
                if not self.has(digest):
                    continue
                if previous:
                    self._set_parent(digest, previous)
            previous = digest

    def _set_parent(self, digest: bytes, parent: bytes) -> None:
        # An engine's own keys can come in any order, and chunks that form a cycle would never be evicted.
        if parent != digest and not (digest in self.child_counts and digest in self.lineage(parent)):
            if digest in self.parents:
                self.unlink(digest)
            self.parents[digest] = parent
            self.child_counts[parent] = self.child_counts.get(parent, 0) + 1

    def unlink(self, digest: bytes) -> bytes | None:
        """Call it when the chunk has left every shard. Returns its parent, if that is deferred and now has no child."""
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
