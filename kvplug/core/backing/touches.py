"""Keeps a prompt's head newer than its tail in the backing tiers, without touching the whole prompt for every store."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from kvplug.core.pool.index import Index
from kvplug.core.pool.tickets import PendingStore
from kvplug.core.registry import Shard

# A prompt with more keys than this is touched whole only once, this long after a store, however many stores follow.
_MAX_KEYS_AT_ONCE, _DELAY_SECONDS = 1024, 10.0
_MAX_WAITING = 4096


@dataclass
class _SavedPrompt:
    shards: Sequence[Shard]
    digests: list[bytes]
    due_at: float
    tenant: str


class PromptTouches:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._waiting: dict[tuple[bytes, bytes], _SavedPrompt] = {}  # by their first namespace and last digest

    def after_store(self, store: PendingStore) -> list[bytes]:
        """The keys to touch now, before the span is written. The caller holds the pool's lock."""
        index, span, shards = self._index, store.span, store.registered.deployment.shards
        if not (span.digests and shards):
            return []
        if (span.first + len(span.digests)) * len(shards) <= _MAX_KEYS_AT_ONCE:
            return index.cached_keys(shards, [*index.prompt_up_to(shards, store.previous), *span.digests])
        name = shards[0].namespace
        # The other ranks commit the same span.
        if (name, span.digests[-1]) not in self._waiting:
            prompt = self._waiting.pop((name, store.previous or b""), None) or _SavedPrompt(
                shards,
                index.prompt_up_to(shards, store.previous),
                time.monotonic() + _DELAY_SECONDS,
                span.context.tenant,
            )
            prompt.digests += span.digests
            self._waiting[name, span.digests[-1]] = prompt
        return index.cached_keys(list(store.registered.shards.values()), span.digests)

    def take_due(self, *, all_of_them: bool) -> list[_SavedPrompt]:
        """The caller holds the pool's lock."""
        now, is_urgent = time.monotonic(), all_of_them or len(self._waiting) > _MAX_WAITING
        due = [name for name, prompt in self._waiting.items() if is_urgent or prompt.due_at <= now]
        return [self._waiting.pop(name) for name in due]

    def keys_of(self, prompt: _SavedPrompt) -> list[bytes]:
        """The prompt's keys, head first.

        All full-attention chunks were stored, including those that the pool has evicted.
        """
        keys = ((shard, shard.namespace + digest) for digest in prompt.digests for shard in prompt.shards)
        return [key for shard, key in keys if shard.layout.kind == "full" or self._index.location_of(key)]
