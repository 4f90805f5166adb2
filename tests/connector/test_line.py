"""Waiting requests take the pool in turn, and a tier that is slower than computing is skipped."""

import math
import random
import threading
import time

import pytest
from queueing import QueueingEngine

from kvplug.connector import Scheduler
from kvplug.core.backing.timings import Timings
from kvplug.testing import MockEngine, MockGroup, MockRequest, wait_until

CHUNK = 4096
FULL, WINDOWED = [MockGroup()], [MockGroup(), MockGroup("w", window=12)]


@pytest.fixture
def over_tier(open_cache, tier):
    """An engine with an empty pool, over a tier that has the requests."""

    def over_tier(requests, chunks, config=(), **options):
        writer = MockEngine(first := open_cache(tiers=[{"type": "cpu", "size": "64MiB"}, tier.config]), **options)
        for request in requests:
            writer.save(request)
        first.flush()
        cache = open_cache(tiers=[{"type": "cpu", "size": chunks * CHUNK}, tier.config], **dict(config))
        return cache, MockEngine(cache, **options)

    return over_tier


def prompts(lengths):
    return [MockRequest(range(8 * chunks + 1), salt=str(number)) for number, chunks in enumerate(lengths)]


def missed(cache):
    return {cause: tokens for cause, tokens in cache.status().counters.missed_tokens.items() if tokens}


@pytest.mark.parametrize("groups", [FULL, WINDOWED], ids=["full", "windowed"])
@pytest.mark.parametrize(
    ("skips", "order"),
    [(True, list), (False, list), (False, lambda numbers: list(numbers)[::-1])],
    ids=["skipping", "strict", "by priority"],
)
def test_a_burst_of_any_lengths_loads_all_that_single_requests_do(over_tier, groups, skips, order):
    lengths = random.Random(1).choices([1, 2, 3, 5, 9], k=14)
    cache, engine = over_tier(requests := prompts(lengths), 8 * 11, groups=groups, tp_size=8)
    assert QueueingEngine(engine, skips=skips).burst(requests, order) == [8 * chunks for chunks in lengths]
    counters = cache.status().counters
    assert (counters.lookups, counters.hit_tokens, missed(cache)) == (14, 8 * sum(lengths), {})


def test_the_first_of_a_burst_is_not_cut_short_by_those_whose_tier_answered_sooner(over_tier, tier, monkeypatch):
    _, engine = over_tier(requests := prompts([5] * 3), 12)
    first, contains = engine.keys(requests[0]).digests[0], type(tier).contains

    def slow_for_the_first(self, keys):
        time.sleep(0.1 * any(key.endswith(first) for key in keys))
        return contains(self, keys)

    monkeypatch.setattr(type(tier), "contains", slow_for_the_first)
    scheduler = Scheduler(engine.models[0])
    for number, request in enumerate(requests):
        scheduler.begin(number, engine.keys(request), len(request.tokens))
    assert wait_until(lambda: [tokens] if (tokens := scheduler.match(0, 0)) is not None else None) == [40]
    scheduler.close()


def test_an_idle_engine_can_wait_for_a_lookup_but_only_until_it_was_told_to_ask_again(over_tier, tier, monkeypatch):
    _, engine = over_tier(requests := prompts([5] * 2), 12)
    may_answer, contains = threading.Event(), type(tier).contains
    monkeypatch.setattr(type(tier), "contains", lambda self, keys: may_answer.wait(30) and contains(self, keys))
    scheduler = Scheduler(engine.models[0])
    scheduler.begin(0, engine.keys(requests[0]), len(requests[0].tokens))
    for seconds in (0.01, 30):
        scheduler.wait_for_lookup(0, seconds)
        assert scheduler.match(0, 0) is None
    scheduler.finish(0)

    threading.Timer(0.02, may_answer.set).start()
    scheduler.begin(1, engine.keys(requests[1]), len(requests[1].tokens))
    scheduler.wait_for_lookup(1, 30)
    assert scheduler.match(1, 0) == 40
    scheduler.wait_for_lookup("unknown", 30)
    scheduler.close()


def test_500_waiting_requests_read_each_chunk_about_once(over_tier, tier):
    _, engine = over_tier(requests := prompts([2] * 500), 32)
    assert QueueingEngine(engine).burst(requests) == [16] * 500
    assert len(tier.calls("read")) <= 1100


def test_the_first_in_the_queue_keep_their_hits_for_longer_than_a_hold_lasts(over_tier, tier):
    cache, engine = over_tier(requests := prompts([2] * 6), 8, {"hold_seconds": 1})
    scheduler = Scheduler(engine.models[0])
    for number, request in enumerate(requests):
        scheduler.begin(number, engine.keys(request), len(request.tokens))
    until = time.monotonic() + 2.5
    while time.monotonic() < until:  # its slots are full, so the engine asks about none of them
        scheduler.step()
        time.sleep(0.01)
    assert wait_until(lambda: [tokens] if (tokens := scheduler.match(0, 0)) is not None else None) == [16]
    assert cache.status().counters.expired_holds == 0
    scheduler.close()


