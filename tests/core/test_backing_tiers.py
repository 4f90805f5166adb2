"""Chunks go down to backing tiers and come back, and no fault of a tier gives wrong bytes, a hang or a leak."""

import asyncio
import os
import sys
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

import kvplug
from kvplug.testing import MockEngine, MockGroup, MockRequest, MockTier, assert_idle, wait_until

CHUNK = 4096
REQUEST = MockRequest(range(32))


@pytest.fixture
def open_over(tier):
    """A cache whose pool is empty, over the same tier."""
    with ExitStack() as cleanup:

        def open_over(chunks=64, below=(tier,), **config):
            tiers = [{"type": "cpu", "size": chunks * CHUNK}, *(lower.config for lower in below)]
            cache = cleanup.enter_context(kvplug.Cache({"tiers": tiers, "chunk_tokens": 8, **config}))
            cleanup.callback(assert_idle, cache)
            for lower in below:
                cleanup.callback(lower.misbehave)
            return cache

        yield open_over


@pytest.fixture
def on_tier(open_over):
    """Puts requests in the tier, and gives the last one's keys."""

    def on_tier(*requests, below=None, **options):
        cache = open_over(1024, **({"below": below} if below else {}))
        engine = MockEngine(cache, **options)
        for request in requests:
            engine.save(request)
        cache.flush()
        group = engine.groups[-1].name
        return [bytes(key) for key in engine.models[0].chunk_keys(engine.keys(requests[-1]), group=group)]

    return on_tier


def details(cache):
    return cache.status().tiers[1].details


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": [MockGroup(block_shape=(3, 7, 61))]},
        {
            "tp_size": 2,
            "groups": [MockGroup(replicated=True), MockGroup("w", window=9), MockGroup("s", recurrent=True)],
        },
    ],
)
def test_chunks_come_back_and_are_promoted(open_over, on_tier, tier, options):
    on_tier(REQUEST, **options)
    engine = MockEngine(open_over(), **options)
    assert engine.load(MockRequest(range(1, 33))) == 0
    assert engine.load(REQUEST) == 32
    reads = tier.calls("read")
    tier.misbehave(contains="hang", read="hang")
    assert engine.load(REQUEST) == 32
    assert tier.calls("read") == reads


def test_only_what_a_hit_needs_is_read(open_over, on_tier, tier):
    groups = [MockGroup(), MockGroup("s", recurrent=True)]
    on_tier(REQUEST, groups=groups)
    assert MockEngine(open_over(), groups=groups).load(REQUEST, start=16) == 16
    assert len(tier.calls("read")) == 2 + 1


def test_a_backing_tier_alone_gets_a_pool_and_close_finishes_its_writes(tier):
    tier.misbehave(write=0.05)
    with kvplug.Cache({"tiers": [tier.config], "chunk_tokens": 8}) as cache:
        assert [found.name for found in cache.status().tiers] == ["cpu", "mock"]
        MockEngine(cache).save(REQUEST)
    assert len(tier.stored()) == 4


def test_a_hit_may_span_tiers_and_a_later_tier_makes_up_for_damage(open_over, on_tier, tier, tmp_path):
    second = MockTier(tmp_path / "second")
    keys = on_tier(REQUEST, below=[tier, second])
    tier.file(keys[0]).unlink()
    tier.file(keys[1]).write_bytes(b"junk")
    second.file(keys[2]).unlink()
    cache = open_over(below=[tier, second])
    assert MockEngine(cache).load(REQUEST) == 32
    assert sorted(second.calls("read")) == sorted(keys[:2])
    assert [found.name for found in cache.status().tiers] == ["cpu", "mock", "mock-2"]


def test_opaque_keys_reach_the_tiers(open_over, tier):
    writer, reader = MockEngine(first := open_over()), MockEngine(open_over())
    source, destination = (engine.memory[kvplug.Rank()]["kv"] for engine in (writer, reader))
    source[:, :4].random_()
    writer.models[0].put(["a", "c"], range(4)).result()
    first.flush()
    assert reader.models[0].exists(["a", "b", "c"]) == [True, False, True]
    assert reader.models[0].get(["c", "b", "a"], range(6)).result() == [True, False, True]
    assert destination[:, [4, 5, 0, 1]].equal(source[:, :4])


