"""One prompt's chunks, over all the groups and ranks of an engine."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

from kvplug.core.index import Index
from kvplug.core.prefix import restorable_ends
from kvplug.core.registry import Member, Part
from kvplug.core.tiers import Location


class Prompt:
    """A view of the index as it is now; it does not follow later changes."""

    def __init__(self, index: Index, member: Member, digests: Sequence[bytes]) -> None:
        self._index = index
        self._chunk_tokens = member.registration.chunk_tokens
        self.keys = {part: [part.namespace + digest for digest in digests] for part in member.deployment.parts}
        self.locations = {part: list(map(index.locations.get, keys)) for part, keys in self.keys.items()}
        self.own_parts = {part.group: part for part in self.keys if member.namespaces.get(part.group) == part.namespace}

    def head_first(self, chunks: int) -> list[bytes]:
        """The keys of the first chunks. All the parts of a chunk stay together, so that they age together."""
        return list(chain.from_iterable(zip(*(keys[:chunks] for keys in self.keys.values()), strict=True)))

    def hit_end(self, start: int, budget: int | None) -> int:
        """The furthest restorable end whose chunks, those already pinned aside, take at most `budget` bytes."""
        parts = [(part.layout, found) for part, found in self.locations.items()]
        ends = restorable_ends(parts, start, self._chunk_tokens)
        if not ends:
            return start
        if budget is None or sum(part.size * len(self._needed(part, start, ends[-1])) for part in self.keys) <= budget:
            return ends[-1]

        unpinned_before = {
            part: list(accumulate((location not in self._index.pins for location in found), initial=0))
            for part, found in self.locations.items()
        }

        def cost(end: int, part: Part) -> int:
            chunks = self._needed(part, start, end)
            return part.size * (unpinned_before[part][chunks.stop] - unpinned_before[part][chunks.start])

        return next((end for end in reversed(ends) if sum(cost(end, part) for part in self.keys) <= budget), start)

    def needed_locations(self, start: int, end: int) -> dict[Part, list[Location]]:
        needed = {part: self._needed(part, start, end) for part in self.keys}
        return {part: [*filter(None, self.locations[part][r.start : r.stop])] for part, r in needed.items()}

    def missing(self, offered: Mapping[str, Sequence[int]]) -> dict[int, list[Part]]:
        """By rising position, the offered chunks that nobody has stored or is storing. A repeated key counts once."""
        missing: dict[int, list[Part]] = {}
        for group, chunks in offered.items():
            part = self.own_parts[group]
            for key, chunk in {self.keys[part][chunk]: chunk for chunk in sorted(chunks, reverse=True)}.items():
                if key not in self._index.locations and key not in self._index.reserved:
                    missing.setdefault(chunk, []).append(part)
        return dict(sorted(missing.items()))

    def storable_chunks(self, offered: Mapping[str, Sequence[int]], budget: int) -> int:
        """How many leading chunks fit in `budget` once every rank has stored what this one offers.

        Without this, the first rank to store a long prompt would fill the pool and leave no hit at all.
        """
        costs = []
        for part, found in self.locations.items():
            expected = set(offered.get(part.group, ())) if part.group in self.own_parts else range(len(found))
            present = [at not in self._index.pins if at else chunk in expected for chunk, at in enumerate(found)]
            costs.append([part.size * counted for counted in present])
        return sum(total <= budget for total in accumulate(map(sum, zip(*costs, strict=True))))

    def _needed(self, part: Part, start: int, end: int) -> range:
        return part.layout.needed_chunks(start, end, self._chunk_tokens)
