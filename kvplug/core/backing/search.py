"""What one call wants of the backing tiers, and what they have answered so far."""

import time
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from itertools import islice
from typing import Any, NamedTuple

from kvplug.core.calls import Lookup
from kvplug.core.pool.index import Index
from kvplug.core.prompt import Prompt, ShardsByKey
from kvplug.core.registry import Shard
from kvplug.core.status import Cause
from kvplug.core.steps import without_pauses
from kvplug.core.terms import Terms


class Plan(NamedTuple):
    chunks: ShardsByKey
    """The chunks that the pool must have, head first."""
    tokens: int = 0
    """How many tokens the reads add to the hit."""
    is_cut_short: bool = False
    """Whether a larger budget would give a longer hit."""


class Search(ABC):
    """A handler creates a search, the reader fills it in on the backing tiers' thread, and the handler then reads it.

    The methods run without the pool's lock, since they take long for a long prompt. So what they see in the index is
    only a hint, and the reader pins what it relies on.
    """

    def __init__(
        self, owner: int, ticket: int, seconds: float, pooled: bool, terms: Terms, shards: Iterable[Shard], tenant: str
    ) -> None:
        self.untrimmed_namespaces = {shard.namespace: shard.untrimmed.namespace for shard in shards if shard.untrimmed}
        self.owner, self.terms, self.tenant = owner, terms, tenant
        self.probe_only = False
        """Whether the search only asks the tiers what they have, and reads nothing."""
        self.ticket = ticket
        """The lease that pins what has been found so far."""
        self.asked_at = time.monotonic()
        self.deadline = self.asked_at + seconds
        self.pooled = pooled
        """Whether to fetch also what workers could read from a tier themselves."""
        self.left_in_tier: set[bytes] = set()
        """The keys that workers will read themselves."""
        self.tiers_with_key: dict[bytes, list[Any]] = {}
        """For each key, the tiers that say they have it and have not been read yet."""
        self.sources: dict[bytes, str] = {}
        """The name of the tier that each key came from, or would come from."""
        self.failures: dict[bytes, Cause] = {}
        """Why a tier that had a key did not deliver it."""
        self.unanswered_cause: Cause | None = None
        """The miss cause, if some tier was not asked or did not answer."""
        self.max_tokens = 0
        """The most tokens that the tiers could add to the hit."""
        self.may_fill_pool = False
        """Whether no other hit pinned any room when the reads were planned, so that this one may fill the pool."""
        self.out_of_room = False
        self.is_cut_short = False
        """Whether more would have been fetched if the pool had more room."""
        self.is_put_off = False
        """Whether the caller should look again later, when the hit could be longer. Only if its terms allow waiting."""
        self.has_asked_all = False
        self.is_over = False

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @abstractmethod
    def keys_to_probe(self, index: Index, asked: Container[bytes], limit: int, budget: int | None) -> list[bytes]:
        """Up to `limit` further keys to ask a tier about. `asked` are those that it has been asked about already."""

    @abstractmethod
    def plan(self, index: Index, budget: int, on_their_way: Container[bytes]) -> Plan:
        """Chooses what to fetch.

        `budget` is how many more bytes may be pinned, and others are fetching `on_their_way`.
        """

    def best_case(self, index: Index) -> Plan:
        """The plan if a tier had every chunk. It is empty if the engine cannot compute the chunks instead."""
        return Plan({})

    def stop_growing(self, index: Index) -> None:  # noqa: B027 (a default)
        """Called when time is short. From now on, only the keys that complete the hit found so far are probed."""

    def rule_out(self, tier: object, key: bytes, cause: Cause) -> None:
        """Records that this tier will not deliver the key. Another tier still may."""
        if tier in (tiers := self.tiers_with_key[key]):
            self.failures[key] = cause
            tiers.remove(tier)
            if not tiers:
                del self.tiers_with_key[key]

    def was_not_fetched(self, key: bytes) -> bool:
        """Whether a tier has the key, but it was left there because it was not needed or did not fit."""
        return key in self.left_in_tier or (self.is_over and key in self.tiers_with_key)

    def miss_cause(self, key: bytes) -> Cause | None:
        unanswered = self.unanswered_cause or (None if self.is_over or self.has_asked_all else "deadline")
        return "deadline" if key in self.tiers_with_key else self.failures.get(key, unanswered)


