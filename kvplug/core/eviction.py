"""The contract of an eviction policy."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence


class EvictionPolicy(ABC):
    """Decides which of the pool's chunks to evict first.

    The service makes one call at a time, and no other call while it iterates over `victims`. No method may block.
    """

    def expect(self, parts: Sequence[Sequence[bytes]]) -> None:  # noqa: B027
        """Optional. Called when a request arrives, with its keys, whether they are cached or not.

        `parts` has one list of keys, head first, for each group on each rank.
        """

    @abstractmethod
    def touch(self, keys: Sequence[bytes]) -> None:
        """Called when these cached chunks of one prompt, head first, were used or stored.

        Some may be new to the policy.

        After a lookup, `keys` begins at the prompt's start. A long prompt comes in several calls, the tail first. After
        a store, `keys` has the chunk before the stored ones, and then what one rank stored.

        The pool evicts a chunk on all ranks together, and never before a chunk that follows it. If the pool spares a
        victim for that reason, it touches that chunk again.
        """

    @abstractmethod
    def discard(self, key: bytes) -> None:
        """Called when this chunk has left the pool."""

    @abstractmethod
    def victims(self) -> Iterator[bytes]:
        """Yield every cached chunk, starting with the one to evict first.

        Yield a prompt's tail before its head, since the tail is useless without the head. Yielding a chunk does not
        evict it: the pool skips chunks that are in use, and stops when it has enough room.
        """
