"""Through caches and servers."""

import subprocess
import sys

import pytest
from damage import check_damaged_values_miss_and_are_repaired

import kvplug
from kvplug.testing import MockEngine, MockRequest, ServerProcess

REQUEST = MockRequest(range(64))


def test_two_servers_share_a_prefix_and_a_restart_loses_nothing(settings, cleanup):
    config = {"tiers": [{"type": "cpu", "size": "1MiB"}, settings], "chunk_tokens": 8, "lookup_seconds": 20}
    one, other = (cleanup.enter_context(ServerProcess(config)) for _ in range(2))
    here, there = (cleanup.enter_context(kvplug.Cache(server.config)) for server in (one, other))
    writer, reader = MockEngine(here, tp_size=2), MockEngine(there, tp_size=2)
    assert (reader.load(REQUEST), writer.save(REQUEST), here.flush()) == (0, 64, None)
    assert one.stop() == 0
    assert (reader.load(REQUEST), there.status().tiers[1].details["read_chunks"]) == (64, 16)
    assert not there.status().faults

    command = [sys.executable, "-m", "kvplug.cli", "doctor", "--config", other.config_file]
    assert "a chunk was written, read, verified" in subprocess.run(command, capture_output=True, text=True).stdout
    there.clear()
    assert reader.load(REQUEST) == 0


@pytest.mark.parametrize("codec", [{}, {"codec": "lz4"}], ids=["default", "lz4"])
def test_a_damaged_value_is_a_miss_and_is_repaired(settings, open_cache, open_tier, codec):
    cache, tier = open_cache(settings, **codec), open_tier(settings)
    engine = MockEngine(cache)
    engine.save(REQUEST), cache.flush(), cache.clear(tier="cpu")
    check_damaged_values_miss_and_are_repaired(cache, engine, tier, REQUEST)
