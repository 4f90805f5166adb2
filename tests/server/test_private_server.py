"""The server that an engine of several processes starts for itself."""

import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import kvplug
from kvplug.connector import warn_if_pool_is_small
from kvplug.testing import MockEngine, MockRequest, wait_until

REQUEST = MockRequest(range(32))
CONFIG = {"tiers": [{"type": "cpu", "size": "1MiB"}], "chunk_tokens": 8}
RANK = f"""
import sys, kvplug
cache = kvplug.Cache({CONFIG}, private_server="engine")
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path_factory, monkeypatch):
    base = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(base))
    monkeypatch.setattr("tempfile.tempdir", None)
    return base / f"kvplug-{os.getuid()}"


def server_of(cache):
    credentials = cache._runtime.service.connection().socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("3i", credentials)[0]


def has_ended(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_ranks_that_start_together_share_one_which_goes_when_they_are_killed(folder):
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)
    ]
    for rank in ranks:
        rank.stdout.readline()
    with kvplug.Cache(CONFIG, private_server="engine") as cache:
        server = server_of(cache)
        assert cache.status().clients == 4
        MockEngine(cache).save(REQUEST)
    for rank in ranks:
        with rank, kvplug.Cache(CONFIG, private_server="engine") as cache:
            assert MockEngine(cache).load(REQUEST) == 32
            rank.kill()
    wait_until(lambda: has_ended(server))
    assert os.listdir(folder) == []


def test_engines_get_their_own_and_one_that_dies_is_replaced():
    with kvplug.Cache(CONFIG, private_server="a") as cache, kvplug.Cache(CONFIG, private_server="b") as other:
        engine = MockEngine(cache)
        engine.save(REQUEST)
        assert MockEngine(other).load(REQUEST) == 0
        os.kill(first := server_of(cache), signal.SIGKILL)
        wait_until(lambda: has_ended(first))
        wait_until(lambda: engine.save(REQUEST) == engine.load(REQUEST) == 32)


def test_it_finishes_its_writes_and_resolves_paths_as_its_starter_would(tmp_path, tier):
    (tmp_path / "kv.yaml").write_text("{chunk_tokens: 8, tiers: [{type: cpu, size: 1Mi}, {type: mock, path: tier}]}")
    tier.misbehave(write="hang")
    with kvplug.Cache(tmp_path / "kv.yaml", private_server="engine") as cache:
        server = server_of(cache)
        MockEngine(cache).save(REQUEST)
    tier.misbehave()
    wait_until(lambda: has_ended(server))
    assert len(tier.stored()) == 4


def test_its_errors_reach_the_engine():
    with pytest.raises(kvplug.ConfigError, match=r"tiers\[0\]: unknown key 'sise'"):
        kvplug.Cache({"tiers": [{"type": "cpu", "sise": 1}]}, private_server="engine")


def test_a_start_that_hangs_is_given_up(install_plugin, monkeypatch):
    install_plugin("stuck", "import time; time.sleep(999)")
    monkeypatch.setattr("kvplug.server.private._MIN_START_SECONDS", 0.2)
    with pytest.raises(kvplug.UnavailableError, match="did not start"):
        kvplug.Cache({"tiers": ["stuck"], "connect_seconds": 0}, private_server="engine")


def test_a_folder_that_others_can_enter_is_refused(folder):
    folder.mkdir()
    folder.chmod(0o755)
    with pytest.raises(kvplug.ConfigError, match="not private"):
        kvplug.Cache(CONFIG, private_server="engine")


def test_a_configured_server_comes_first(start_server):
    server = start_server()
    with kvplug.Cache(server.config, private_server="engine") as cache:
        assert server_of(cache) == server.process.pid


@pytest.mark.parametrize(
    ("engine", "free", "size", "expected"),
    [(3, 100, None, 6), (30, 16, None, 4), (0.25, 100, None, 1), (30, 2, None, 1), (3, 100, "512MiB", 0.5)],
)
def test_its_pool_is_sized_for_the_engine_unless_the_config_sizes_it(monkeypatch, caplog, engine, free, size, expected):
    """All in GiB."""
    monkeypatch.setattr("kvplug.server.private.free_memory", lambda: free * 2**30)
    config = {"tiers": [{"type": "cpu", "prefault": False, **({"size": size} if size else {})}]}
    with kvplug.Cache(config, private_server="engine", engine_kv_bytes=int(engine * 2**30)) as cache:
        # Another pipeline stage may have another estimate.
        with kvplug.Cache(config, private_server="engine", engine_kv_bytes=1) as other:
            assert other.status().tiers[0].capacity_bytes == expected * 2**30
        warn_if_pool_is_small(cache, int(engine * 2**30))
    assert len(caplog.records) == (f'"size": "{2 * engine}GiB"' in caplog.text) == (expected < engine)


def test_an_embedded_pool_keeps_its_default():
    with kvplug.Cache({"tiers": [{"type": "cpu", "prefault": False}]}, engine_kv_bytes=2**32) as cache:
        assert cache.status().tiers[0].capacity_bytes == 2**30


def test_whichever_rank_replaces_it_the_pool_keeps_its_size():
    config = {"tiers": [{"type": "cpu", "prefault": False}]}
    with kvplug.Cache(config, private_server="engine", engine_kv_bytes=2**30 // 2 + 2**20) as first:
        other = kvplug.Cache(config, private_server="engine")
        expected = first.status().tiers[0].capacity_bytes
    with other:
        engine = MockEngine(other, chunk_tokens=8)
        os.kill(dead := server_of(other), signal.SIGKILL)
        wait_until(lambda: has_ended(dead) and engine.save(REQUEST))
        assert other.status().tiers[0].capacity_bytes == expected == 2**30 + 2**21
