"""What workers do themselves, and what the tier says about the way that it takes."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import kvplug
from kvplug.connector import Scheduler
from kvplug.testing import MockEngine, MockGroup, MockRequest, MockTier, ServerProcess, assert_idle, wait_until
from kvplug_storage_gds import GdsTier, probe

REQUEST = MockRequest(range(32))
first_only = pytest.mark.parametrize("disk", ["first"], indirect=True)
REAL = "KVPLUG_TEST_CUFILE" in os.environ


def test_workers_read_past_the_pool_through_a_server(disk):
    groups = [MockGroup(), MockGroup("window", window=10, block_size=2, block_shape=(1, 3, 37))]
    with ServerProcess(disk.config()) as server, kvplug.Cache(server.config) as cache:
        engine = MockEngine(cache, groups=groups, tp_size=2)
        assert engine.save(REQUEST) == 32
        cache.flush(), cache.clear(tier="cpu")
        assert engine.load(REQUEST) == 32
        pool, gds = cache.status().tiers
        assert (pool.chunks, gds.stored_chunks, gds.details["read_chunks"]) == (0, 16, 12)
        assert disk.moves == REAL * (12 + 16 * disk.is_first)
        assert gds.way.startswith(
            "cuFile's compatibility mode, since" if REAL else "plain file I/O, since the KV is on cpu"
        )
        status = [sys.executable, "-m", "kvplug.cli", "status", "--address", server.address]
        assert f"Tier gds: {gds.way[:12]}" in subprocess.check_output(status, text=True)
        assert_idle(cache)


def test_a_hit_may_lie_in_three_tiers_and_be_larger_than_the_pool(disk, tmp_path):
    below, long = MockTier(tmp_path / "below"), MockRequest(range(400))
    pool = {"type": "cpu", "size": "64KiB"}
    with kvplug.Cache({"tiers": [below.config], "chunk_tokens": 8}) as cache:
        MockEngine(cache).save(long)
    disk.save(MockRequest(range(360)))
    with kvplug.Cache({"tiers": [pool, disk.config()["tiers"][-1], below.config], "chunk_tokens": 8}) as cache:
        engine = MockEngine(cache)
        engine.save(MockRequest(range(16)))
        assert (engine.load(long), len(below.calls("read")), cache.status().tiers[0].chunks) == (400, 5, 7)
        assert_idle(cache)


def test_an_engine_that_cannot_be_told_of_a_failed_load_is_offered_only_what_is_in_the_pool(disk):
    disk.save(REQUEST)
    disk.files()[2].write_bytes(b"damaged")
    engine = MockEngine(cache := disk.open())
    scheduler = Scheduler(engine.models[0], wait_seconds=10)
    scheduler.begin(1, engine.keys(REQUEST), 33)
    assert (scheduler.match(1, 0), cache.status().tiers[0].held_bytes) == (16, 2 * 4096)


def test_a_waiting_request_keeps_its_partial_hit(disk):
    disk.save(REQUEST)
    engine = MockEngine(disk.open())
    scheduler = Scheduler(engine.models[0])
    scheduler.begin(1, engine.keys(MockRequest(range(64))), 64)
    for _ in range(2):
        assert wait_until(lambda: (tokens := scheduler.match(1, 0)) is not None and [tokens]) == [32]
        time.sleep(0.3)


def test_opaque_keys(disk):
    model = MockEngine(cache := disk.open()).models[0]
    assert model.put(["a", "b"], range(4)).result() == [True, True]
    cache.flush(), cache.clear(tier="cpu")
    assert model.exists(["b", "c"]) == model.get(["b", "c"], range(4)).result() == [True, False]


@pytest.fixture
def gate(monkeypatch):
    """Stops workers' reads and writes."""
    reached, resume = threading.Event(), threading.Event()

    def close():
        for name in "read_staged", "write_staged":
            real = getattr(GdsTier, name)
            monkeypatch.setattr(GdsTier, name, lambda *a, real=real: (reached.set(), resume.wait(), real(*a))[-1])

    yield close, reached, resume
    resume.set()


