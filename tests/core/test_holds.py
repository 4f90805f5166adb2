"""Holds and leases keep their chunks, and never outlive their use."""

import itertools
import threading
import time

import pytest

from kvplug.core import calls
from kvplug.testing import MockEngine, MockRequest, assert_idle

CHUNK = 4096
SHARED, FILLER = MockRequest(range(16)), MockRequest([99] * 32)


def wait_for_expiry(cache):
    while cache.status().holds:
        time.sleep(0.005)


def test_a_hold_keeps_its_chunks_until_the_block_ends(open_cache):
    cache = open_cache(size=4 * CHUNK)
    engine = MockEngine(cache)
    engine.save(SHARED)
    with engine.models[0].lookup(engine.keys(SHARED)):
        assert engine.save(FILLER) == 16
        with pytest.raises(AssertionError, match="not idle"):
            assert_idle(cache, seconds=0)
        assert engine.load(SHARED) == 16
    assert engine.save(FILLER) == 32


def test_a_hold_skips_what_the_engine_has(cache):
    engine = MockEngine(cache)
    engine.save(FILLER)
    with engine.models[0].lookup(engine.keys(FILLER), start=24):
        assert cache.status().tiers[0].held_bytes == CHUNK


def test_an_expired_hit_delivers_what_is_left(open_cache):
    cache = open_cache(size=4 * CHUNK, hold_seconds=0.01)
    engine = MockEngine(cache)
    model = engine.models[0]
    engine.save(SHARED)
    with model.lookup(engine.keys(SHARED)) as hit, engine.blocks_for(SHARED) as blocks:
        wait_for_expiry(cache)
        assert not hit.claim()
        assert engine.save(FILLER, end=24) == 24
        assert model.retrieve(hit, blocks).result().tokens == 8
        engine.check(SHARED, blocks, model.rank, 0, 8)
    assert cache.status().counters.expired_holds == 1


def test_a_claimed_hit_does_not_expire(open_cache):
    cache = open_cache(size=4 * CHUNK, hold_seconds=1)
    engine = MockEngine(cache)
    engine.save(SHARED)
    with engine.models[0].lookup(engine.keys(SHARED)) as hit:
        assert hit.claim()
        engine.models[0].lookup(engine.keys(SHARED))
        wait_for_expiry(cache)
        assert engine.save(FILLER) == 16


def test_a_queue_of_holds_leaves_room_for_stores(open_cache):
    engine = MockEngine(open_cache(size=16 * CHUNK))
    requests = [MockRequest([name] * 40) for name in range(3)]
    for request in requests:
        engine.save(request)
    hits = [engine.models[0].lookup(engine.keys(request)) for request in [*requests, requests[0]]]
    assert [hit.tokens for hit in hits] == [40, 40, 16, 40]
    assert engine.save(FILLER) == 32
    for hit in hits:
        hit.release()


def test_a_copy_keeps_its_chunks_after_the_hit_has_gone(open_cache, pause_copies):
    cache = open_cache(size=2 * CHUNK, hold_seconds=0.01)
    engine = MockEngine(cache)
    model = engine.models[0]
    engine.save(SHARED)
    gate = pause_copies()
    with engine.blocks_for(SHARED) as blocks:
        with model.lookup(engine.keys(SHARED)) as hit:
            future = model.retrieve(hit, blocks)
        assert gate.reached.wait(10)
        wait_for_expiry(cache)
        assert engine.save(FILLER) == 0
        gate.resume.set()
        assert future.result().tokens == 16
        engine.check(SHARED, blocks, model.rank, 0, 16)


def test_a_queued_retrieve_keeps_its_hold_unless_cancelled(cache, pause_copies):
    engine = MockEngine(cache)
    model = engine.models[0]
    engine.save(SHARED)
    gate, futures = pause_copies(), []
    with engine.blocks_for(SHARED) as running, engine.blocks_for(SHARED) as queued:
        for blocks in (running, queued):
            with model.lookup(engine.keys(SHARED)) as hit:
                futures.append(model.retrieve(hit, blocks))
        assert cache.status().holds == 2
        assert futures[1].cancel()
        assert cache.status().holds == 1
        gate.resume.set()
        cache.flush()
        engine.check(SHARED, queued, model.rank, 0, 0)


def test_closing_a_model_ends_its_holds_and_no_others(cache):
    leaving, staying = MockEngine(cache), MockEngine(cache)
    leaving.save(SHARED)
    with staying.models[0].lookup(staying.keys(SHARED)):
        stale = leaving.models[0].lookup(leaving.keys(SHARED))
        assert stale.claim()
        leaving.close()
        stale.release()
        status = cache.status()
        assert (status.holds, status.leases, status.tiers[0].held_bytes) == (1, 0, 2 * CHUNK)


def test_closing_a_model_waits_for_its_copies(cache, pause_copies):
    engine, gate = MockEngine(cache), pause_copies()
    future = engine.models[0].store(engine.keys(SHARED), range(4))
    assert gate.reached.wait(10)
    threading.Timer(0.05, gate.resume.set).start()
    engine.close()
    assert future.result(0).tokens == 16


def test_any_order_on_a_shared_prefix_leaves_the_pool_evictable(open_cache):
    cache = open_cache(size=4 * CHUNK)
    engine = MockEngine(cache)
    model = engine.models[0]
    for order in itertools.permutations(["load a", "cancel a", "claim b", "release a", "release b"]):
        if order.index("load a") > min(order.index("release a"), order.index("cancel a")):
            continue
        engine.save(SHARED)
        hits = {"a": model.lookup(engine.keys(SHARED)), "b": model.lookup(engine.keys(SHARED), end=8)}
        with engine.blocks_for(SHARED) as blocks:
            for action, name in map(str.split, order):
                if action == "load":
                    future = model.retrieve(hits[name], blocks)
                else:
                    getattr(future if action == "cancel" else hits[name], action)()
            assert_idle(cache)
        hits["a"].release()
        assert engine.save(FILLER) == 32


def test_one_model_cannot_end_anothers_hold(cache):
    engine, other = MockEngine(cache), MockEngine(cache, "other")
    engine.save(SHARED)
    with engine.models[0].lookup(engine.keys(SHARED)) as hit:
        service = cache._runtime.service
        (ticket,) = service.service.state.pool.tickets.open
        service.call(calls.Release(other.models[0]._session.owner.number, ticket))
        assert (cache.status().holds, hit.claim()) == (1, True)
