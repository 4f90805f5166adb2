"""4,096 tokens in Llama-3.1-8B's shape, through the front door, against one thread of libc's memcpy."""

import ctypes
import itertools
import random
import statistics
import time
from contextlib import ExitStack

import pytest
import torch
from targets import check

import kvplug
from kvplug import _native
from kvplug.testing import ServerProcess, wait_until

TOKENS, BLOCK_SIZE, LAYERS, HEADS, HEAD_SIZE = 4096, 16, 32, 8, 128
BLOCKS = TOKENS // BLOCK_SIZE
NBYTES = TOKENS * LAYERS * 2 * HEADS * HEAD_SIZE * 2
POOL = {"tiers": [{"type": "cpu", "size": 2 * NBYTES}]}
SHUFFLED = random.Random(0).sample(range(2 * BLOCKS), 2 * BLOCKS)
SOURCES, DESTINATIONS = SHUFFLED[:BLOCKS], SHUFFLED[BLOCKS:]


@pytest.fixture(scope="module")
def memcpy():
    source, destination = torch.ones(NBYTES, dtype=torch.uint8), torch.ones(NBYTES, dtype=torch.uint8)
    return lambda: ctypes.memmove(destination.data_ptr(), source.data_ptr(), NBYTES)


@pytest.fixture(scope="module")
def tensors():
    """K and V apart, which makes the fragments 32 KiB."""
    shape = (2 * BLOCKS, BLOCK_SIZE, HEADS, HEAD_SIZE)
    return [torch.randint(2**15, shape, dtype=torch.int16).view(torch.bfloat16) for _ in range(2 * LAYERS)]


@pytest.fixture
def copying(tensors):
    """Makes a function that stores a new prompt, or retrieves a cached one, in a pool that is ready."""
    with ExitStack() as cleanup:

        def copying(operation, config):
            cache = cleanup.enter_context(kvplug.Cache(config))
            model = cache.register("llama-3.1-8b", revision="", kv=kvplug.PagedKV(tensors, BLOCK_SIZE))
            wait_until(lambda: cache.status().tiers[0].details["faulted_in_bytes"] == 2 * NBYTES)
            salts = map(str, itertools.count())

            def store():
                assert model.store(model.keys(range(TOKENS), salt=next(salts)), SOURCES).result().tokens == TOKENS

            def retrieve():
                with model.lookup(model.keys(range(TOKENS), salt="1")) as hit:
                    assert model.retrieve(hit, DESTINATIONS).result().tokens == TOKENS

            for tensor in tensors:
                tensor[DESTINATIONS] = 0
            for step in (store, store, retrieve):
                step()
            assert all(torch.equal(t.view(torch.int16)[DESTINATIONS], t.view(torch.int16)[SOURCES]) for t in tensors)
            return {"store": store, "retrieve": retrieve}[operation]

        yield copying


@pytest.mark.parametrize("threads", [None, 1], ids=["all threads", "one thread"])
@pytest.mark.parametrize("operation", ["store", "retrieve"])
def test_embedded(against_floor, memcpy, copying, operation, threads):
    work = copying(operation, {**POOL, "copy": {"threads": threads}})
    target = {"at_least": 0.9} if threads is None else {}  # the target is for the default settings
    against_floor(work, memcpy, floor_name="memcpy", nbytes=NBYTES, **target)


@pytest.mark.parametrize("operation", ["store", "retrieve"])
def test_through_the_server(against_floor, copying, operation):
    with ServerProcess(POOL) as server:
        work, embedded = copying(operation, server.config), copying(operation, POOL)
        against_floor(work, embedded, floor_name="the embedded cache", nbytes=NBYTES, at_least=0.9)


@pytest.mark.parametrize("threads", [None, 1], ids=["all threads", "one thread"])
def test_what_slicing_costs_a_long_load(against_floor, copying, monkeypatch, threads):
    config = {**POOL, "copy": {"threads": threads}}
    sliced = copying("retrieve", config)
    monkeypatch.setattr(_native, "SliceScheduler", lambda: None)
    against_floor(sliced, copying("retrieve", config), floor_name="a load in one piece", rounds=75, at_most=1.05)


def test_a_short_load_behind_a_long_one(benchmark, tensors):
    with kvplug.Cache(POOL) as cache:
        model = cache.register("llama-3.1-8b", revision="", kv=kvplug.PagedKV(tensors, BLOCK_SIZE))
        wait_until(lambda: cache.status().tiers[0].details["faulted_in_bytes"] == 2 * NBYTES)
        long, short = model.keys(range(TOKENS)), model.keys(range(256), salt="short")
        assert [model.store(keys, SOURCES).result().tokens for keys in (long, short)] == [TOKENS, 256]
        alone, behind = [], []

        def time_the_short_load(hit, seconds):
            began = time.perf_counter()
            assert model.retrieve(hit, SOURCES).result().tokens == 256
            seconds.append(time.perf_counter() - began)

        def one_round():
            with model.lookup(long) as long_hit, model.lookup(short) as short_hit:
                time_the_short_load(short_hit, alone)
                running = model.retrieve(long_hit, DESTINATIONS)
                time_the_short_load(short_hit, behind)
                running.result()

        benchmark.pedantic(one_round, rounds=25)
    check("time against its time alone", statistics.median(behind) / statistics.median(alone), at_most=5)


@pytest.mark.parametrize("threads", [None, 1], ids=["all threads", "one thread"])
@pytest.mark.parametrize("layout", ["layer outermost", "block outermost"])
def test_by_layer(benchmark, report, tensors, layout, threads):
    if layout == "block outermost":
        tensors = torch.stack(tensors, dim=1).unbind(1)
    kv = kvplug.PagedKV(tensors, BLOCK_SIZE, layers=[index // 2 for index in range(2 * LAYERS)])
    with kvplug.Cache({**POOL, "copy": {"threads": threads}}) as cache:
        model = cache.register("llama-3.1-8b", revision="", kv=kv)
        wait_until(lambda: cache.status().tiers[0].details["faulted_in_bytes"] == 2 * NBYTES)
        keys = model.keys(range(TOKENS))
        assert model.store(keys, SOURCES).result().tokens == TOKENS
        rounds = []

        def one_round():
            with model.lookup(keys) as hit:
                began = time.perf_counter()
                assert model.retrieve(hit, DESTINATIONS).result().tokens == TOKENS
                whole, began = time.perf_counter() - began, time.perf_counter()
                load = model.retrieve(hit, DESTINATIONS, by_layer=True)
                arrivals = [time.perf_counter() - began for layer in range(LAYERS) if load.wait_layer(layer)]
                assert (len(arrivals), load.result().tokens) == (LAYERS, TOKENS)
            rounds.append((whole, arrivals[0], arrivals[-1]))

        benchmark.pedantic(one_round, rounds=25, warmup_rounds=1)
    whole, first, last = map(statistics.median, zip(*rounds[1:], strict=True))
    report("a whole load takes {ms:.0f} ms", ms=whole * 1e3)
    check("time to the first layer, against a whole load", first / whole, at_most=0.2)
    check("time to the last layer, against a whole load", last / whole, at_most=1.15)
