"""Eight ranks over a tier that cannot keep up. The mock tier's delays set its capacity."""

import random
import time

import pytest
import torch
from mock_s3 import MockS3
from queueing import QueueingEngine
from targets import check

import kvplug
from kvplug.testing import MockEngine, MockGroup, MockRequest, MockTier, wait_until

RANKS, CHUNK, THREADS = 8, 4096, 4


@pytest.fixture
def tier(tmp_path):
    return MockTier(tmp_path)


def open_cache(tier, chunks, **config):
    return kvplug.Cache({"chunk_tokens": 8, "tiers": [{"type": "cpu", "size": chunks * CHUNK}, tier.config], **config})


def eight_ranks(cache, chunks, chunk_bytes=CHUNK):
    kv = kvplug.PagedKV([torch.ones(chunks, chunk_bytes, dtype=torch.uint8)], block_size=8)
    return [cache.register("m", revision="", kv=kv, rank=kvplug.Rank(tp=tp, tp_size=RANKS)) for tp in range(RANKS)]


def store(models, keys, step=None):
    chunks = range(len(keys))
    for start in range(0, keys.tokens, step or keys.tokens):
        for future in [model.store(keys, chunks, start=start, end=start + (step or keys.tokens)) for model in models]:
            future.result()


def usable_share(tier, models, prompts):
    held, usable = tier.stored(), 0
    for keys in prompts:
        flags = [[bytes(key) in held for key in model.chunk_keys(keys)] for model in models]
        usable += RANKS * min([*each, False].index(False) for each in flags)
    return usable / len(held)


@pytest.mark.parametrize("load", [2, 10])
@pytest.mark.parametrize(
    ("faults", "chunks", "pool", "capacity"),
    [
        ({"contains": 0.5, "read": 0.5}, 1, 4096, THREADS / 0.5),
        ({"read": 0.5}, 1, 4096, THREADS / 0.5),
        # A batch is a sixteenth of the pool, so each prompt takes two probes and two reads.
        ({"contains": 0.02, "read": 0.4}, 6, 16 * 3 * RANKS, THREADS / 0.8),
    ],
    ids=["slow probes", "slow reads", "several calls"],
)
def test_hits_a_second(benchmark, report, tier, load, faults, chunks, pool, capacity):
    seconds, warm_up, chance = 12, 4, random.Random(0)
    count = int(load * capacity * seconds)
    with open_cache(tier, count * chunks * RANKS) as cache:
        models = eight_ranks(cache, chunks)
        for keys in (prompts := [models[0].keys(range(8 * chunks), salt=str(number)) for number in range(count)]):
            store(models, keys)
        cache.flush()
    tier.misbehave(**faults)
    whole_hits = []

    def answered(future):
        with future.result() as hit:
            if hit.tokens == 8 * chunks:
                whole_hits.append(time.monotonic())

    def offer():
        began = time.monotonic()
        for keys, at in zip(prompts, sorted(chance.uniform(0, seconds) for _ in prompts), strict=True):
            time.sleep(max(began + at - time.monotonic(), 0))
            model.lookup_async(keys).add_done_callback(answered)
        return sum(began + warm_up <= at < began + seconds for at in whole_hits) / (seconds - warm_up)

    with open_cache(tier, pool) as cache:
        model = eight_ranks(cache, chunks)[0]
        rate = benchmark.pedantic(offer, rounds=1)
    report("{rate:.1f} whole hits a second", rate=rate)
    check("hits against the tier's capacity", rate / capacity, at_least=0.75)


@pytest.mark.parametrize("step", [None, 32], ids=["at once", "in steps"])
def test_stores_outrun_the_tier(benchmark, report, tier, step):
    tier.misbehave(write=0.5)
    with open_cache(tier, 4 * 16 * RANKS) as cache:
        models = eight_ranks(cache, 16)
        prompts = [models[0].keys(range(8 * 16), salt=str(number)) for number in range(200)]
        benchmark.pedantic(lambda: [store(models, keys, step) or time.sleep(0.02) for keys in prompts], rounds=1)
        cache.flush()
        usable, reached = usable_share(tier, models, prompts), len(tier.stored()) / (200 * 16 * RANKS)
    report("{reached:.0%} of the chunks reached the tier", reached=reached)
    check("the share of the tier's chunks that a hit can use", usable, at_least=0.9)


@pytest.mark.parametrize("fault", ["hang", "raise"])
def test_a_stall_of_eight_seconds(benchmark, tier, fault):
    """Twice as much is stored meanwhile as the pool holds."""
    with open_cache(tier, 40 * 16 * RANKS) as cache:
        models = eight_ranks(cache, 16)
        prompts = [models[0].keys(range(8 * 16), salt=str(number)) for number in range(80)]
        tier.misbehave(write=fault)
        for keys in prompts:
            store(models, keys)
            time.sleep(0.1)
        tier.misbehave()

        def drain():
            wait_until(
                lambda: not (cache.status().tiers[1].details["waiting_writes"] or cache.status().tiers[0].held_bytes),
                60,
            )

        benchmark.pedantic(drain, rounds=1)
        pooled = set()
        for keys in prompts:
            with models[0].lookup(keys, seconds=0) as hit:
                pooled.update(bytes(key) for model in models for key in model.chunk_keys(keys)[: hit.tokens // 8])
    share = len(pooled & tier.stored()) / len(pooled)
    check(f"the share of the pool's {len(pooled)} chunks that reached the tier", share, at_least=1)


@pytest.mark.parametrize("groups", [[MockGroup()], [MockGroup(), MockGroup("w", window=24)]], ids=["full", "windowed"])
def test_a_burst_of_500(benchmark, tier, groups):
    lengths = random.Random(0).choices([1, 2, 3, 5, 8, 20], k=500)
    requests = [MockRequest(range(8 * chunks + 1), salt=str(number)) for number, chunks in enumerate(lengths)]
    with open_cache(tier, 4096) as cache:
        engine = MockEngine(cache, groups=groups, tp_size=RANKS)
        for request in requests:
            engine.save(request)
            cache.flush()
    with open_cache(tier, 40 * RANKS) as cache:
        queueing = QueueingEngine(MockEngine(cache, groups=groups, tp_size=RANKS))
        loaded = benchmark.pedantic(lambda: queueing.burst(requests, seconds=200), rounds=1)
    check("the share of the stored tokens that loaded", sum(loaded) / (8 * sum(lengths)), at_least=0.9)


def test_a_miss_of_128k_tokens_in_s3(benchmark, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    store = MockS3()
    with kvplug.Cache({"tiers": [{"type": "cpu", "size": "16MiB"}, store.config()]}) as cache:
        model = eight_ranks(cache, 32, 128)[0]
        before = len(store.requests)
        benchmark.pedantic(lambda: model.lookup(model.keys([1] * 131072)).release(), rounds=1)
        check("requests to S3", len(store.requests) - before, at_most=64)
    store.close()
