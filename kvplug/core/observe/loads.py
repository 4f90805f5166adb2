"""Adds up the tokens that engines have loaded, and the prefill time that this saved them."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from kvplug.core.namespace import Registration
from kvplug.core.registry import Shard
from kvplug.core.status import Counters, ModelLoads
from kvplug.core.steps import Steps, slices

_MAX_MODELS = 256


class Loads:
    """The caller holds the pool's lock. Values are replaced, never changed, so a status may share them."""

    def __init__(self) -> None:
        self._all = ModelLoads(name="", served_name="")
        self._untimed_tokens = 0
        self._by_names: dict[tuple[str, str], ModelLoads] = {}  # longest unused first

    def add(self, registration: Registration, tokens_by_tier: Mapping[str, int], seconds: float | None) -> None:
        names = (registration.identity.name, registration.served_name)
        known = self._by_names.pop(names, None) or ModelLoads(name=names[0], served_name=names[1])
        self._by_names[names] = _with_load(known, tokens_by_tier, seconds)
        if len(self._by_names) > _MAX_MODELS:
            del self._by_names[next(iter(self._by_names))]
        self._all = _with_load(self._all, tokens_by_tier, seconds)
        if seconds is None:
            self._untimed_tokens += sum(tokens_by_tier.values())

    def by_model(self) -> list[ModelLoads]:
        return [self._by_names[names] for names in sorted(self._by_names)]

    def added_to(self, counters: Counters) -> Counters:
        return replace(
            counters,
            loaded_tokens=sum(self._all.tokens_by_tier.values()),
            loaded_tokens_by_tier=self._all.tokens_by_tier,
            saved_prefill_seconds=self._all.saved_prefill_seconds,
            untimed_tokens=self._untimed_tokens,
        )


def tiers_of_chunks(
    sources: Mapping[bytes, str], shards: Sequence[Shard], digests: Sequence[bytes]
) -> Steps[dict[int, str]]:
    """For each index in `digests`, the backing tier that delivered some shard of that chunk.

    `sources` has them by key.
    """
    tiers: dict[int, str] = {}
    for part in slices(0, len(digests), len(shards)) if sources else ():
        for index, digest in enumerate(digests[part], part.start):
            for shard in shards:
                if tier := sources.get(shard.namespace + digest):
                    tiers[index] = tier
                    break
        yield None
    return tiers


def _with_load(loads: ModelLoads, tokens_by_tier: Mapping[str, int], seconds: float | None) -> ModelLoads:
    saved = loads.saved_prefill_seconds
    return replace(
        loads,
        tokens_by_tier=dict(Counter(loads.tokens_by_tier) + Counter(tokens_by_tier)),
        saved_prefill_seconds=saved if seconds is None else (saved or 0) + seconds,
    )
