"""Stores evict as they allocate, and report what they kept."""

import random

import pytest

from kvplug.testing import MockEngine, MockGroup, MockRequest

CHUNK = 4096


def prompt(name, chunks):
    return MockRequest([name] * (8 * chunks))


def test_a_burst_into_a_small_pool_keeps_the_latest(open_cache):
    cache = open_cache(size=8 * CHUNK)
    engine = MockEngine(cache)
    requests = [prompt(n, 2) for n in range(60)]
    with engine.blocks_for(requests[0]) as blocks:
        futures = [engine.models[0].store(engine.keys(request), blocks) for request in requests]
        assert [future.result().tokens for future in futures] == [16] * 60
    assert [any(engine.models[0].exists(engine.keys(request))) for request in requests] == [False] * 56 + [True] * 4


@pytest.mark.parametrize(
    ("options", "parts"),
    [({}, 1), ({"tp_size": 4}, 4), ({"pp_size": 2, "groups": [MockGroup(), MockGroup("w", window=8)]}, 4)],
)
def test_a_tail_goes_before_its_head(open_cache, options, parts):
    engine = MockEngine(open_cache(size=8 * parts * CHUNK), **options)
    for end in range(8, 49, 8):
        engine.save(prompt(1, 6), start=end - 8, end=end)
    assert engine.save(prompt(2, 5)) == 40
    assert engine.load(prompt(1, 6)) == 24


def test_a_hit_counts_as_use(open_cache):
    engine = MockEngine(open_cache(size=4 * CHUNK))
    engine.save(prompt(1, 2))
    engine.save(prompt(2, 2))
    engine.models[0].lookup(engine.keys(prompt(1, 2))).release()
    engine.save(prompt(3, 2))
    assert [engine.load(prompt(n, 2)) for n in (1, 2, 3)] == [16, 0, 16]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_prompt_larger_than_the_pool_keeps_its_head(open_cache, ranks):
    cache = open_cache(size=8 * CHUNK)
    engine = MockEngine(cache, tp_size=ranks)
    for _ in range(2):
        assert engine.save(prompt(1, 20)) == engine.load(prompt(1, 20)) == 64 // ranks
    assert engine.save(prompt(1, 20), start=80) == 0
    assert engine.load(prompt(1, 20)) == 64 // ranks
    assert cache.status().counters.dropped_chunks == 2 * (20 * ranks - 8) + 10 * ranks


def test_space_freed_by_small_chunks_serves_large_ones(open_cache):
    cache = open_cache(size=16 * CHUNK)
    small, large = MockEngine(cache, "small"), MockEngine(cache, "large", chunk_tokens=32)
    for name in range(16):
        small.save(prompt(name, 1))
    for name in range(0, 16, 2):
        small.load(prompt(name, 1))
    # What is evicted now is every other page.
    assert large.save(prompt(0, 8)) == large.load(prompt(0, 8)) == 64
    assert [small.load(prompt(name, 1)) for name in range(16)] == [8, 0] * 8
    assert small.save(prompt(99, 16)) == small.load(prompt(99, 16)) == 128


def test_nothing_is_evicted_for_a_chunk_that_cannot_fit(open_cache):
    cache = open_cache(size=8 * CHUNK)
    small, large = MockEngine(cache, "small"), MockEngine(cache, "large", chunk_tokens=32)
    small.save(prompt(1, 5))
    small.save(prompt(2, 3))
    with small.models[0].lookup(small.keys(prompt(1, 5))):
        assert large.save(prompt(3, 4)) == 0
    assert small.load(prompt(2, 3)) == 24


def test_nothing_is_evicted_for_a_hybrid_prompt_whose_state_does_not_fit(open_cache):
    cache = open_cache(size=8 * CHUNK)
    other, hybrid = (
        MockEngine(cache, "other"),
        MockEngine(cache, groups=[MockGroup(), MockGroup("state", recurrent=True)]),
    )
    other.save(prompt(1, 8))
    blocks = {"kv": range(20), "state": [None] * 19 + [0]}
    assert hybrid.models[0].store(hybrid.keys(prompt(2, 10)), blocks).result().tokens == 0
    assert other.load(prompt(1, 8)) == 64


def test_models_of_odd_sizes_churn_in_one_pool(open_cache):
    cache, rng = open_cache(size=50 * CHUNK), random.Random(0)
    engines = [MockEngine(cache, f"m{n}", groups=[MockGroup(block_shape=(n, 7, 33))], blocks=12) for n in (1, 5, 13)]
    for _ in range(300):
        engine, request = rng.choice(engines), prompt(rng.randrange(12), rng.randint(1, 5))
        engine.load(request)
        assert engine.save(request) == engine.load(request) == len(request.tokens)
    assert cache.status().tiers[0].evicted_chunks > 200
