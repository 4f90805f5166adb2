"""Clears, evictions and deadlines that come in the middle of a copy or of a tier's call."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from kvplug.core.steps import without_pauses
from kvplug.testing import MockEngine, MockGroup, MockRequest, MockTier, wait_until

CHUNK = 4096
REQUEST = MockRequest(range(32))


def open_over(open_cache, tier, chunks=64):
    return open_cache(tiers=[{"type": "cpu", "size": chunks * CHUNK}, tier.config], lookup_seconds=60)


def only_in_the_tier(cache):
    engine = MockEngine(cache)
    engine.save(REQUEST), cache.flush(), cache.clear(tier="cpu")
    return engine


def lapsed_hit(cache, engine, **options):
    hit = engine.models[0].lookup(engine.keys(REQUEST), **options)
    wait_until(lambda: not cache.status().holds)
    assert hit.end == 32
    return hit


def test_bytes_that_were_read_before_a_clear_do_not_enter_the_pool_after_it(open_cache, tier, monkeypatch):
    engine = only_in_the_tier(cache := open_over(open_cache, tier))
    read, has_read, may_return = MockTier.read, threading.Event(), threading.Event()

    def slow_read(*arguments):
        lengths = read(*arguments)
        has_read.set()
        assert may_return.wait(30)
        return lengths

    monkeypatch.setattr(MockTier, "read", slow_read)
    lookup = engine.models[0].lookup_async(engine.keys(REQUEST))
    assert has_read.wait(30)
    cache.clear()
    may_return.set()
    with lookup.result() as hit:
        assert hit.tokens == engine.load(REQUEST) == 0


def test_a_tier_that_is_being_cleared_is_not_read(open_cache, tier, monkeypatch):
    """The lookup has found its chunks before the clear begins, and the tier has yet to delete them."""
    engine = only_in_the_tier(cache := open_over(open_cache, tier))
    clear, has_begun, may_delete = MockTier.clear, threading.Event(), threading.Event()

    def slow_clear(*arguments):
        has_begun.set()
        assert may_delete.wait(30)
        clear(*arguments)

    monkeypatch.setattr(MockTier, "clear", slow_clear)
    tier.misbehave(contains="hang")
    probes = len(tier.calls("contains"))
    lookup = engine.models[0].lookup_async(engine.keys(REQUEST))
    wait_until(lambda: len(tier.calls("contains")) > probes)
    with ThreadPoolExecutor(1) as thread:
        cleared = thread.submit(cache.clear)
        assert has_begun.wait(30)
        tier.misbehave()
        lookup.result().release()
        may_delete.set()
        cleared.result()
    assert (engine.load(REQUEST), tier.calls("read")) == (0, [])


def test_a_lapsed_hit_gets_nothing_that_a_clear_has_yet_to_free(open_cache):
    engine = MockEngine(cache := open_cache(hold_seconds=0.01))
    pool = cache._runtime.service.service.state.pool
    engine.save(REQUEST)
    with lapsed_hit(cache, engine) as hit:
        with pool.lock:
            pool.clears.clear(b"")
        assert engine.models[0].retrieve(hit, range(8)).result().tokens == 0
    with pool.lock:
        without_pauses(pool.clears.free_all())


def test_a_chunk_keeps_its_room_until_the_tier_has_taken_it(open_cache, tier):
    """Otherwise the next owner's bytes would be written under its key, with a valid checksum."""
    engine, first = MockEngine(cache := open_over(open_cache, tier, chunks=16)), MockRequest(range(8))
    tier.misbehave(contains="hang")
    engine.save(first)
    wait_until(lambda: tier.calls("contains"))
    for name in range(1, 9):
        assert engine.save(MockRequest([name] * 32)) == 32
    tier.misbehave()
    cache.flush(), cache.clear(tier="cpu")
    assert engine.load(first) == 8


def test_a_store_keeps_its_room_for_longer_than_a_hold_lasts(open_cache, pause_copies):
    engine = MockEngine(cache := open_cache(hold_seconds=0.01))
    with engine.blocks_for(REQUEST) as blocks:
        engine.compute(REQUEST, blocks)
        gate = pause_copies()
        store = engine.models[0].store(engine.keys(REQUEST), blocks)
        assert gate.reached.wait(30)
        time.sleep(0.02)
        used_bytes = cache.status().tiers[0].used_bytes
        gate.resume.set()
        assert (used_bytes, store.result().tokens) == (4 * CHUNK, 32)
    assert engine.load(REQUEST) == 32


def test_a_windowed_load_that_has_lost_its_last_chunk_delivers_nothing(open_cache):
    """The chunk before it is there, but a block of it lies before the window at the end, and so is not copied."""
    cache = open_cache(size=8 * CHUNK, hold_seconds=0.01)
    engine = MockEngine(cache, groups=[MockGroup(), MockGroup("w", window=12)])
    engine.save(REQUEST)
    with lapsed_hit(cache, engine, start=16) as hit, engine.blocks_for(REQUEST) as blocks:
        engine.save(MockRequest([1] * 8))
        assert engine.models[0].retrieve(hit, blocks).result().tokens == 0
    assert engine.load(REQUEST, start=16) == 8
