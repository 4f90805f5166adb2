"""Counts each token that was asked for once: as a hit of some tier, or as a miss with one cause."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from kvplug.core.backing.search import Search
from kvplug.core.events import LookedUp
from kvplug.core.observe.delivery import EventDelivery
from kvplug.core.prompt import Prompt
from kvplug.core.status import Cause, Counters
from kvplug.core.steps import Steps, slices

_MAX_UNCOUNTED = 2**14
_MIN_LOSSES, _MAX_LOSSES, _LOSSES_PER_CACHED_CHUNK = 2**12, 2**17, 4

RequestKey: TypeAlias = tuple[int, int]
"""An owner, and its number for a request."""


@dataclass(slots=True)
class LookupRecord:
    """A lookup whose hit was the tokens [start, end)."""

    owner: int | None
    """None if the call holds nothing, as for `Exists`."""
    prompt: Prompt
    start: int
    end: int
    seconds: float
    search: Search | None = None
    tail: int = 0
    request: RequestKey | None = None
    """Set if the request may be looked up again. It is then counted later, once, with its longest hit."""
    was_put_off: bool = False
    needs_all_ranks: bool = True
    """False if a rank asked about its own chunks only."""
    tenant: str = ""
    is_counted: bool = True


class Accounts:
    """The caller holds the pool's lock."""

    def __init__(self, pool: str, events: EventDelivery) -> None:
        self.counters = Counters()
        self.uncounted: dict[RequestKey, tuple[LookedUp, int | None]] = {}
        """For each request that may be looked up again: its event so far, and the end of its longest hit.

        If the end is None, the request has only been put off so far, and its next lookup replaces the event.
        """
        self._pool, self._events = pool, events
        self._losses: OrderedDict[bytes, Cause] = OrderedDict()  # the miss cause of each recently lost chunk

    def count(self, record: LookupRecord) -> Steps[None]:
        event, end = (record.request and self.uncounted.get(record.request)) or (None, None)
        if event and record.was_put_off:
            return
        if record.request and event and end is not None:
            if record.end > end:
                hits = yield from self._hits(record, max(end, record.start))
                if record.request in self.uncounted:  # it may have been counted during a pause
                    self.uncounted[record.request] = _with_more_hits(event, hits, record.end - end), record.end
            return
        prompt = record.prompt
        hits, misses = (yield from self._hits(record, record.start)), (yield from self._misses(record))
        self.counters.lookups += event is None
        event = LookedUp(
            model=prompt.registered.registration.identity.name,
            hit_tokens=dict(hits),
            missed_tokens=misses,
            seconds=record.seconds,
            keys=prompt.shards[0].keys(prompt.digests) if self._events.has_observers else [],
            chunk_tokens=prompt.chunk_tokens,
            tenant=record.tenant,
        )
        if record.request is None:
            self._add(event)
            return
        self.uncounted[record.request] = event, None if record.was_put_off else record.end
        if len(self.uncounted) > _MAX_UNCOUNTED:
            self.count_request(next(iter(self.uncounted)))

    def count_request(self, request: RequestKey, tail_tokens: int = 0, end: int | None = None) -> None:
        if request in self.uncounted:
            event, found_end = self.uncounted.pop(request)
            if end is not None and found_end and found_end > end:
                event = _with_fewer_hits(event, found_end - end)
            self._add(_with_more_hits(event, Counter({self._pool: tail_tokens}), tail_tokens) if tail_tokens else event)

    def remember_losses(self, keys: Sequence[bytes], cause: Cause, pooled_chunks: int) -> None:
        self._losses.update(dict.fromkeys(keys, cause))
        limit = min(max(_MIN_LOSSES, _LOSSES_PER_CACHED_CHUNK * pooled_chunks), _MAX_LOSSES)
        while len(self._losses) > limit:
            self._losses.popitem(last=False)

    def forget_losses(self, keys: Sequence[bytes]) -> None:
        for key in keys if self._losses else ():
            self._losses.pop(key, None)

    def _add(self, event: LookedUp) -> None:
        counters = self.counters
        counters.hit_tokens += sum(event.hit_tokens.values())
        counters.asked_tokens += sum(event.hit_tokens.values()) + sum(event.missed_tokens.values())
        for tier, tokens in event.hit_tokens.items():
            counters.hit_tokens_by_tier[tier] = counters.hit_tokens_by_tier.get(tier, 0) + tokens
        for cause, tokens in event.missed_tokens.items():
            counters.missed_tokens[cause] += tokens
        self._events.emit(event)

    def _hits(self, record: LookupRecord, start: int) -> Steps[Counter[str]]:
        hits: Counter[str] = Counter()
        prompt = record.prompt
        if record.search and (sources := record.search.sources):
            for part in _parts(prompt, start, record.end):
                for digest, tokens in zip(prompt.digests[part], _tokens(prompt, part, start, record.end), strict=True):
                    tiers = (sources.get(shard.namespace + digest) for shard in prompt.shards)
                    hits[next(filter(None, tiers), self._pool)] += tokens
                yield None
        elif record.end > start:
            hits[self._pool] = record.end - start
        return hits

    def _misses(self, record: LookupRecord) -> Steps[dict[Cause, int]]:
        misses: Counter[Cause] = Counter()
        prompt, end = record.prompt, len(record.prompt.digests) * record.prompt.chunk_tokens
        lacks_ranks = record.needs_all_ranks and not prompt.registered.has_all_ranks
        if lacks_ranks:
            misses["rank_missing"] = max(end - record.end, 0)
        # A cached chunk after a gap gets the gap's cause. If there is no gap, the hit was cut short for lack of room.
        cause: Cause = "no_room"
        for part in () if lacks_ranks else _parts(prompt, record.end, end):
            places = zip(*(prompt.locations[shard][part] for shard in prompt.shards), strict=True)
            for digest, found, tokens in zip(
                prompt.digests[part], places, _tokens(prompt, part, record.end, end), strict=True
            ):
                cause = self._why_absent(record, digest, found) or cause
                misses[cause] += tokens
            yield None
        misses["tail"] = record.tail
        return dict(+misses)

    def _why_absent(self, record: LookupRecord, digest: bytes, found: Sequence[object]) -> Cause | None:
        search, absent = record.search, found.count(None)
        if absent and (search or self._losses):
            keys = [shard.namespace + digest for shard, at in zip(record.prompt.shards, found, strict=True) if not at]
            keys = [key for key in keys if not search.was_not_fetched(key)] if search else keys
            for key in keys:
                if cause := (search and search.miss_cause(key)) or self._losses.get(key):
                    return cause
            absent = len(keys)
        return None if not absent else "rank_missing" if absent < len(found) else "not_seen"