def test_a_prompt_longer_than_the_pool_takes_what_fits_when_its_turn_comes(over_tier):
    _, engine = over_tier(requests := prompts([3, 20, 3]), 8)
    assert QueueingEngine(engine).burst(requests) == [24, 64, 24]


def test_a_miss_does_not_wait_in_the_line(over_tier):
    _, engine = over_tier(requests := prompts([6, 6]), 8)
    scheduler = Scheduler(engine.models[0])
    for number, request in enumerate([*requests, MockRequest([5] * 49)]):
        scheduler.begin(number, engine.keys(request), 49)
        wait_until(lambda: scheduler.match(0, 0) == 48)  # else the tier may answer the second request first
    wait_until(lambda: [scheduler.match(number, 0) for number in range(3)] == [48, None, 0])
    scheduler.finish(0)
    wait_until(lambda: scheduler.match(1, 0) == 48)
    scheduler.close()


def test_what_the_engine_has_is_neither_fetched_nor_held(over_tier, tier):
    cache, engine = over_tier([request := prompts([6])[0]], 64)
    scheduler = Scheduler(engine.models[0])
    scheduler.begin("r", engine.keys(request), 49, computed=24)
    wait_until(lambda: scheduler.match("r", 24) == 24)
    assert (len(tier.calls("read")), cache.status().tiers[0].held_bytes) == (3, 3 * CHUNK)
    # Another request has computed more of it, and the engine has no blocks for this one yet.
    assert [scheduler.match("r", 40) for _ in range(3)] == [8] * 3
    wait_until(lambda: scheduler.match("r", 40) and cache.status().tiers[0].held_bytes == CHUNK)
    assert scheduler.match("r", 48) == cache.status().tiers[0].held_bytes == 0
    scheduler.close()


def test_a_hit_is_kept_until_the_next_has_arrived(over_tier, tier):
    cache, engine = over_tier(prompts([2]), 8, {"hold_seconds": 60})
    request, scheduler = prompts([4])[0], Scheduler(engine.models[0])
    scheduler.begin("r", engine.keys(request), 33)
    wait_until(lambda: scheduler.match("r", 0) == 16)
    tier.misbehave(contains="hang")
    assert scheduler.match("r", 24) is None
    assert cache.status().holds == 1
    tier.misbehave()
    scheduler.close()


class TestLoadOrRecompute:
    """The tier reads a prompt in 0.2 s, and the engine computes one in 0.01 s."""

    @pytest.fixture
    def start(self, over_tier, tier):
        def start(prefill_seconds=0.01, config=(), **options):
            cache, engine = over_tier(requests := prompts([4] * 30), 256, config)
            tier.misbehave(read=0.2)
            queueing = QueueingEngine(engine, **options)
            queueing.scheduler.record_prefill(32, prefill_seconds)
            assert queueing.burst([requests.pop()]) == [32]  # the tier's rate is not known yet
            return cache, lambda: queueing.burst([requests.pop()])[0]

        return start

    def test_a_slow_tier_is_skipped_until_it_is_fast_again(self, start, tier, monkeypatch):
        monkeypatch.setattr("kvplug.core.backing.reader._MEASURE_EVERY_SECONDS", 0)
        monkeypatch.setattr("kvplug.core.backing.timings._FRESH_SECONDS", 0)
        cache, ask = start()
        assert (ask(), missed(cache)) == (0, {"slow_tier": 32})
        tier.misbehave()

        def hits_again():
            wait_until(lambda: not cache.status().tiers[0].held_bytes)
            return ask() == 32

        wait_until(hits_again)

    @pytest.mark.parametrize(
        "options",
        [{"prefill_seconds": 5}, {"busy_seconds": lambda: math.inf}, {"config": {"skip_slow_tiers": False}}],
        ids=["slow engine", "saturated engine", "turned off"],
    )
    def test_it_is_loaded_all_the_same(self, start, options):
        _, ask = start(**options)
        assert ask() == 32


@pytest.mark.parametrize(("seconds", "expected"), [(0.01, 0.0025), (1.0, 1.0)], ids=["recovered", "still slow"])
def test_a_call_of_one_size_shows_whether_another_size_is_still_slow(monkeypatch, seconds, expected):
    monkeypatch.setattr("kvplug.core.backing.timings._FRESH_SECONDS", -1)
    timings = Timings()
    timings.add(32, 1.0)
    timings.add(128, seconds)
    assert timings.expected_seconds(32) == expected
