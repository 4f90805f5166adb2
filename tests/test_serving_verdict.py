"""`make bench-serving` judges made-up runs, whose right verdict is known."""

import importlib
import random
from pathlib import Path

import pytest

SHARE = "that share, at the top of its 95% interval"


@pytest.fixture
def missed(monkeypatch):
    """Takes the milliseconds that each side adds in each round, and gives the names of the targets that are missed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    results, verdict, targets = (
        importlib.import_module(f"benchmarks.{name}") for name in ("serving.results", "serving.verdict", "targets")
    )
    monkeypatch.setattr(targets, "RESULTS", [])

    def side(added_ms, loaded):
        # The machine's speed drifts by far more than any side adds.
        drift, tokens = random.Random(0), results.Tokens(loaded=loaded)
        seconds = [(drift.uniform(100, 300) + added) / 1000 for added in added_ms]
        return results.SideResult(rounds=[results.Round([each], [""], each, tokens) for each in seconds])

    def missed(without_hits="", **added):
        added["limit"] = [0] * len(added["kvplug"])
        verdict._check_first_token({name: side(ms, 0 if name == without_hits else 2048) for name, ms in added.items()})
        return [line.removeprefix("MISSED ").split(":")[0] for line, met in targets.RESULTS if not met]

    return missed


@pytest.mark.parametrize(
    ("kvplug", "mooncake", "expected"),
    [
        ([9] * 9, [30] * 9, []),
        ([11] * 9, [30] * 9, [SHARE]),  # although it is far less than a third of the slower rival's
        ([5, 5, 5, 5, 9, 15, 15, 15, 15], [30] * 9, [SHARE]),  # the median meets it, but that may be chance
        ([1] * 9, [-5] * 9, [SHARE]),
    ],
)
def test_the_share_is_of_the_best_rival_and_is_judged_by_its_whole_interval(missed, kvplug, mooncake, expected):
    assert missed(kvplug=kvplug, mooncake=mooncake, lmcache=[90] * 9) == expected


def test_a_rival_that_had_no_hits_is_not_beaten(missed):
    assert missed("mooncake", kvplug=[9] * 9, mooncake=[900] * 9, lmcache=[90] * 9) == ["rivals that ran and hit"]
