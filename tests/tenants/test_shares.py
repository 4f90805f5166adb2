"""With `tenant_share`, no tenant pushes out those that keep within their share."""

import gc

import pytest

import kvplug
from kvplug.core import calls
from kvplug.testing import MockEngine, MockRequest

POOL = 512  # pages, and so chunks of one rank


def store(engine, salt, first, chunks):
    """With junk for KV, which is quicker."""
    keys = engine.keys(MockRequest(range(first, first + 8 * chunks), salt))
    return min(future.result().tokens for future in [model.store(keys, range(2 * chunks)) for model in engine.models])


@pytest.mark.parametrize("eviction", ["lru", "reuse"])
@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("greedy", ["greedy", None])
def test_a_modest_tenant_keeps_its_hits_while_another_writes_twenty_pools(start, eviction, ranks, greedy):
    cache = start(size=POOL * 4096, tenant_share=0.5, eviction=eviction)
    engine, chunks = MockEngine(cache, tp_size=ranks), 64 // ranks
    modest = [MockRequest(range(first, first + 8 * chunks), "modest") for first in range(4)]  # exactly its share
    for request in modest:
        engine.save(request)
    assert {store(engine, greedy, first, chunks) for first in range(160)} == {8 * chunks}
    assert [engine.load(request) for request in modest] == [8 * chunks] * 4


@pytest.mark.parametrize(("share", "kept"), [(0.5, 64), (None, 0)])
@pytest.mark.parametrize("ranks", [1, 8])
def test_one_prompt_that_is_larger_than_the_pool(start, share, kept, ranks):
    engine = MockEngine(start(size=POOL * 4096, tenant_share=share), tp_size=ranks, blocks=1400)
    engine.save(modest := MockRequest(range(64), "modest"))
    assert store(engine, "greedy", 0, 700 // ranks) == 8 * (POOL // ranks - kept // 8)
    assert engine.load(modest) == kept


def test_hits_from_a_tier_push_nobody_out_and_a_long_prompt_reaches_the_tier_whole(start, disk, files):
    engine = MockEngine(cache := start(disk, size=64 * 4096, tenant_share=0.5))
    engine.save(MockRequest(range(8 * 24), "modest"))
    assert engine.save(long := MockRequest(range(8 * 46), "greedy")) == 8 * 46
    for first in range(1, 5):
        engine.save(MockRequest(range(first, first + 160), "greedy")), cache.flush()
    assert engine.load(long) == 8 * 40
    assert cache.status().tiers[0].largest_tenants[kvplug.tenant_label("modest")] == 24 * 4096


def test_free_room_is_used_and_given_back_first(start):
    engine = MockEngine(cache := start(size=POOL * 4096, tenant_share=0.25))
    store(engine, "early", 0, 64)
    for first in range(7):
        store(engine, "greedy", first, 64)
    assert cache.status().tiers[0].evicted_chunks == 0
    store(engine, "late", 0, 128)
    held = cache.status().tiers[0].largest_tenants
    assert [held[kvplug.tenant_label(salt)] // 4096 for salt in ("early", "greedy", "late")] == [64, 320, 128]


@pytest.mark.parametrize("eviction", ["lru", "reuse"])
def test_a_store_costs_no_more_among_a_hundred_thousand_salts(start, monkeypatch, eviction):
    cache = start(size=110_000 * 4096, tenant_share=0.05, eviction=eviction)
    (model,) = (engine := MockEngine(cache, blocks=1024)).models
    index = cache._runtime.service.service.state.pool.index
    (shard,) = cache._runtime.service.service.state.registry.get(model._session.owner.number).shards.values()
    for number in range(100_000):  # through the API this would take a minute
        key = shard.namespace + number.to_bytes(32, "little")
        index.insert({key: (shard, index.allocate(4096, f"{number:032x}", 1.0))})
        index.touch_keys([key])
    for first in range(21):
        store(engine, "greedy", first, 500)
    looked_at, location_of = [], index.location_of
    monkeypatch.setattr(index, "location_of", lambda key: looked_at.append(key) or location_of(key))
    assert store(engine, "greedy", 99, 10) == 80
    assert len(looked_at) < 1000
    assert len(index.origins.tenant_bytes) == 100_001
    largest = cache._runtime.service.call(calls.GetStatus()).tiers[0].largest_tenants
    assert (len(largest), next(iter(largest))) == (10, kvplug.tenant_label("greedy"))


def test_ranks_store_alike_while_the_tenant_holds_a_hit(start):
    engine = MockEngine(start(size=POOL * 4096, tenant_share=0.5), tp_size=8)
    store(engine, "modest", 0, 32), store(engine, "greedy", 0, 24)
    with engine.models[0].lookup(engine.keys(MockRequest(range(192), "greedy"))):
        keys = engine.keys(MockRequest(range(1, 193), "greedy"))
        assert [model.store(keys, range(48)).result().tokens for model in engine.models] == [64] * 8


def test_the_garbage_collector_does_not_go_through_the_tenants_chunks(start):
    cache = start(size=POOL * 4096, tenant_share=0.5)
    for first in range(3):
        store(MockEngine(cache, blocks=512), "greedy", first, 200)
    tables = cache._runtime.service.service.state.pool.index.shares._oldest_first.values()
    assert [(len(table) >= 200, gc.is_tracked(table)) for table in tables] == [(True, False)]
