"""With `max_age_seconds`, an older chunk is served by no tier, and is deleted without being asked for."""

import itertools
import shutil
from pathlib import Path

import pytest

import kvplug
from kvplug.core.backing.sweeper import Sweeper
from kvplug.core.expiry import ExpiryThread
from kvplug.testing import MockEngine, MockRequest, MockTier, wait_until

OLD, NEW = MockRequest(range(64), "alice"), MockRequest(range(1, 65))


@pytest.fixture
def no_sweeping(monkeypatch):
    """So that only the checks on the way to the engine stand between it and an expired chunk."""
    monkeypatch.setattr(Sweeper, "_run", lambda _: None)
    monkeypatch.setattr(ExpiryThread, "_run", lambda _: None)


@pytest.mark.parametrize("where", ["cpu", "disk", "gds", "gds first"])
@pytest.mark.parametrize("way", ["lookup", "exists", "get"])
def test_it_is_never_served_and_can_be_stored_again(start, disk, clock, no_sweeping, where, way):
    below = [] if where == "cpu" else [disk | {"type": where.split()[0]}]
    cache = start(*below, max_age_seconds=1000, **{"tiers": below} if where == "gds first" else {})
    (model,) = (engine := MockEngine(cache)).models

    def found(request):
        cache.flush()
        if below:
            cache.clear(tier="cpu")
        if way == "lookup":
            with model.lookup(engine.keys(request)) as hit:
                assert engine.load(request) == hit.tokens
                return hit.tokens
        keys = engine.keys(request)
        return 8 * sum(model.exists(keys) if way == "exists" else model.get(keys, range(16)).result())

    engine.save(OLD), cache.flush(), clock(600), engine.save(NEW), engine.save(OLD)
    assert (found(OLD), found(NEW)) == (64, 64)
    clock(600)
    assert (found(OLD), found(NEW)) == (0, 64)
    assert engine.save(OLD) == found(OLD) == 64


def test_a_store_replaces_an_expired_chunk_that_no_lookup_has_met(start, disk, clock, no_sweeping):
    engine = MockEngine(cache := start(disk, max_age_seconds=1000))
    engine.save(OLD), cache.flush(), clock(1001), engine.save(OLD)
    assert cache.status().tiers[0].expired_chunks == 8
    assert MockEngine(start(disk, max_age_seconds=1000)).load(OLD) == 64


def test_a_move_between_tiers_keeps_the_age_and_it_can_be_turned_on_later(start, disk, tier, clock, no_sweeping):
    MockEngine(start(disk)).save(OLD)
    engine = MockEngine(cache := start(disk, tier.config, max_age_seconds=1000))
    clock(900)
    assert engine.load(OLD) == engine.save(OLD) == 64
    cache.flush()
    assert len(tier.stored()) == 8
    clock(101)
    assert engine.load(OLD) == 0
    assert cache.status().counters.missed_tokens["expired"] == 64
    assert cache.status().faults == {}


@pytest.mark.parametrize("can_list", [True, False])
def test_an_idle_cache_deletes_it_everywhere(start, disk, files, tier, clock, monkeypatch, can_list):
    if not can_list:
        monkeypatch.setattr(MockTier, "keys", kvplug.BackingTier.keys)
    engine = MockEngine(cache := start(disk, tier.config, max_age_seconds=4), tp_size=8)
    index = cache._runtime.service.service.state.pool.index  # a status would itself remove them
    engine.save(OLD), cache.flush(), clock(5)
    wait_until(lambda: not (index.used_bytes or files() or tier.stored()))
    wait_until(lambda: [tier.expired_chunks for tier in cache.status().tiers] == [64] * 3)


def test_a_start_deletes_what_is_too_old_or_has_no_time_and_keeps_the_rest(start, disk, files, clock):
    shutil.copytree(Path(__file__).parents[1] / "data/folder-v1", disk["path"])
    engine = MockEngine(cache := start(disk))
    engine.save(OLD), cache.flush(), clock(2000), engine.save(NEW)
    engine = MockEngine(start(disk, max_age_seconds=1000))
    assert engine.load(MockRequest(range(16))) == 0
    wait_until(lambda: len(files()) == 8)
    assert engine.load(NEW) == 64


def test_retained_chunks_and_notes_expire_too(start, clock):
    (model,) = (engine := MockEngine(cache := start(max_age_seconds=1000))).models
    engine.save(NEW)
    assert model.retain(engine.keys(NEW), seconds=5000).tokens == 64
    model.leave_notes([kvplug.ChunkNote(bytes(model.chunk_keys(engine.keys(NEW))[0]), 0, b"tokens")])
    clock(1001)
    assert (engine.load(NEW), cache.status().tiers[0].used_bytes) == (0, 0)
    assert not cache._runtime.service.service.state.recorder.journal._notes.by_key


def test_evicted_chunks_leave_nothing_in_the_book_of_ages(start):
    (model,) = MockEngine(cache := start(size="64KiB", max_age_seconds=10**6, tenant_share=0.5)).models
    for number in range(1200):
        model.store(model.keys(range(8), salt=str(number)), range(2)).result()
    index = cache._runtime.service.service.state.pool.index
    assert len(index.ages._keys_by_time) == len(index.shares._oldest_first) == len(index.origins.tenant_bytes) == 16
    assert len(index.ages._times) < 1100


def test_a_tier_that_fails_now_and_then_is_still_swept_and_listed(start, tier, clock, monkeypatch):
    (model,) = MockEngine(cache := start(tier.config)).models
    model.store(model.keys(range(1000)), range(250)).result(), cache.flush()
    read, calls = MockTier.read, itertools.count(1)
    monkeypatch.setattr(MockTier, "read", lambda *arguments: read(*arguments) if next(calls) % 2 else 1 / 0)
    monkeypatch.setattr("kvplug.core.backing.sweeper._RETRY_SECONDS", 0.01)
    assert cache.list_chunks(tier="mock").counts[0].chunks == 125
    clock(101), start(tier.config, max_age_seconds=100)
    wait_until(lambda: not tier.stored())


def test_a_hold_that_has_lapsed_keeps_no_expired_chunk_in_an_idle_pool(start, clock):
    engine = MockEngine(cache := start(max_age_seconds=100, hold_seconds=0.3))
    engine.save(OLD), engine.models[0].lookup(engine.keys(OLD)), clock(101)
    wait_until(lambda: not cache._runtime.service.service.state.pool.index.used_bytes)


def test_a_chunk_from_a_clock_that_was_far_ahead_counts_as_expired(start, disk, clock, no_sweeping):
    for seconds_ahead, request in (5000, OLD), (500, NEW):
        clock(seconds_ahead)
        MockEngine(cache := start(disk)).save(request), cache.flush()
        clock(-seconds_ahead)
    engine = MockEngine(start(disk, max_age_seconds=1000))
    assert (engine.load(OLD), engine.load(NEW)) == (0, 64)


def test_a_worker_does_not_load_a_chunk_that_has_expired_since_the_lookup(start, disk, clock, no_sweeping):
    (model,) = (engine := MockEngine(start(tiers=[disk | {"type": "gds"}], max_age_seconds=1000))).models
    engine.save(OLD)
    with model.lookup(engine.keys(OLD)) as hit:
        assert model.retrieve(hit, range(16)).result().tokens == 64
        clock(1001)
        assert model.retrieve(hit, range(16)).result().tokens == 0
