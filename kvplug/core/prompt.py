"""One prompt's chunks on all the groups and ranks of an engine, and where a hit on them can end."""

import copy
from bisect import bisect_right
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import accumulate, chain, compress, repeat
from operator import ge, or_
from typing import TypeAlias

from kvplug.core.layout import Layout
from kvplug.core.pool.index import Index
from kvplug.core.prefix import longest_end, restorable_ends
from kvplug.core.registry import Registered, Shard
from kvplug.core.steps import Steps, slices
from kvplug.core.tiers import Location

ShardsByKey: TypeAlias = dict[bytes, Shard]
"""Keys, head first, and the shard of each."""


class Prompt:
    """A prompt's digests, and where `find_in` last saw its chunks.

    It pins nothing, so a pause may leave it out of date.
    """

    def __init__(
        self,
        registered: Registered,
        digests: Sequence[bytes],
        shards: Sequence[Shard] | None = None,
        group_starts: Mapping[str, int] | None = None,
    ) -> None:
        self.registered, self.digests, self.group_starts = registered, digests, group_starts or {}
        self.shards = registered.deployment.shards if shards is None else shards
        self.chunk_tokens = registered.registration.chunk_tokens
        self.key_count = len(digests) * len(self.shards)
        self.locations: dict[Shard, list[Location | None]] = {}
        """Where each chunk is in the pool."""
        self.present: dict[Shard, Sequence[object]] = {}
        """For each chunk, a true value if it is in the pool, or is known to be available elsewhere."""
        self._takes_no_room: dict[Shard, list[bool]] = {}

    def find_in(self, index: Index, elsewhere: Container[bytes] = (), takes_room: bool = True) -> Steps[None]:
        """Fills `locations` and `present` from the index. The keys in `elsewhere` count as present too.

        `takes_room` says whether a hit would bring those keys into the pool.
        """
        parts = list(slices(0, len(self.digests)))
        for shard in self.shards:
            found: list[Location | None] = []
            outside: list[bool] = []
            for part in parts:
                found += index.find(shard.namespace, self.digests[part])
                if elsewhere:
                    outside += map(elsewhere.__contains__, shard.keys(self.digests[part]))
                yield None
            self.locations[shard] = found
            self.present[shard] = list(map(or_, map(bool, found), outside)) if outside else found
            if outside and not takes_room:
                self._takes_no_room[shard] = [not at for at in found]

    def add_elsewhere(self, keys: Container[bytes], paid_for: Container[bytes] = ()) -> None:
        """Counts `keys` as present too.

        A hit would bring them into the pool, where those in `paid_for` already have room.
        """
        for shard in self.shards:
            own = shard.keys(self.digests)
            free = self._takes_no_room.get(shard)
            if free:
                free = [flag and bool(here) for flag, here in zip(free, self.present[shard], strict=True)]
            if paid_for:
                free = list(map(or_, free or repeat(False), map(paid_for.__contains__, own)))
            if free:
                self._takes_no_room[shard] = free
            self.present[shard] = list(map(or_, map(bool, self.present[shard]), map(keys.__contains__, own)))

    def with_all_but(self, keys: Container[bytes]) -> "Prompt":
        """A copy in which every absent chunk counts as present, except for `keys`."""
        hoped = copy.copy(self)
        hoped.present = {
            shard: list(map(ge, map(bool, flags), map(keys.__contains__, shard.keys(self.digests))))
            if keys
            else [True] * len(flags)
            for shard, flags in self.present.items()
        }
        return hoped

    @property
    def has_trailing_groups(self) -> bool:
        """Whether some group is a window or a recurrent state. A hit needs only the last chunks of such a group."""
        return any(shard.layout.kind != "full" for shard in self.shards)

    def chunks_before_gap(self, start: int) -> int:
        """The position of the first chunk, from token `start` on, that a full-attention group lacks."""
        full = [part for part in self._flags() if part[0].kind == "full"]
        return longest_end(full, start, self.chunk_tokens) // self.chunk_tokens if full else len(self.digests)

    def could_grow(self, start: int) -> bool:
        """Whether a hit from `start` ends before the prompt does."""
        return longest_end(self._flags(), start, self.chunk_tokens) < len(self.digests) * self.chunk_tokens

    def hit_end(self, start: int, budget: int | None, pinned: Container[Location | None]) -> int:
        """The end of the longest hit whose chunks take at most `budget` bytes. Chunks in `pinned` cost nothing.

        A budget of None is no limit. Without a hit, the result is `start`.
        """
        ends = restorable_ends(self._flags(), start, self.chunk_tokens) if self.registered.has_all_ranks else []
        if not ends:
            return start
        if (
            budget is None
            or sum(shard.size * len(self.chunks_of(shard, start, ends[-1])) for shard in self.shards) <= budget
        ):
            return ends[-1]

        free_before = {shard: self._free_chunks_before(shard, pinned) for shard in self.shards}

        def cost(end: int, shards: Mapping[Shard, list[int]]) -> int:
            needed = ((shard, self.chunks_of(shard, start, end), free) for shard, free in shards.items())
            return sum(
                shard.size * (len(chunks) - free[chunks.stop] + free[chunks.start]) for shard, chunks, free in needed
            )

        # Only the cost of full attention grows with the end, so only that cost can be bisected. A window or a state may
        # be pinned at one end and not at another.
        growing = {shard: free for shard, free in free_before.items() if shard.layout.kind == "full"}
        affordable = ends[: bisect_right(ends, budget, key=lambda end: cost(end, growing))]
        return next((end for end in reversed(affordable) if cost(end, free_before) <= budget), start)

    def needed_chunks(self, start: int, end: int) -> ShardsByKey:
        """The keys that a load of the tokens [start, end) reads, head first."""
        places = [(chunk, shard) for shard in self.shards for chunk in self.chunks_of(shard, start, end)]
        places.sort(key=lambda place: place[0])
        return {shard.namespace + self.digests[chunk]: shard for chunk, shard in places}

    def chunks_of(self, shard: Shard, start: int, end: int) -> range:
        """The positions of one shard's chunks that a load of the tokens [start, end) reads."""
        return shard.layout.needed_chunks(max(start, self.group_starts.get(shard.group, 0)), end, self.chunk_tokens)

    def absent_keys(self, start: int, end: int) -> Iterator[bytes]:
        """The absent keys of the tokens [start, end): full attention's from the head, then the rest from the end."""
        chunks = range(start // self.chunk_tokens, -(-end // self.chunk_tokens) if end > start else 0)
        for is_full, order in ((True, chunks), (False, chunks[::-1])):
            parts = [(s.namespace, self._flags_of(s)) for s in self.present if (s.layout.kind == "full") == is_full]
            yield from (name + self.digests[chunk] for chunk in order for name, flags in parts if not flags[chunk])

    def present_keys(self, part: slice) -> list[bytes]:
        """The present keys of these chunks, head first. All the shards of a chunk come together."""
        keys = zip(*(shard.keys(self.digests[part]) for shard in self.shards), strict=True)
        flags = zip(*(self.present[shard][part] for shard in self.shards), strict=True)
        return list(compress(chain.from_iterable(keys), chain.from_iterable(flags)))

    def _free_chunks_before(self, shard: Shard, pinned: Container[Location | None]) -> list[int]:
        """For each position, how many chunks before it would cost a hit no room."""
        flags = map(pinned.__contains__, self.locations[shard])
        free = self._takes_no_room.get(shard)
        return list(accumulate(map(or_, flags, free) if free else flags, initial=0))

    def _flags(self) -> list[tuple[Layout, Sequence[object]]]:
        return [(shard.layout, self._flags_of(shard)) for shard in self.present]

    def _flags_of(self, shard: Shard) -> Sequence[object]:
        """The shard's `present`. Chunks before the group's start are not needed, so they count as present."""
        flags = self.present[shard]
        unneeded = min(self.group_starts.get(shard.group, 0) // self.chunk_tokens, len(flags))
        return [*[True] * unneeded, *flags[unneeded:]] if unneeded else flags
