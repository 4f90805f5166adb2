"""Estimates how likely a chunk is to be requested again at each age, and from that how much keeping it is worth.

This is a proportional-hazards model. The rate of reuse at an age is a base rate, times a factor for each of the chunk's
traits. A chunk that has not been requested again counts for as long as it has waited.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from operator import mul
from typing import TypeAlias

Kind: TypeAlias = tuple[int, ...]
"""A value for each trait."""

# An age is a number of requests. Ages fall into buckets, each 1.5 times as wide as the one before.
_EDGES = sorted({0, *(int(1.5**power) for power in range(48))})
_WIDTHS = [end - start for start, end in pairwise(_EDGES)]
# With no evidence the rate falls with age, which makes the order that of LRU.
_PRIOR_REUSES = 0.1


class Hazards:
    def __init__(self) -> None:
        self._reuses: dict[Kind, list[float]] = defaultdict(lambda: [0.0] * len(_WIDTHS))
        self._waits: dict[Kind, list[float]] = defaultdict(lambda: [0.0] * len(_WIDTHS))
        self._general = [_PRIOR_REUSES / end for end in _EDGES[1:]]
        self._factors: dict[tuple[int, int], list[float]] = defaultdict(lambda: [1.0] * len(_WIDTHS))
        self._worths: dict[Kind, list[float]] = {}
        self._buckets = 2  # how many buckets any chunk has reached, plus one

    def waited(self, kind: Kind, chunks: int, since: int, until: int) -> None:
        waits, last = self._waits[kind], _bucket(until)
        for bucket in range(_bucket(since), last + 1):
            waits[bucket] += chunks * (min(until, _EDGES[bucket + 1]) - max(since, _EDGES[bucket]))
        self._buckets = max(self._buckets, min(last + 2, len(_WIDTHS)))

    def reused(self, kind: Kind, chunks: int, age: int) -> None:
        self._reuses[kind][_bucket(max(age - 1, 0))] += chunks

    def worth(self, kind: Kind, age: int) -> float:
        """The expected hits per request for which the chunk stays cached, if it is evicted at the best age."""
        if (worths := self._worths.get(kind)) is None:
            worths = self._worths[kind] = _worths(self._rates(kind))
        return worths[min(_bucket(age), len(worths) - 1)]

    def fit(self, kept: float, prior: float) -> None:
        """One round of proportional fitting.

        Past observations keep the share `kept` of their weight. A trait's factor gets half of its full effect once the
        trait has `prior` reuses.
        """
        count = self._buckets
        for row in (*self._reuses.values(), *self._waits.values()):
            row[:count] = [value * kept for value in row[:count]]
        seen = {kind: self._reuses[kind][:count] for kind in self._waits}
        expected = {kind: list(map(mul, waits, self._rates(kind))) for kind, waits in self._waits.items()}

        def change(rates: list[float], new: list[float], kinds: Iterable[Kind]) -> None:
            ratios = [after / before for after, before in zip(new, rates, strict=False)]
            rates[:count] = new
            expected.update({kind: list(map(mul, expected[kind], ratios)) for kind in kinds})

        totals = zip(_sums(seen.values()), _sums(expected.values()), self._general, _EDGES[1:], strict=False)
        change(self._general, [(had + _PRIOR_REUSES) / (due / rate + end) for had, due, rate, end in totals], seen)
        by_trait = defaultdict(list)
        for kind in seen:
            for trait in enumerate(kind):
                by_trait[trait].append(kind)
        for trait, kinds in sorted(by_trait.items()):
            factors = self._factors[trait]
            had = _sums(seen[kind] for kind in kinds)
            due = [total / factor for total, factor in zip(_sums(map(expected.get, kinds)), factors, strict=False)]
            overall = (sum(had) + prior) / (sum(due) + prior)
            pairs = zip(_smoothed(had), _smoothed(due), strict=True)
            change(factors, [(reuses + prior) / (base + prior / overall) for reuses, base in pairs], kinds)
        self._worths.clear()

    def _rates(self, kind: Kind) -> list[float]:
        rows = (self._factors[trait] for trait in enumerate(kind))
        return list(map(math.prod, zip(self._general[: self._buckets], *rows, strict=False)))


def _bucket(age: int) -> int:
    return min(bisect_right(_EDGES, age), len(_WIDTHS)) - 1


def _sums(rows: Iterable[list[float] | None]) -> list[float]:
    return list(map(sum, zip(*filter(None, rows), strict=True)))


def _smoothed(values: list[float]) -> list[float]:
    """Adds to each value its neighbours, whose weight halves with each step of distance."""
    sums = list(values)
    for order in range(len(values)), reversed(range(len(values))):
        carried = 0.0
        for at in order:
            sums[at] += carried
            carried = (carried + values[at]) / 2
    return sums


def _worths(rates: list[float]) -> list[float]:
    steps = [(rate, -math.expm1(-rate * width)) for rate, width in zip(rates, _WIDTHS, strict=False)]
    worths = []
    for first in range(len(steps)):
        left, hits, time, best = 1.0, 0.0, 0.0, 0.0
        for rate, chance in steps[first:]:
            hits, time, left = hits + left * chance, time + left * chance / rate, left * (1 - chance)
            best = max(best, hits / time)
        worths.append(best)
    return worths
