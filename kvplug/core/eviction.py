"""The contract of an eviction policy."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence


class EvictionPolicy(ABC):
    """Orders cached chunks by how little they would be missed.

    The caller guarantees one call at a time, and no other call while it is reading `victims`. Methods must not block.
    """

    def expect(self, parts: Sequence[Sequence[bytes]]) -> None:  # noqa: B027
        """Optional. A request has arrived. For each group and rank, these are its keys, cached or not, head first."""

    @abstractmethod
    def touch(self, keys: Sequence[bytes]) -> None:
        """These cached chunks of one prompt, head first, were just used or stored. Some may be new.

        A lookup gives the prompt from its start, a long one in several calls with the tail first. A store gives one
        rank's part of what it stored, after the chunk before that. The pool evicts a chunk on all ranks together, and
        never before a chunk that follows it. A chunk that it keeps for that reason is touched again.
        """

    @abstractmethod
    def discard(self, key: bytes) -> None:
        """This chunk has left the cache."""

    @abstractmethod
    def victims(self) -> Iterator[bytes]:
        """Every chunk, the one to evict first in front; a prompt's tail before its head, without which it is useless.

        Yielding a chunk does not evict it: the caller passes over those in use, and stops when it has enough.
        """
