"""One tenant among three is erased from every kind of tier at once."""

import time
from contextlib import closing

import pytest
import stores

import kvplug
from kvplug.testing import MockEngine, MockRequest, wait_until

REQUESTS = [MockRequest(range(64), f"secret of {name}") for name in ("alice", "bob", "carol")]
NAMES = ["disk", "valkey", "s3", "mooncake"]


@pytest.fixture(scope="module")
def servers():
    with closing(stores.Valkey()) as valkey, closing(stores.SeaweedS3()) as s3:
        yield valkey, s3


@pytest.fixture
def tiers(servers, settings, tmp_path, monkeypatch):
    for name, value in stores.AWS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("KEY", "5a" * 32)
    shared = [server.config(prefix=settings["prefix"]) for server in servers]
    return [{"type": "disk", "path": str(tmp_path), "size": "64MiB"}, *shared, settings]


def open_cache(tiers, **config):
    return kvplug.Cache(
        {"tiers": [{"type": "cpu", "size": "4MiB"}, *tiers], "chunk_tokens": 8, "lookup_seconds": 30, **config}
    )


def engines(cache):
    return [MockEngine(cache, name, tp_size=2) for name in ("first", "second")]


@pytest.mark.parametrize("extra", [{}, {"encryption_key_env": "KEY"}], ids=["plain", "encrypted"])
def test_erasing_after_a_restart(tiers, servers, extra):
    tiers = [tier | extra for tier in tiers]
    with open_cache(tiers) as cache:
        assert {engine.save(request) for engine in engines(cache) for request in REQUESTS} == {64}
        cache.flush()
    assert "secret" not in str(servers[0].run("keys", "*"))
    with open_cache(tiers) as cache:
        assert {engine.load(request) for engine in engines(cache) for request in REQUESTS} == {64}
        before = sum(count.bytes for count in cache.list_chunks().counts)
        assert cache.clear(tenant=REQUESTS[0].salt).tiers == [kvplug.TierCleared(it, 32) for it in ["cpu", *NAMES]]
        assert sum(count.bytes for count in cache.list_chunks().counts) == before * 2 // 3
    for tier in tiers:
        with open_cache([tier]) as cache:
            assert [engine.load(request) for engine in engines(cache) for request in REQUESTS] == [0, 64, 64] * 2


def test_expired_chunks_are_deleted_after_a_restart(tiers, monkeypatch):
    with open_cache(tiers) as cache:
        engine = MockEngine(cache)
        engine.save(REQUESTS[0]), cache.flush()
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 200)
        engine.save(REQUESTS[1]), cache.flush()
    with open_cache(tiers, max_age_seconds=150) as cache:
        wait_until(lambda: [tier.expired_chunks for tier in cache.status().tiers[1:]] == [8] * 4)
        left = {(count.tier, count.tenant, count.chunks) for count in cache.list_chunks().counts}
    assert left == {(name, kvplug.tenant_label(REQUESTS[1].salt), 8) for name in NAMES}
