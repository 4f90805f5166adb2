"""One request that asks for segments: what the cache has of them, and how far their load has come."""

import time
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import kvplug
from kvplug.segments import Piece, SegmentStore, gaps, part_to_load
from kvplug_vllm.internals import Request
from kvplug_vllm.scheduler import Tracked
from kvplug_vllm.segments.messages import Row


@dataclass
class Load:
    """The load of one request's prefix and segments.

    vLLM sees the tokens from `computed` to the last piece's end as one load, and parks the request meanwhile.
    """

    computed: int
    """How many tokens vLLM's own cache has."""
    prefix: int
    """Where the exact prefix ends. It equals `computed` if no prefix is loaded."""
    pieces: list[Piece]
    hits: dict[int, kvplug.Hit]
    """Each segment's hit, by the segment's position in the prompt."""
    blocks: list[int] = field(default_factory=list)
    ends: dict[int, int] = field(default_factory=dict)
    """For each piece whose copy is over, by its id, the token that the copy reached."""
    prefix_is_over: bool = False
    prefix_failed: bool = False
    rows: deque[Row] | None = None
    """The gaps that are still to be computed. None until all copies are over."""

    @property
    def end(self) -> int:
        return self.pieces[-1].end if self.pieces else self.prefix

    @property
    def copies_are_over(self) -> bool:
        return len(self.ends) == len(self.pieces) and (self.prefix_is_over or self.prefix == self.computed)

    @property
    def exact_end(self) -> int:
        return self.computed if self.prefix_failed else self.prefix

    def approximate(self) -> list[range]:
        return [part for piece in self.pieces if (part := range(piece.start, self.ends[piece.id]))]

    def approximate_by_tier(self) -> Counter[str]:
        tokens: Counter[str] = Counter()
        for piece in self.pieces:
            start, end = piece.start - piece.position, self.ends[piece.id] - piece.position
            tokens.update(self.hits[piece.position].tokens_by_tier(start, end))
        return tokens

    def gaps(self) -> list[range]:
        loaded = self.approximate()
        last = range(loaded[-1].stop if loaded else self.exact_end, self.end)
        return [*gaps(self.exact_end, loaded), *filter(None, [last])]


class SegmentRequest:
    def __init__(self, request: Request, segments: list[range]) -> None:
        self.request, self.segments = request, segments
        self.approximate_tokens = 0
        self.not_used: str | None = None
        self.offer: Load | None = None
        self.known: Tracked | None = None
        """The request's state in `SchedulerHalf` when the segments' keys were made. A reset replaces that state."""
        self._keys: dict[range, kvplug.Keys] = {}
        self._lookups: dict[range, Future[kvplug.Hit]] = {}
        self._answered_at: float | None = None
        self._unsaved: deque[Piece] = deque()

    def look_up(self, store: SegmentStore, known: Tracked, prefix: int) -> None:
        if known is not self.known:
            tokens, salt, tags = self.request.tokens_from(0), known.recipe.salt, known.recipe.tags
            self._keys = {at: store.keys(tokens[at.start : at.stop], salt=salt, tags=tags) for at in self.segments}
            self.known = known
        # For a segment that will not be loaded, only the pool is asked.
        lookups = {
            segment: store.model.lookup_async(keys, seconds=None if known.loads and segment.stop > prefix else 0)
            for segment, keys in self._keys.items()
        }
        self.release()
        self._lookups = lookups

    def answer_seconds(self) -> float | None:
        """How long ago all the lookups were first seen to be answered, or None if some are pending."""
        if self._answered_at is None and all(lookup.done() for lookup in self._lookups.values()):
            self._answered_at = time.monotonic()
        return None if self._answered_at is None else time.monotonic() - self._answered_at

    def plan(self, computed: int, prefix: int, recomputed: int) -> Load:
        """Plans the load, once the lookups are answered. Only what they did not find will be saved."""
        assert self.known
        pieces, self._unsaved = [], deque()
        for segment, lookup in self._lookups.items():
            cached, keys = lookup.result().tokens, self._keys[segment]
            part = part_to_load(
                segment, cached=cached, recomputed=recomputed, prefix=prefix, tokens=self.request.tokens
            )
            if part and self.known.loads:
                pieces.append(Piece.of(keys, segment.start, part.start, part.stop))
            if cached < len(segment) and self.known.saves:
                self._unsaved.append(Piece.of(keys, segment.start, segment.start + cached, segment.stop))
        return Load(computed, prefix, pieces, {at.start: lookup.result() for at, lookup in self._lookups.items()})

    def take_saves(self, computed: int) -> list[Piece]:
        pieces = []
        while self._unsaved and self._unsaved[0].end <= computed:
            pieces.append(self._unsaved.popleft())
        return pieces

    def release(self) -> None:
        for lookup in self._lookups.values():
            if not lookup.cancel():
                lookup.result().release()
        self._lookups, self._answered_at = {}, None