def test_two_lookups_of_a_chunk_cause_one_read_and_pending_is_no_miss(open_over, on_tier, tier):
    keys = on_tier(REQUEST)
    probes = len(tier.calls("contains"))
    engine = MockEngine(open_over())
    tier.misbehave(read="hang")
    futures = [engine.models[0].lookup_async(engine.keys(REQUEST), end=end) for end in (32, 32, 16)]
    wait_until(lambda: len(tier.calls("contains")) == probes + 10 and len(tier.calls("read")) == 4)
    assert not any(future.done() for future in futures)
    assert futures[0].cancel()
    tier.misbehave()
    with futures[1].result() as whole, futures[2].result() as head:
        assert (whole.tokens, head.tokens) == (32, 16)
    assert sorted(tier.calls("read")) == sorted(keys)


def test_cancelling_a_lookup_drops_the_reads_that_have_not_begun(open_over, on_tier, tier):
    on_tier(long := MockRequest(range(8 * 12)))
    cache = open_over(16)
    engine = MockEngine(cache)
    tier.misbehave(read="hang")
    future = engine.models[0].lookup_async(engine.keys(long))
    wait_until(lambda: len(tier.calls("read")) == 4)
    assert future.cancel()
    cache.flush()
    tier.misbehave()
    assert_idle(cache)
    assert len(tier.calls("read")) == 4


def test_at_its_deadline_a_lookup_gives_what_the_pool_has(open_over, on_tier, tier):
    on_tier(REQUEST)
    engine = MockEngine(open_over(lookup_seconds=0.05))
    engine.save(REQUEST, end=8)
    tier.misbehave(read="hang")
    assert engine.load(REQUEST) == 8
    probes = tier.calls("contains")
    with engine.models[0].lookup(engine.keys(MockRequest([5] * 8)), seconds=0) as hit:
        assert hit.tokens == 0
    assert bytes(engine.models[0].chunk_keys(hit.keys)[0]) not in tier.calls("contains") + probes


@pytest.mark.parametrize(
    "damage",
    [
        lambda file, other: file.write_bytes(file.read_bytes()[:-1] + b"?"),
        lambda file, other: file.write_bytes(file.read_bytes()[:-1]),
        lambda file, other: file.write_bytes(b""),
        lambda file, other: file.write_bytes(other.read_bytes()),
    ],
    ids=["changed", "cut", "empty", "swapped"],
)
def test_damage_is_a_counted_miss_and_the_next_store_repairs_it(open_over, on_tier, tier, damage):
    keys = on_tier(REQUEST)
    damage(tier.file(keys[2]), tier.file(keys[3]))
    tier.misbehave(delete="raise")
    cache = open_over()
    engine = MockEngine(cache)
    assert [engine.load(REQUEST), engine.load(REQUEST)] == [16, 16]
    assert (details(cache)["damaged_chunks"], tier.calls("read").count(keys[2])) == (1, 1)
    wait_until(lambda: tier.calls("delete") == [keys[2]])
    engine.save(REQUEST)
    cache.flush()
    assert MockEngine(open_over()).load(REQUEST) == 32


def test_a_damaged_state_falls_back_to_an_earlier_one(open_over, on_tier, tier):
    groups = [MockGroup(), MockGroup("s", recurrent=True)]
    tier.file(on_tier(REQUEST, groups=groups)[3]).write_bytes(b"junk")
    assert MockEngine(open_over(), groups=groups).load(REQUEST) == 24


def test_a_late_read_lands_in_nothing_that_has_a_new_owner(open_over, on_tier, tier):
    on_tier(REQUEST)
    cache = open_over(16, backing={"call_seconds": 1})
    engine = MockEngine(cache)
    tier.misbehave(read="hang")
    assert engine.load(REQUEST) == 0
    wait_until(lambda: details(cache)["stuck_calls"] == 4)
    others = [MockRequest([name] * 32) for name in range(100, 106)]
    for request in [*others, REQUEST]:
        assert engine.save(request) == 32
        cache.flush()
    tier.misbehave()
    wait_until(lambda: details(cache)["stuck_calls"] == 0)
    assert [engine.load(request) for request in [*others[-2:], REQUEST]] == [32] * 3


