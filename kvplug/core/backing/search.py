"""What one call wants of the backing tiers, and what they have answered so far."""

from abc import ABC, abstractmethod
from typing import Any

from kvplug.core.pool.index import Index
from kvplug.core.prompt import Prompt, ShardsByKey
from kvplug.core.status import Cause
from kvplug.core.steps import without_pauses


class Search(ABC):
    """A handler makes it, the reader fills it in on the backing tiers' thread, and the handler then reads it.

    Its two methods run without the pool's lock, since they are long for a long prompt. What they see of the index is
    a hint: the reader pins what it relies on.
    """

    def __init__(self, ticket: int, pooled: bool) -> None:
        self.ticket = ticket
        """Pins what has been found so far."""
        self.pooled = pooled
        """Whether to fetch also what workers could read from a tier themselves."""
        self.left_in_tier: set[bytes] = set()
        """The keys that workers will read themselves."""
        self.tiers_with_key: dict[bytes, list[Any]] = {}
        """The tiers that claim to have each key, and have not been tried."""
        self.sources: dict[bytes, str] = {}
        """The name of the tier that each key came from, or would come from."""
        self.failures: dict[bytes, Cause] = {}
        """Why a tier that had a key did not deliver it."""
        self.unanswered_cause: Cause | None = "deadline"
        """Why not every tier has said what it has."""
        self.out_of_room = False
        self.is_over = False

    @abstractmethod
    def keys_to_probe(self, index: Index) -> list[bytes]:
        """The keys to ask the next tier about."""

    @abstractmethod
    def chunks_to_pool(self, index: Index, budget: int) -> ShardsByKey:
        """What to have in the pool, head first, given what the tiers have and how many more bytes may be pinned."""

    def was_not_fetched(self, key: bytes) -> bool:
        """Whether a tier has the key, and fetching it would only have been of no use, or too much."""
        return key in self.left_in_tier or (self.is_over and key in self.tiers_with_key)

    def why_not(self, key: bytes) -> Cause | None:
        return "deadline" if key in self.tiers_with_key else self.failures.get(key, self.unanswered_cause)


class PrefixSearch(Search):
    """For a lookup: the longest hit from token `start` on."""

    def __init__(self, prompt: Prompt, start: int, *, pooled: bool, ticket: int) -> None:
        super().__init__(ticket, pooled)
        self._registered, self._digests, self._shards = prompt.registered, prompt.digests, prompt.shards
        self._start = start

    def keys_to_probe(self, index: Index) -> list[bytes]:
        prompt = self._as_it_stands(index)
        return prompt.absent_keys(self._start) if prompt.could_grow(self._start) else []

    def chunks_to_pool(self, index: Index, budget: int) -> ShardsByKey:
        prompt = self._as_it_stands(index)
        if self.tiers_with_key:
            prompt.add_elsewhere(self.tiers_with_key)
        return prompt.needed_chunks(self._start, prompt.hit_end(self._start, budget, index.pins))

    def _as_it_stands(self, index: Index) -> Prompt:
        prompt = Prompt(self._registered, self._digests, self._shards)
        without_pauses(prompt.find_in(index, elsewhere=self.left_in_tier, takes_room=False))
        return prompt


class KeySearch(Search):
    """For `exists` and `get`: these keys, each by itself. Without `fetch`, the tiers are only asked."""

    def __init__(self, chunks: ShardsByKey, *, fetch: bool, ticket: int) -> None:
        super().__init__(ticket, pooled=True)
        self._chunks, self._fetch = chunks, fetch

    def keys_to_probe(self, index: Index) -> list[bytes]:
        return [
            key
            for key in self._chunks
            if not index.location_of(key) and (self._fetch or key not in self.tiers_with_key)
        ]

    def chunks_to_pool(self, index: Index, budget: int) -> ShardsByKey:
        wanted = self._chunks.items() if self._fetch else ()
        return {key: shard for key, shard in wanted if key in self.tiers_with_key or index.location_of(key)}