def _with_more_hits(event: LookedUp, hits: Counter[str], tokens: int) -> LookedUp:
    """A later lookup of the request reached `tokens` further. Take those off its earliest misses."""
    misses = Counter(event.missed_tokens)
    for cause, missed in event.missed_tokens.items():
        misses[cause], tokens = missed - min(missed, tokens), max(tokens - missed, 0)
    return msgspec.structs.replace(
        event, hit_tokens=dict(Counter(event.hit_tokens) + hits), missed_tokens=dict(+misses)
    )


def _with_fewer_hits(event: LookedUp, tokens: int) -> LookedUp:
    """The ranks on another host lacked the last `tokens` of the hit."""
    hits, misses = Counter(event.hit_tokens), Counter(event.missed_tokens)
    for tier in reversed(event.hit_tokens):
        lost = min(hits[tier], tokens)
        hits[tier], misses["rank_missing"], tokens = hits[tier] - lost, misses["rank_missing"] + lost, tokens - lost
    return msgspec.structs.replace(event, hit_tokens=dict(+hits), missed_tokens=dict(+misses))


def _parts(prompt: Prompt, start: int, end: int) -> Iterator[slice]:
    """The chunks that the tokens [start, end) touch."""
    size = prompt.chunk_tokens
    return slices(start // size, -(-end // size) if end > start else 0, len(prompt.shards))


def _tokens(prompt: Prompt, part: slice, start: int, end: int) -> list[int]:
    """How many of the tokens [start, end) each of these chunks has."""
    size = prompt.chunk_tokens
    return [min(end, (chunk + 1) * size) - max(start, chunk * size) for chunk in range(part.start, part.stop)]