def test_the_breaker_spares_a_failing_tier_and_tries_again(open_over, on_tier, tier, monkeypatch):
    monkeypatch.setattr("kvplug.core.backing.caller._FIRST_PAUSE_SECONDS", 1.5)
    on_tier(REQUEST)
    cache = open_over()
    engine = MockEngine(cache)
    tier.misbehave(contains="raise")
    assert [engine.load(REQUEST) for _ in range(10)] == [0] * 10
    assert (cache.status().faults, cache.status().tiers[1].healthy) == ({"probing tier 'mock'": 3}, False)
    tier.misbehave()
    wait_until(lambda: engine.load(REQUEST) == 32)
    assert cache.status().tiers[1].healthy


def test_a_tier_that_cannot_write_can_still_be_read(open_over, on_tier, tier):
    on_tier(REQUEST)
    cache = open_over()
    engine = MockEngine(cache)
    tier.misbehave(write="raise")
    for name in range(5):
        engine.save(MockRequest([name + 100] * 8))
        cache.flush()
    assert (details(cache)["dropped_writes"], cache.status().tiers[1].healthy) == (5, False)
    assert engine.load(REQUEST) == 32


def test_under_pressure_writes_are_dropped_and_stores_go_on(open_over, tier):
    cache = open_over(16, backing={"write_queue": 6, "call_seconds": 60})
    engine = MockEngine(cache)
    tier.misbehave(write="hang")
    assert [engine.save(MockRequest([name] * 32)) for name in range(20)] == [32] * 20
    assert details(cache)["waiting_writes"] <= 6
    tier.misbehave()
    cache.flush()
    assert details(cache)["dropped_writes"] + len(tier.stored()) == 80
    assert 0 < len(tier.stored()) == cache.status().tiers[1].stored_chunks <= 10


def test_what_a_tier_has_is_not_written_again(open_over, on_tier, tier):
    on_tier(REQUEST)
    on_tier(MockRequest(range(40)))
    assert len(tier.calls("write")) == 5


def test_tiers_hear_of_stores_and_hits_and_report_their_use(open_over, on_tier, tier):
    keys = on_tier(REQUEST)
    wait_until(lambda: tier.calls("touch") == keys)
    cache = open_over()
    MockEngine(cache).load(REQUEST)
    wait_until(lambda: tier.calls("touch") == keys * 2 and cache.status().tiers[1].chunks == 4)


def test_a_tier_is_given_the_pool_that_its_buffers_lie_in(open_over, tier, monkeypatch):
    seen = {}
    monkeypatch.setattr(MockTier, "register_memory", lambda _, pool: seen.update(pool=pool))
    monkeypatch.setattr(MockTier, "write", lambda _, keys, values: seen.update(value=values[0]) or [True] * len(keys))
    cache = open_over()
    MockEngine(cache).save(REQUEST)
    cache.flush()
    assert seen["value"][1].obj is seen["pool"].obj
    assert (len(seen["pool"]), seen["value"][1].readonly) == (64 * CHUNK, True)


def test_a_tier_is_lent_the_pools_file(open_over, monkeypatch):
    seen = {}
    monkeypatch.setattr(MockTier, "share_pool", lambda _, pool, descriptor: seen.update(pool=pool, file=descriptor))
    MockEngine(open_over()).save(REQUEST)
    assert os.pread(seen["file"], 65 * CHUNK, 0) == seen["pool"] != bytes(64 * CHUNK)


def test_tiers_that_inherit_nothing_and_know_only_the_first_release(install_plugin, tier):
    """Each is registered with its abstract class, and forwards to a real tier."""
    source = f"""
        from pathlib import Path
        from kvplug.builtin.cpu import tier as cpu
        from kvplug.testing import MockTier

        class Wrapper:
            def __init__(self, inner): self.inner = inner
            def touch(self, keys): self.inner.touch(keys)
            def __getattr__(self, name):
                if name in ("default_codec", "share_pool", "memory_descriptor"):
                    raise AttributeError(name)
                return getattr(self.inner, name)

        Pool, Backing = (kind.register(type("Old", (Wrapper,), {{}})) for kind in (kvplug.PoolTier, kvplug.BackingTier))

        @kvplug.hookimpl
        def kvplug_tiers():
            yield kvplug.Provider("oldpool", lambda options: Pool(cpu.CpuTier(options)), cpu.Options, attach=cpu.attach)
            yield kvplug.Provider("old", lambda _: Backing(MockTier(Path({tier.config["path"]!r}))))
    """
    install_plugin("oldpool", source), install_plugin("old", source)
    for pool in "cpu", "oldpool":
        with kvplug.Cache({"tiers": [{"type": pool, "size": "1MiB"}, "old"], "chunk_tokens": 8}) as cache:
            engine = MockEngine(cache, pool)
            engine.save(REQUEST), cache.flush(), cache.clear(tier=pool)
            assert (engine.load(REQUEST), cache.status().faults) == (32, {})


