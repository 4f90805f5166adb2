"""RDMA itself has not run. Here the real client uses TCP, behind a wrapper that refuses what RDMA would."""

import json
from pathlib import Path

import pytest

import kvplug
from kvplug.testing import MockEngine, MockRequest
from kvplug_storage_mooncake import options

POOL_BYTES, CHUNK_BYTES, HEADER_BYTES = 2**20, 4096, 4096


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Makes the client process load the wrapper. Gives what that has recorded under a name."""
    (tmp_path / "devices/mlx5_0").mkdir(parents=True)
    monkeypatch.setattr(options, "_RDMA_DEVICES", tmp_path / "devices")
    monkeypatch.syspath_prepend(Path(__file__).parent / "strict_client")
    monkeypatch.setenv("STRICT_CLIENT_LOG", str(log := tmp_path / "log"))
    return lambda name: [rest for first, *rest in map(json.loads, log.read_text().splitlines()) if first == name]


def round_trip(cache):
    engine, request = MockEngine(cache), MockRequest(range(64))
    engine.save(request), cache.flush(), cache.clear(tier="cpu")
    assert (engine.load(request), cache.status().faults) == (64, {})


def test_chunks_move_straight_from_and_to_the_registered_pool(settings, open_cache, calls):
    round_trip(open_cache(settings, protocol="rdma", rdma_devices=["mlx5_0"]))
    assert calls("setup")[-1] == ["rdma", "mlx5_0"]
    assert calls("register")[0] == [POOL_BYTES]
    for direction in "put", "get":
        # The pool was registered first, and each channel's staging memory later.
        pieces = [(is_first, length) for is_first, length in calls(direction)]
        assert pieces == [(False, HEADER_BYTES), (True, CHUNK_BYTES)] * 8


def test_memory_outside_the_pool_passes_through_registered_memory(settings, open_tier, calls):
    tier, value, back = open_tier(settings, protocol="rdma"), bytes(range(256)) * 2**13, bytearray(2**21)
    assert tier.contains([b"key"]) == [False]  # which opens a channel that is too small
    assert tier.write([b"key"], [[memoryview(value)]]) == [True]
    assert (tier.read([b"key"], [[memoryview(back)]]), back == value) == ([2**21], True)
    assert calls("register") == [[2**20], [2**21]]


def test_tcp_offers_no_memory_to_peers(settings, open_cache, calls):
    round_trip(open_cache(settings))
    assert (calls("setup")[-1], calls("register")) == (["tcp", ""], [])


def test_a_pool_that_cannot_be_registered_is_an_error_at_the_start(settings, open_cache, calls, monkeypatch):
    monkeypatch.setenv("STRICT_CLIENT_REFUSES", "1")
    with pytest.raises(kvplug.ConfigError, match=r"RDMA cannot register 1,048,576 bytes.*ulimit -l"):
        open_cache(settings, protocol="rdma", timeout_seconds=20)