@first_only
def test_a_clear_waits_for_a_workers_write(disk, gate):
    close, reached, resume = gate
    engine = MockEngine(cache := disk.open())
    close()
    with ThreadPoolExecutor() as threads:
        threads.submit(engine.save, REQUEST)
        reached.wait()
        cleared = cache._runtime.service.submit(kvplug.core.calls.Clear())
        time.sleep(0.1)
        assert not cleared.done()
        resume.set(), cleared.result()
    assert disk.files() == []


@first_only
def test_a_disk_that_hangs_ties_up_few_threads_and_is_used_again(disk, gate):
    close, _, resume = gate
    disk.save(REQUEST)
    with kvplug.Cache({**disk.config(), "backing": {"call_seconds": 0.2}}) as cache:
        engine = MockEngine(cache)
        close()
        assert (engine.load(REQUEST), cache.status().tiers[1].healthy) == (0, False)
        assert [engine.save(MockRequest([n] * 32)) for n in range(4)] == [0] * 4
        assert sum(thread.name == "kvplug gds" for thread in threading.enumerate()) <= 8
        with pytest.raises(kvplug.UnavailableError, match="may not be clear"):
            cache.clear(model="another")
        resume.set()
        wait_until(lambda: engine.load(REQUEST) == 32)
        assert_idle(cache)


@first_only
def test_a_slow_disk_loses_writes_and_ranks_write_what_they_share_once(disk, monkeypatch):
    write = GdsTier.write_staged
    monkeypatch.setattr(GdsTier, "write_staged", lambda *arguments: (time.sleep(0.1), write(*arguments))[1])
    with ServerProcess(disk.config()) as server, ExitStack() as stack, ThreadPoolExecutor() as threads:
        caches = [stack.enter_context(kvplug.Cache(server.config)) for _ in range(3)]
        ranks = [
            MockEngine(cache, groups=[MockGroup(replicated=True)], ranks=[kvplug.Rank(tp=tp, tp_size=3)])
            for tp, cache in enumerate(caches)
        ]
        assert max(threads.map(lambda rank: rank.save(REQUEST), ranks)) == 32
        assert caches[0].status().tiers[1].stored_chunks == 4
    with kvplug.Cache({**disk.config(), "backing": {"call_seconds": 0.5}}) as cache:
        assert MockEngine(cache).save(MockRequest(range(800))) < 800
        assert cache.status().tiers[1].details["dropped_writes"]


@pytest.mark.parametrize("disk", ["below cpu"], indirect=True)
def test_a_hit_in_the_pool_does_not_wait_for_the_disk(disk, gate):
    close, reached, resume = gate
    disk.save(REQUEST)
    engine = MockEngine(disk.open())
    engine.save(pooled := MockRequest([1] * 8))
    close()
    with ThreadPoolExecutor() as thread:
        slow = thread.submit(engine.load, REQUEST)
        reached.wait()
        assert (engine.load(pooled), slow.done()) == (8, False)
        resume.set()
    assert slow.result() == 32


@first_only
def test_a_full_or_read_only_disk_makes_short_stores_and_recovers(small_disk, disk):
    (filler := disk.path / "filler").write_bytes(bytes(256 * 1024))
    with disk.open() as cache:
        engine = MockEngine(cache)
        assert (engine.save(REQUEST), bool(cache.faults)) == (0, True)
        filler.unlink()
        wait_until(lambda: engine.save(REQUEST) == 32)
        small_disk("ro")
        assert (engine.save(MockRequest([1] * 8)), engine.load(REQUEST)) == (0, 32)
        small_disk("rw")
        for number in range(12):
            wait_until(lambda: engine.save(MockRequest([number] * 32)) == 32)  # noqa: B023
        assert "since in cuFile" not in cache.status().tiers[1].way


WORKER = """
import itertools, json, sys, kvplug
from kvplug.testing import MockEngine, MockRequest, wait_until
engine = MockEngine(cache := kvplug.Cache(json.loads(sys.argv[1])))
wait_until(lambda: engine.save(MockRequest([0] * 8)) and "being tried" not in cache.status().tiers[1].way)
for number in itertools.count():
    print(engine.save(MockRequest([number] * 400)), flush=True)
"""


