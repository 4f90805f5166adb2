"""A running service takes new backing tiers and limits, and keeps its pool."""

import threading
import time
import weakref
from contextlib import ExitStack

import pytest

import kvplug
from kvplug.core.backing import scratch
from kvplug.plugins import Plugins
from kvplug.reloading import Reloader
from kvplug.testing import MockEngine, MockRequest, MockTier, assert_idle, wait_until
from kvplug_storage_disk import DiskTier

FIRST, SECOND = MockRequest(range(64), "alice"), MockRequest(range(1, 65))
POOL = {"type": "cpu", "size": "256KiB"}


@pytest.fixture
def running():
    with ExitStack() as cleanup:

        def running(*tiers):
            cache = cleanup.enter_context(kvplug.Cache({"tiers": [POOL, *tiers], "chunk_tokens": 8}))
            reloader = Reloader(cache.config, Plugins(), cache._runtime.service.service, cleanup)
            cleanup.callback(assert_idle, cache)

            def reload(*tiers, **config):
                return reloader.apply(kvplug.load_config({"tiers": [POOL, *tiers], "chunk_tokens": 8, **config}))

            return cache, MockEngine(cache), reload

        yield running


def test_a_tier_comes_and_goes_and_the_pool_stays(running, tier):
    cache, engine, reload = running()
    engine.save(FIRST)
    assert reload(tier.config) == (["tiers"], [])
    assert reload(tier.config) == ([], [])
    tier.misbehave(write=0.05)
    engine.save(SECOND)
    assert reload() == (["tiers"], [])
    assert len(tier.stored()) == 8  # its queued writes were finished
    assert [engine.load(it) for it in (FIRST, SECOND, MockRequest(range(2, 66)))] == [64, 64, 0]
    assert ([it.name for it in cache.status().tiers], cache.status().faults) == (["cpu"], {})


@pytest.mark.parametrize("wrong", [{"type": "disk", "path": "/proc/none", "size": "1GiB"}, {"type": "dsik"}])
def test_a_tier_that_does_not_start_changes_nothing(running, tier, tmp_path, monkeypatch, wrong):
    closed = []
    monkeypatch.setattr(MockTier, "close", lambda self: closed.append(self._path.name))
    cache, engine, reload = running(tier.config)
    with pytest.raises(kvplug.ConfigError):
        reload(tier.config, MockTier(tmp_path / "other").config, wrong, max_age_seconds=0.001)
    engine.save(FIRST), cache.flush(), cache.clear(tier="cpu")
    assert (engine.load(FIRST), closed) == (64, ["other"] if "path" in wrong else [])


def test_limits_apply_to_the_chunks_that_are_there(running, tier, monkeypatch):
    cache, engine, reload = running(tier.config)
    engine.save(FIRST), cache.flush()
    assert reload(tier.config, tenant_share=0.5, max_age_seconds=1000).changed == ["max_age_seconds", "tenant_share"]
    for first in range(20):
        engine.save(MockRequest(range(first, first + 64))), cache.flush()
    assert cache.status().tiers[0].largest_tenants[kvplug.tenant_label("alice")] == 8 * 4096
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 1001)
    assert engine.load(FIRST) == 0
    wait_until(lambda: not cache.status().tiers[0].used_bytes)


def test_what_cannot_change_is_named(running, tmp_path):
    cache, _, reload = running()
    gds = {"type": "gds", "path": str(tmp_path), "size": "1MiB"}
    result = reload(tiers=[{"type": "cpu", "size": "1MiB"}, gds], eviction="reuse", retain_share=0.1)
    assert result == (["retain_share"], ["eviction", "tiers", "the pool"])
    assert [it.capacity_bytes for it in cache.status().tiers] == [256 * 1024]


def test_requests_go_on_through_reloads_also_when_the_old_tier_hangs(running, tier, tmp_path):
    _, engine, reload = running(tier.config)
    other, stop, hits = MockTier(tmp_path / "other"), threading.Event(), []

    def serve():
        while not stop.is_set():
            request = MockRequest(range(first := len(hits) % 12, first + 64))
            hits.append(engine.load(request))
            engine.save(request)

    (thread := threading.Thread(target=serve)).start()
    for turn in range(8):
        tier.misbehave(**{"write": "hang"} if turn == 4 else {})
        limits = {"threads": 1 + turn % 3, "call_seconds": 0.3}
        reload(*[tier.config, other.config][: turn % 3], backing=limits, drain_seconds=0.1)
        before = len(hits)
        wait_until(lambda before=before: len(hits) > before + 12)
    assert thread.is_alive()
    stop.set(), thread.join()
    assert 64 in hits


def test_a_write_that_hangs_from_before_a_reload_fails_an_erasure(running, tier):
    cache, engine, reload = running()
    reload(tier.config, backing={"call_seconds": 0.2})
    tier.misbehave(write="hang")
    engine.save(FIRST)
    wait_until(lambda: tier.calls("write"))
    reload(tier.config, drain_seconds=0)
    with pytest.raises(kvplug.ClearError, match="a write hangs"):
        cache.clear(tenant="alice")
    tier.misbehave()
    wait_until(lambda: not cache.status().tiers[0].held_bytes)
    assert (cache.clear(tenant="alice").tiers[1].chunks > 0, tier.stored()) == (True, set())


def test_a_smaller_disk_is_not_started_by_a_reload_that_fails(running, tmp_path, monkeypatch):
    disk, sizes, start = {"type": "disk", "path": str(tmp_path), "size": "64MiB"}, [], DiskTier.__init__
    _, _, reload = running(disk)
    monkeypatch.setattr(DiskTier, "__init__", lambda self, options: sizes.append(options.size) or start(self, options))
    with pytest.raises(kvplug.ConfigError):
        reload(disk | {"size": "1MiB"}, disk | {"path": "/proc/none"})
    assert sizes == [64 * 2**20]


def test_a_replaced_tier_frees_its_scratch_buffers_at_once(running, tmp_path, monkeypatch):
    buffers, new_pages = weakref.WeakSet(), scratch.new_pages

    def noting(*arguments, **options):
        buffers.add((pages := new_pages(*arguments, **options)).obj)
        return pages

    monkeypatch.setattr(scratch, "new_pages", noting)
    disk = {"type": "disk", "path": str(tmp_path), "size": "16MiB"}
    cache, engine, reload = running(disk)
    engine.save(FIRST)
    cache.flush()
    assert buffers
    reload({**disk, "codec": "none"})
    wait_until(lambda: not buffers)


def test_a_replaced_tier_empties_its_tables_without_a_garbage_collection(running, tmp_path):
    disk = {"type": "disk", "path": str(tmp_path), "size": "16MiB"}
    cache, engine, reload = running(disk)
    reload(disk, max_age_seconds=600, tenant_share=0.005)
    engine.save(FIRST)
    cache.flush()
    (old,) = cache._runtime.service.service.state.backing.in_use.tiers
    scanner = old.plugin._space.scanner
    scanner.scan_if_small(), scanner.scan_if_small()  # the first finds out which tenants are large
    old._sweeper.add([(b"soon", time.time() - 590)])

    def tables():
        return [old.plugin._uses._recent, scanner.victims, scanner.shares._victims, old._sweeper._names_by_slot]

    wait_until(lambda: all(tables()))
    reload({**disk, "codec": "none"})
    wait_until(lambda: not any(tables()))
