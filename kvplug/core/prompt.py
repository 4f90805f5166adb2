"""One prompt's chunks, over all the groups and ranks of an engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, compress, islice
from typing import Any, TypeAlias

from kvplug.core.index import Index
from kvplug.core.layout import Layout
from kvplug.core.prefix import longest_end, restorable_ends
from kvplug.core.registry import Member, Part
from kvplug.core.status import Cause
from kvplug.core.tiers import Location

Positions: TypeAlias = Mapping[str, Sequence[int]]
"""For each of a rank's groups, some positions in a prompt's digests."""

Chunks: TypeAlias = dict[bytes, Part]
"""Keys, head first, and what each belongs to."""

_BELOW: Location = b"in a backing tier"
_IN_PLACE: Location = b"in a tier that workers read"


class Prompt:
    """A view of the index as it is now. What a `search` has found below the pool counts as cached."""

    def __init__(self, index: Index, member: Member, digests: Sequence[bytes], search: "Search | None" = None) -> None:
        self._index, self._search = index, search
        self.member = member
        self.chunk_tokens = member.registration.chunk_tokens
        self.tokens = len(digests) * self.chunk_tokens
        self.keys = {part: [part.namespace + digest for digest in digests] for part in member.deployment.parts}
        locate = self._locate if search else index.locations.get
        self.locations = {part: list(map(locate, keys)) for part, keys in self.keys.items()}
        self.own_parts = {part.group: part for part in self.keys if member.namespaces.get(part.group) == part.namespace}

    def is_available(self, key: bytes) -> bool:
        return self._locate(key) is not None

    def presence(self) -> dict[str, list[bool]]:
        return {group: list(map(bool, self.locations[part])) for group, part in self.own_parts.items()}

    def own_chunks(self, positions: Positions) -> Chunks:
        places = sorted((chunk, group) for group, chunks in positions.items() for chunk in chunks)
        return {self.keys[self.own_parts[group]][chunk]: self.own_parts[group] for chunk, group in places}

    def own_locations(self, wanted: Positions, more: Mapping[bytes, Location]) -> dict[Part, dict[int, Location]]:
        found = {}
        for group, chunks in wanted.items():
            part = self.own_parts[group]
            keys, locations = self.keys[part], self.locations[part]
            found[part] = {chunk: at for chunk in chunks if (at := locations[chunk] or more.get(keys[chunk]))}
        return found

    def chunks_from(self, start: int) -> Chunks:
        first = start // self.chunk_tokens
        return {key: part for part, keys in self.keys.items() for key in keys[first:]}

    def could_grow(self, start: int) -> bool:
        """Whether a hit from `start` ends before the prompt does."""
        return longest_end(self._parts(), start, self.chunk_tokens) < self.tokens

    def head_first(self, chunks: int) -> list[bytes]:
        """The cached keys of the first chunks. All the parts of a chunk stay together, so that they age together."""

        def interleaved(by_part: dict[Part, list[Any]]) -> Iterator[Any]:
            return chain.from_iterable(islice(zip(*by_part.values(), strict=True), chunks))

        return list(compress(interleaved(self.keys), interleaved(self.locations)))

    def hit_end(self, start: int, budget: int | None) -> int:
        """The furthest restorable end whose chunks, those already pinned aside, take at most `budget` bytes."""
        ends = restorable_ends(self._parts(), start, self.chunk_tokens) if self.member.has_all_ranks else []
        if not ends:
            return start
        if budget is None or sum(part.size * len(self._needed(part, start, ends[-1])) for part in self.keys) <= budget:
            return ends[-1]

        unpinned_before = {
            part: list(accumulate((at is not _IN_PLACE and at not in self._index.pins for at in found), initial=0))
            for part, found in self.locations.items()
        }

        def cost(end: int, part: Part) -> int:
            chunks = self._needed(part, start, end)
            return part.size * (unpinned_before[part][chunks.stop] - unpinned_before[part][chunks.start])

        return next((end for end in reversed(ends) if sum(cost(end, part) for part in self.keys) <= budget), start)

    def needed_locations(self, start: int, end: int) -> dict[Part, list[Location]]:
        needed = {part: self._needed(part, start, end) for part in self.keys}
        found = {part: [*filter(None, self.locations[part][r.start : r.stop])] for part, r in needed.items()}
        if self._search:
            return {part: [at for at in places if at is not _IN_PLACE] for part, places in found.items()}
        return found

    def needed_chunks(self, start: int, end: int) -> Chunks:
        places = [(chunk, part) for part in self.keys for chunk in self._needed(part, start, end)]
        return {self.keys[part][chunk]: part for chunk, part in sorted(places, key=lambda place: place[0])}

    def missing(self, offered: Positions) -> dict[int, list[Part]]:
        """By rising position, the offered chunks that nobody has stored or is storing. A repeated key counts once."""
        missing: dict[int, list[Part]] = {}
        for group, chunks in offered.items():
            part = self.own_parts[group]
            for key, chunk in {self.keys[part][chunk]: chunk for chunk in sorted(chunks, reverse=True)}.items():
                if key not in self._index.locations and key not in self._index.reserved:
                    missing.setdefault(chunk, []).append(part)
        return dict(sorted(missing.items()))

    def is_being_written_for_all_ranks(self, offered: Positions) -> bool:
        shared = [part for group in offered if (part := self.own_parts[group]).layout.replicated]
        return self.member.registration.rank.tp_size > 1 and any(
            self.keys[part][chunk] in self._index.reserved for part in shared for chunk in offered[part.group]
        )

    def storable_chunks(self, offered: Positions, budget: int) -> int:
        """How many leading chunks fit in `budget` once every rank has stored what this one offers.

        Without this, the first rank to store a long prompt would fill the pool and leave no hit at all.
        """
        costs, trailing = [], []
        for part, found in self.locations.items():
            # Other ranks store the groups that this one lacks, and the replicated ones that it leaves to the first.
            is_left = part.layout.replicated and part.group not in offered and self.member.registration.rank.tp > 0
            is_ours = part.group in self.own_parts and not is_left
            expected = set(offered.get(part.group, ())) if is_ours else range(len(found))
            present = [at not in self._index.pins if at else chunk in expected for chunk, at in enumerate(found)]
            costs.append([part.size * counted for counted in present])
            if part.layout.kind != "full":
                trailing.append((part.layout, [bool(at) or chunk in expected for chunk, at in enumerate(found)]))
        fitting = sum(total <= budget for total in accumulate(map(sum, zip(*costs, strict=True))))
        if not trailing or fitting * self.chunk_tokens == self.tokens:
            return fitting
        # What follows the last window or state that fits could never be part of a hit.
        return (
            longest_end([(layout, flags[:fitting]) for layout, flags in trailing], 0, self.chunk_tokens)
            // self.chunk_tokens
        )

    def _locate(self, key: bytes) -> Location | None:
        if (location := self._index.locations.get(key)) or not self._search:
            return location
        return _IN_PLACE if key in self._search.in_place else _BELOW if key in self._search.holders else None

    def _parts(self) -> list[tuple[Layout, Sequence[object]]]:
        return [(part.layout, found) for part, found in self.locations.items()]

    def _needed(self, part: Part, start: int, end: int) -> range:
        return part.layout.needed_chunks(start, end, self.chunk_tokens)


@dataclass(eq=False)
class Search:
    """One request's use of the tiers. It pins what it has found so far."""

    member: Member
    digests: Sequence[bytes]
    candidates: Callable[[Prompt], Chunks]
    """What might be of use."""
    choose: Callable[[Prompt, int], Chunks]
    """What to have in the pool, head first, given what is available and how many more bytes may be pinned."""
    ticket: int
    pooled: bool = True
    """Whether even what workers could read themselves must come up into the pool."""
    in_place: set[bytes] = field(default_factory=set)
    holders: dict[bytes, list[Any]] = field(default_factory=dict)
    """The tiers that claim to have each key, and have not been tried."""
    out_of_room: bool = False
    sources: dict[bytes, str] = field(default_factory=dict)
    """The name of the tier that each key came from, or would."""
    failures: dict[bytes, Cause] = field(default_factory=dict)
    """Why a tier that had a key did not deliver it."""
    doubt: Cause | None = "deadline"
    """Why not every tier has said what it has."""
    is_over: bool = False

    def has_left(self, key: bytes) -> bool:
        """Whether a tier has it, and it would only have been of no use, or too much, to bring it up."""
        return key in self.in_place or (self.is_over and key in self.holders)

    def why_not(self, key: bytes) -> Cause | None:
        return "deadline" if key in self.holders else self.failures.get(key, self.doubt)

    def settled(self) -> "Search | None":
        """Without what a tier only claims to have, and has yet to deliver."""
        return replace(self, holders={}) if self.in_place else None