@first_only
def test_a_worker_that_is_killed_while_it_writes_leaves_only_whole_chunks(disk):
    with ServerProcess(disk.config("64MiB")) as server, kvplug.Cache(server.config) as cache:
        with subprocess.Popen(
            [sys.executable, "-c", WORKER, json.dumps(server.config)], stdout=subprocess.PIPE
        ) as worker:
            assert [worker.stdout.readline() for _ in range(2)] == [b"400\n"] * 2
            wait_until(lambda: list(disk.path.rglob("*.partial")))
            time.sleep(random.Random(0).random() / 100)
            worker.kill()
        assert_idle(cache)
        engine = MockEngine(cache)
        assert [engine.load(MockRequest([number] * 400)) for number in range(4)][:2] == [400, 400]
        assert not cache.status().faults
    disk.open("64MiB")
    wait_until(lambda: not list(disk.path.rglob("*.partial")))


@pytest.fixture
def config(tmp_path):
    return lambda **options: {
        "tiers": [{"type": "gds", "path": str(tmp_path), "size": "4MiB", **options}],
        "chunk_tokens": 8,
    }


def settled_way(config):
    with kvplug.Cache(config) as cache:
        engine = MockEngine(cache)
        assert engine.save(REQUEST) == engine.load(REQUEST) == 32
        wait_until(lambda: engine.load(REQUEST) == 32 and "being tried" not in cache.status().tiers[1].way)
        return cache.status().tiers[1].way


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("def driver_open():\n while True: pass", "libcufile did not answer within 1 s"),
        ("import os\ndef driver_open(): os.abort()", "libcufile ended with status -6"),
        ("raise ImportError('no such package')", "no such package"),
    ],
    ids=["spins", "crashes", "missing"],
)
def test_a_library_that_is_of_no_use_is_named_and_done_without(config, tmp_path, monkeypatch, library, reason):
    (folder := tmp_path / "site/cuda/bindings").mkdir(parents=True)
    (folder / "__init__.py").touch(), (folder.parent / "__init__.py").touch()
    (folder / "cufile.py").write_text(f"BoolConfigParameter = None\ncuFileError = AttributeError\n{library}")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])
    way = settled_way(config(cufile="always", probe_seconds=1 if "within" in reason else 20))
    assert (way.startswith("plain file I/O, since"), reason in way) == (True, True), way


@pytest.mark.skipif(not REAL, reason="make test-cufile runs it")
def test_the_real_library_with_no_driver(config, tmp_path, monkeypatch):
    assert settled_way(config(cufile="always")).startswith("cuFile's compatibility mode, since without it opening")
    monkeypatch.setenv("CUFILE_FORCE_COMPAT_MODE", "true")
    assert "is forced" in probe.try_cufile(tmp_path, strict=True, seconds=30)
    if not Path("/proc/modules").exists():
        monkeypatch.delenv("LD_PRELOAD")
        assert probe.try_cufile(tmp_path, strict=False, seconds=3) == "libcufile did not answer within 3 s"


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
def test_require_direct_refuses_every_other_way(config, monkeypatch):
    with pytest.raises(kvplug.ConfigError, match="no NVIDIA driver"):
        kvplug.Cache(config(require_direct=True))
    monkeypatch.setattr("ctypes.CDLL", lambda _: None)
    monkeypatch.setattr("kvplug_storage_gds.tier.find_spec", bool)
    for cufile, reason in ("auto", "not on a GPU"), ("always", "opening libcufile failed"):
        with (
            kvplug.Cache(config(require_direct=True, cufile=cufile)) as cache,
            pytest.raises(kvplug.ConfigError, match=reason),
        ):
            MockEngine(cache)


def test_settings_that_cannot_work(config):
    (gds,) = config()["tiers"]
    for tiers, message in [
        ([{**gds, "codec": "lz4"}], "can only be 'none'"),
        ([gds, {**gds, "type": "disk"}], "put a `cpu` tier first"),
        ([{"type": "cpu", "size": "1MiB"}, gds, gds], "only one tier"),
        ([{**gds, "require_direct": True, "cufile": "never"}], "never to use"),
    ]:
        with pytest.raises(kvplug.ConfigError, match=message):
            kvplug.Cache({"tiers": tiers})


def test_it_leaves_the_floor_of_free_space(small_disk, disk):
    requests = [MockRequest([number] * 32) for number in range(8)]
    disk.save(*requests, min_free="128KiB")
    assert shutil.disk_usage(disk.path).free >= 128 * 1024
    assert disk.load(requests[0], requests[-1]) == [0, 32]
