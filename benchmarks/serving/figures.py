"""The statistics. Sides are compared round by round, since the machine's speed drifts between rounds."""

import math
import random
from collections.abc import Callable, Sequence
from statistics import fmean, median, quantiles
from typing import NamedTuple, TypeVar

from .results import SideResult

_Sample = TypeVar("_Sample")


class Estimate(NamedTuple):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float

    def show(self, form: str) -> str:
        return f"{self.value:{form}} ({self.low:{form}} to {self.high:{form}})"


def estimate(samples: Sequence[_Sample], statistic: Callable[[Sequence[_Sample]], float]) -> Estimate:
    """By the bootstrap: the statistic is taken again on rounds drawn at random."""
    draw = random.Random(0)
    cuts = quantiles((statistic(draw.choices(samples, k=len(samples))) for _ in range(4000)), n=40)
    return Estimate(statistic(samples), cuts[0], cuts[-1])


def first_token_ms(side: SideResult) -> list[float]:
    """For each round, the mean over its requests."""
    return [1000 * fmean(each.first_token_seconds) for each in side.rounds]


def times_the_limit(side: SideResult, limit: SideResult) -> Estimate:
    pairs = zip(first_token_ms(side), first_token_ms(limit), strict=False)
    return estimate([ours / theirs for ours, theirs in pairs], median)


def added_ms(side: SideResult, limit: SideResult) -> Estimate:
    pairs = zip(first_token_ms(side), first_token_ms(limit), strict=False)
    return estimate([ours - theirs for ours, theirs in pairs], median)


def share_of_added_time(side: SideResult, rival: SideResult, limit: SideResult) -> Estimate:
    """What a side adds to the limit's time, divided by what a rival adds. Infinite if the rival adds nothing."""

    def share(rounds: Sequence[tuple[float, float, float]]) -> float:
        rival_adds = median(theirs - least for _, theirs, least in rounds)
        return median(ours - least for ours, _, least in rounds) / rival_adds if rival_adds > 0 else math.inf

    return estimate(list(zip(first_token_ms(side), first_token_ms(rival), first_token_ms(limit), strict=False)), share)


def added_cpu_percent(side: SideResult) -> Estimate:
    """From the sums and not from a median, so that rare costs count too."""

    def percent(pairs: Sequence[tuple[float, float]]) -> float:
        return 100 * (sum(ours for ours, _ in pairs) / sum(theirs for _, theirs in pairs) - 1)

    return estimate([(each.cpu_seconds, each.baseline_cpu_seconds) for each in side.rounds], percent)
