"""An engine that spans hosts registers only some of its ranks with each host's service."""

import pytest

import kvplug
from kvplug.builtin.metrics.figures import _of_service
from kvplug.testing import MockEngine, MockRequest

RANKS = [kvplug.Rank(tp=tp, tp_size=4) for tp in range(4)]
REQUEST = MockRequest(range(32))


def missing_ranks(cache):
    metrics = {metric.name: metric for metric in _of_service(cache.status())}
    return metrics["kvplug_missing_ranks"].samples[0].value


def test_only_the_ranks_of_this_host_can_be_missing(cache):
    counts = []
    for rank in RANKS[1:]:
        MockEngine(cache, ranks=[rank], local_ranks=2)
        counts.append(missing_ranks(cache))
    assert counts == [1, 0, 0]
    MockEngine(cache, "on one host", ranks=RANKS[:2])
    assert missing_ranks(cache) == 2


def test_a_plain_miss_is_not_blamed_on_ranks_and_a_lookup_still_needs_them_all(cache):
    engine = MockEngine(cache, ranks=RANKS[2:], local_ranks=2)
    engine.save(REQUEST, end=8)
    engine.models[0].exists(engine.keys(REQUEST), as_lookup=True)
    missed = cache.status().counters.missed_tokens
    assert (missed["not_seen"], missed["rank_missing"]) == (24, 0)
    assert engine.load(REQUEST) == 0
    assert cache.status().counters.missed_tokens["rank_missing"] == 32


def test_the_number_is_checked(cache):
    with pytest.raises(kvplug.InputError, match="local_ranks"):
        MockEngine(cache, local_ranks=0)