class PrefixSearch(Search):
    """For a lookup: the longest hit from token `start` on."""

    def __init__(self, prompt: Prompt, call: Lookup, ticket: int) -> None:
        super().__init__(call.owner, ticket, call.seconds, call.pooled, call.terms, prompt.shards, call.context.tenant)
        self._registered, self._digests, self._shards = prompt.registered, prompt.digests, prompt.shards
        self._start, self._group_starts = call.start, call.group_starts
        self.max_tokens = len(prompt.digests) * prompt.chunk_tokens - prompt.hit_end(call.start, None, ())

    def keys_to_probe(self, index: Index, asked: Container[bytes], limit: int, budget: int | None) -> list[bytes]:
        """First full attention, from the head up to its first gap. Then windows and states, backwards from that gap."""
        known = self._current_prompt(index, with_tiers=True)
        hoped = known.with_all_but(asked)
        end = hoped.hit_end(self._start, None, ())
        if end == known.hit_end(self._start, None, ()):
            # If the pool's room shortens the hit, the hit needs the windows and states at that earlier end.
            end = hoped.hit_end(self._start, budget, index.pins) if known.has_trailing_groups else self._start
            if end <= known.hit_end(self._start, budget, index.pins):
                return []
        return list(islice((key for key in known.absent_keys(self._start, end) if key not in asked), limit))

    def plan(self, index: Index, budget: int, on_their_way: Container[bytes]) -> Plan:
        prompt = self._current_prompt(index, with_tiers=False)
        pooled_end = prompt.hit_end(self._start, None, ())
        if self.tiers_with_key:
            prompt.add_elsewhere(self.tiers_with_key, on_their_way)
        end = prompt.hit_end(self._start, budget, index.pins)
        return Plan(
            prompt.needed_chunks(self._start, end), end - pooled_end, end < prompt.hit_end(self._start, None, ())
        )

    def best_case(self, index: Index) -> Plan:
        prompt = self._current_prompt(index, with_tiers=False)
        end = len(prompt.digests) * prompt.chunk_tokens
        absent = {key: at for key, at in prompt.needed_chunks(self._start, end).items() if not index.location_of(key)}
        return Plan(absent, end - prompt.hit_end(self._start, None, ()))

    def stop_growing(self, index: Index) -> None:
        found = self._current_prompt(index, with_tiers=True).chunks_before_gap(self._start)
        if found < len(self._digests):
            self._digests, self.unanswered_cause = self._digests[:found], "deadline"

    def _current_prompt(self, index: Index, *, with_tiers: bool) -> Prompt:
        prompt = Prompt(self._registered, self._digests, self._shards, self._group_starts)
        without_pauses(prompt.find_in(index, elsewhere=self.left_in_tier, takes_room=False))
        if with_tiers and self.tiers_with_key:
            prompt.add_elsewhere(self.tiers_with_key)
        return prompt


class KeySearch(Search):
    """For `exists` and `get`: keys that are independent of each other. Without `fetch`, the tiers are only asked."""

    def __init__(
        self, chunks: ShardsByKey, tenant: str, *, fetch: bool, owner: int, ticket: int, seconds: float
    ) -> None:
        super().__init__(owner, ticket, seconds, pooled=True, terms=Terms(), shards=set(chunks.values()), tenant=tenant)
        self._chunks, self.probe_only = chunks, not fetch

    def keys_to_probe(self, index: Index, asked: Container[bytes], limit: int, budget: int | None) -> list[bytes]:
        """All the keys at once, since one absent key does not make the others useless."""
        return [
            key for key in self._chunks if not (key in asked or key in self.tiers_with_key or index.location_of(key))
        ]

    def plan(self, index: Index, budget: int, on_their_way: Container[bytes]) -> Plan:
        wanted = () if self.probe_only else self._chunks.items()
        return Plan({key: shard for key, shard in wanted if key in self.tiers_with_key or index.location_of(key)})
