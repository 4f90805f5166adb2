"""How much of a prompt one rank may store, so that the other ranks find room for the same chunks.

Without this, the first rank to store a long prompt would fill the pool and leave no hit at all.
"""

from bisect import bisect_right
from collections.abc import Container
from itertools import accumulate
from operator import add

from kvplug.core.calls import Span
from kvplug.core.prefix import longest_end
from kvplug.core.prompt import Prompt
from kvplug.core.registry import Deployment, Shard
from kvplug.core.steps import Steps
from kvplug.core.tiers import Location


def fits_in_worst_case(deployment: Deployment, span: Span, budget: int) -> bool:
    """Whether the prompt up to the span's end would fit even if every shard had every chunk."""
    return (span.first + len(span.digests)) * deployment.chunk_size <= budget


def chunks_that_fit(prompt: Prompt, span: Span, budget: int, pinned: Container[Location | None]) -> Steps[int]:
    """How many of the prompt's chunks fit in `budget` once every rank has stored what this one has and offers."""
    costs, trailing = [0] * len(prompt.digests), []
    expected_by_group: dict[str, list[bool]] = {}
    for shard, found in prompt.locations.items():
        if shard.group not in expected_by_group:
            expected_by_group[shard.group] = _expected(prompt, span, shard)
        expected = expected_by_group[shard.group]
        sizes = [shard.size if flag and at not in pinned else 0 for flag, at in zip(expected, found, strict=True)]
        costs = list(map(add, costs, sizes))
        if shard.layout.kind != "full":
            trailing.append((shard.layout, expected))
        yield None
    fitting = bisect_right(list(accumulate(costs)), budget)
    if not trailing or fitting == len(costs):
        return fitting
    # Chunks after the last window or state that fits could never be part of a hit.
    end = longest_end([(layout, flags[:fitting]) for layout, flags in trailing], 0, prompt.chunk_tokens)
    return end // prompt.chunk_tokens


def _expected(prompt: Prompt, span: Span, shard: Shard) -> list[bool]:
    """Which chunks every rank will have in this shard's group: those that some rank has, or that the span offers."""
    registered = prompt.registered
    alike = [found for other, found in prompt.locations.items() if other.group == shard.group]
    expected = list(map(any, zip(*alike, strict=True)))
    # Other ranks store the groups that this rank lacks, and the replicated groups that it leaves to a lower rank.
    is_left = shard.group not in span.chunks and any(
        rank.tp < registered.registration.rank.tp and other.shards.get(shard.group) is shard
        for rank, other in registered.deployment.ranks.items()
    )
    is_ours = shard.group in registered.shards and not is_left
    for chunk in span.chunks.get(shard.group, ()) if is_ours else range(len(span.digests)):
        expected[span.first + chunk] = True
    return expected
