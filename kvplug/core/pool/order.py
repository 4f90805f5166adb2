"""The order in which chunks are evicted: first those that only waited for their tails to go, then the policy's."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from kvplug.core.eviction import EvictionPolicy
from kvplug.core.faults import Faults
from kvplug.core.pool.families import Chunk, Family


class EvictionOrder:
    """The only caller of the eviction policy. A policy's exception is counted and logged, and goes no further."""

    def __init__(self, policy: EvictionPolicy, faults: Faults) -> None:
        self.policy_learns = type(policy).expect is not EvictionPolicy.expect
        """Whether the policy wants to hear of every request, cached or not."""
        self._policy, self._in_policy = policy, faults.contained("the eviction policy")
        self._ready: deque[Chunk] = deque()

    def expect(self, keys_by_shard: Sequence[Sequence[bytes]]) -> None:
        with self._in_policy:
            self._policy.expect(keys_by_shard)

    def touch(self, keys: Sequence[bytes]) -> None:
        with self._in_policy:
            self._policy.touch(keys)

    def discard(self, keys: Iterable[bytes]) -> None:
        with self._in_policy:
            for key in keys:
                self._policy.discard(key)

    def policy_victims(self, limit: int) -> Iterator[bytes]:
        """The policy's first `limit` keys. Without a limit, a faulty policy could name keys for ever."""
        with self._in_policy:
            yield from map(bytes, islice(self._policy.victims(), limit))

    def unlink(self, family: Family, digest: bytes) -> None:
        """Call it when a chunk has left every shard. Its parent may now be ready to evict."""
        if parent := family.unlink(digest):
            self._ready.append((family, parent))

    def evict_next(self, family: Family, digest: bytes) -> None:
        family.deferred[digest] = None
        self._ready.appendleft((family, digest))

    def ready_chunks(self) -> Iterator[Chunk]:
        """The deferred chunks that no other chunk follows any more. Also drops stale entries from the queue's front."""
        while self._ready and not _is_still_deferred(self._ready[0]):
            self._ready.popleft()
        return filter(_is_still_deferred, self._ready)

    def compact_ready_chunks(self) -> Iterable[Chunk]:
        """Like `ready_chunks`, but drops stale and repeated entries from the whole queue."""
        self._ready = deque(dict.fromkeys(self.ready_chunks()))
        return self._ready


def _is_still_deferred(chunk: Chunk) -> bool:
    family, digest = chunk
    return bool(family.tables) and digest in family.deferred
