"""`Model.retain` and `Model.prefetch`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvplug
from kvplug.core import calls
from kvplug.core.service import InlineCaller, Operation
from kvplug.testing import MockEngine, MockGroup, MockRequest, wait_until

PROMPT = MockRequest(range(64), "alice")


def flood(engine):
    for first in range(1, 41):
        engine.models[0].store(keys := engine.keys(MockRequest(range(first, first + 64))), range(16)).result()
        for model in engine.models[1:]:
            assert model.store(keys, range(16)).result().tokens == 64


@pytest.mark.parametrize("eviction", ["lru", "reuse"])
@pytest.mark.parametrize("end", ["release", "time", "close"])
def test_a_retained_prefix_survives_a_flood_until_its_end(start, eviction, end):
    cache = start(size=256 * 4096, eviction=eviction)
    engine, other = MockEngine(cache, tp_size=8), MockEngine(cache, tp_size=8)
    engine.save(PROMPT)
    retained = engine.models[0].retain(engine.keys(PROMPT), seconds=1000)
    flood(other)
    assert (retained.tokens, other.load(PROMPT), cache.status().tiers[0].retained_bytes) == (64, 64, 64 * 4096)
    if end == "time":
        tickets = cache._runtime.service.service.state.pool.tickets
        tickets.clock = lambda real=tickets.clock: real() + 1001
    else:
        (retained.release if end == "release" else engine.close)()
    assert cache.status().tiers[0].retained_bytes == 0
    retained.release()
    if eviction == "lru":
        flood(other)
        assert other.load(PROMPT) == 0


@pytest.mark.parametrize(("share", "tokens"), [(None, [64, 64, 32, 0]), (0.5, [64, 16, 0, 64])])
def test_only_a_share_of_the_pool_can_be_retained(start, share, tokens):
    engine = MockEngine(start(size=80 * 4096, tenant_share=share))
    requests = [MockRequest(range(first, first + 64), "alice" if first < 3 else "bob") for first in range(4)]
    with engine.models[0] as model:
        assert [engine.save(it) and model.retain(engine.keys(it), seconds=60).tokens for it in requests] == tokens
        again = model.retain(engine.keys(requests[0]), seconds=60)
        assert again.tokens == 64  # which takes no more room
        again.release()
        assert model.retain(engine.keys(MockRequest(range(9, 99))), seconds=60).tokens == 0


@pytest.mark.parametrize("how", [{}, {"tenant": "alice"}])
def test_clearing_frees_what_is_retained(start, how):
    engine = MockEngine(cache := start())
    engine.save(PROMPT)
    first = engine.models[0].retain(engine.keys(PROMPT))
    cache.clear(**how)
    assert cache.status().tiers[0].used_bytes == 0
    engine.save(PROMPT)
    second = engine.models[0].retain(engine.keys(PROMPT))
    first.release()
    assert cache.status().tiers[0].held_bytes == 8 * 4096
    second.release()


@pytest.mark.parametrize("kind", ["disk", "gds"])
def test_a_prefetch_fills_the_pool_and_counts_as_no_request(start, disk, kind):
    groups, below = [MockGroup(), MockGroup("window", window=8)], disk | {"type": kind}
    MockEngine(start(below), tp_size=8, groups=groups).save(PROMPT)
    engine = MockEngine(cache := start(below), tp_size=8, groups=groups)
    assert engine.models[0].prefetch(engine.keys(MockRequest(range(100), "alice"))).tokens == 64
    assert cache.status().counters.lookups == 0
    assert engine.load(PROMPT) == 64
    assert cache.status().counters.hit_tokens_by_tier == {"cpu": 64}
    cache.clear(tier="cpu")
    with engine.models[0] as model:
        assert model.retain(engine.keys(PROMPT)).tokens == 64


def test_a_client_that_goes_retains_nothing(start_server):
    server = start_server()
    with kvplug.Cache(server.config) as watcher, kvplug.Cache(server.config) as cache:
        engine = MockEngine(cache)
        engine.save(PROMPT)
        assert engine.models[0].retain(engine.keys(PROMPT)).tokens == 64
        with pytest.raises(kvplug.InputError, match="seconds"):
            engine.models[0].retain(engine.keys(PROMPT), seconds=-1)
        engine.close()
        wait_until(lambda: watcher.status().tiers[0].held_bytes == 0)


def test_a_store_cannot_evict_a_prefix_while_it_is_being_retained(start, monkeypatch):
    engine = MockEngine(cache := start(size=48 * 4096))
    for request in PROMPT, *(MockRequest(range(first, first + 64)) for first in range(100, 600, 100)):
        engine.save(request)
    monkeypatch.setattr("kvplug.core.service.STEP_SECONDS", 0)  # so that handlers pause wherever they can
    monkeypatch.setattr("kvplug.core.steps.SLICE_KEYS", 2)
    service, answers = cache._runtime.service.service, []
    (deployment,) = service.state.registry.deployments.values()
    (owner,) = deployment.owners
    call = calls.Retain(owner, engine.keys(PROMPT).digests, "first", 60)
    operation = Operation(service.state, call, InlineCaller(answers.append))
    is_paused = operation.advance()
    engine.save(MockRequest(range(1000, 1064)))
    while is_paused:
        is_paused = operation.advance()
    assert (answers, engine.load(PROMPT)) == ([64], 64)
    engine.close()


def test_retentions_at_the_same_time_each_get_whole_rows(start, monkeypatch):
    monkeypatch.setattr("kvplug.core.service.STEP_SECONDS", 0)  # so that handlers pause wherever they can
    engine = MockEngine(cache := start(size=400 * 4096), tp_size=8)
    requests = [MockRequest(range(first, first + 64)) for first in range(4)]
    for request in requests:
        engine.save(request)
    with engine.models[0] as model, ThreadPoolExecutor() as threads:
        assert sorted(threads.map(lambda it: model.retain(engine.keys(it)).tokens, requests)) == [0, 0, 32, 64]
        assert cache.status().tiers[0].retained_bytes == 96 * 4096


def test_a_tenant_with_too_many_retentions_leaves_others_theirs(start, monkeypatch):
    monkeypatch.setattr("kvplug.core.pool.retentions._MAX_ENTRIES_PER_TENANT", 3 * 72)
    engine, other = MockEngine(cache := start()), MockRequest(range(64), "bob")
    engine.save(PROMPT), engine.save(other)
    with engine.models[0] as model:
        retained = [model.retain(engine.keys(request)) for request in [*[PROMPT] * 4, other]]
        assert ([it.tokens for it in retained], cache.status().faults) == ([64, 64, 64, 0, 64], {"retaining": 1})
        retained[0].release()
        assert model.retain(engine.keys(PROMPT)).tokens == 64