def test_observers_hear_of_writes_to_tiers(open_over, install_plugin):
    module = install_plugin("watch", "seen = []\n@kvplug.hookimpl\ndef kvplug_events(events): seen.extend(events)")
    cache = open_over(plugins=["watch"])
    MockEngine(cache).save(MockRequest(range(8)))
    cache.flush()
    assert [event.tier for event in sys.modules[module].seen if isinstance(event, kvplug.ChunksStored)] == [
        "cpu",
        "mock",
    ]


@pytest.mark.parametrize(
    ("what", "expected"),
    [({}, (0, 0, 0)), ({"model": "a"}, (0, 32, 4)), ({"tier": "cpu"}, (32, 32, 8)), ({"tier": "mock"}, (32, 32, 0))],
)
def test_clear(open_over, tier, what, expected):
    cache = open_over()
    engines = [MockEngine(cache, name) for name in "ab"]
    for engine in engines:
        engine.save(REQUEST)
    cache.flush()
    cache.clear(**what)
    assert cache.status().tiers[0].chunks == {"a": 4, "mock": 8}.get(next(iter(what.values()), None), 0)
    assert (*[engine.load(REQUEST) for engine in engines], len(tier.stored())) == expected


def test_nothing_older_survives_a_clear(open_over, on_tier, tier):
    on_tier(being_read := MockRequest([7] * 8))
    cache = open_over(16)
    engine = MockEngine(cache)
    tier.misbehave(write=0.2, read=0.2)
    engine.save(REQUEST)
    engine.save(queued := MockRequest([9] * 16))
    lookup = engine.models[0].lookup_async(engine.keys(being_read))
    wait_until(lambda: tier.calls("read"))
    cache.clear()
    lookup.result().release()
    assert_idle(cache)
    assert (tier.stored(), cache.status().tiers[0].used_bytes) == (set(), 0)
    assert [engine.load(request) for request in (REQUEST, queued, being_read)] == [0, 0, 0]


def test_a_hit_that_is_held_survives_a_clear(cache):
    engine = MockEngine(cache)
    model = engine.models[0]
    engine.save(REQUEST)
    with model.lookup(engine.keys(REQUEST)) as hit, engine.blocks_for(REQUEST) as blocks:
        cache.clear()
        assert engine.load(REQUEST) == 0
        assert model.get(hit.keys, blocks).result() == [False] * 4
        engine.save(MockRequest([1] * 32))
        assert model.retrieve(hit, blocks).result().tokens == 32
        engine.check(REQUEST, blocks, model.rank, 0, 32)
    assert cache.status().tiers[0].used_bytes == 4 * CHUNK


@pytest.mark.parametrize("fault", ["raise", "hang"])
def test_a_clear_that_fails_says_so(open_over, tier, fault):
    cache = open_over(backing={"call_seconds": 0.02})
    tier.misbehave(clear=fault)
    with pytest.raises(kvplug.UnavailableError, match="may not be clear: mock"):
        cache.clear()


def test_closing_works_with_a_stuck_tier(on_tier, tier):
    on_tier(REQUEST)
    tier.misbehave(write="hang", read="hang", close="hang")
    with kvplug.Cache(
        {"tiers": [tier.config], "chunk_tokens": 8, "drain_seconds": 0.1, "lookup_seconds": 999}
    ) as cache:
        engine = MockEngine(cache)
        engine.save(MockRequest([1] * 8))
        pending = engine.models[0].lookup_async(engine.keys(REQUEST))
    assert pending.result(0).tokens == 0


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("kvplug.testing.tier.MockTier.read", asyncio.CancelledError),
        ("kvplug.builtin.cpu.tier.CpuTier.allocate", MemoryError),
    ],
)
def test_an_odd_failure_of_a_read_leaves_nothing_behind(open_over, on_tier, monkeypatch, target, error):
    on_tier(REQUEST)
    cache = open_over()
    engine = MockEngine(cache)
    with monkeypatch.context() as patch:
        patch.setattr(target, Mock(side_effect=error))
        assert engine.load(REQUEST) == cache.status().tiers[0].used_bytes == 0
    assert engine.load(REQUEST) == 32
