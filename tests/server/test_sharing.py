"""Several processes, one pool."""

import grp
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kvplug
from kvplug.testing import MockEngine, MockGroup, MockRequest, assert_idle, wait_until

REQUEST = MockRequest(range(32))


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "kvplug.cli", *map(str, arguments)], capture_output=True, text=True)


def test_kv_outlives_its_engine_and_the_server_has_no_torch_or_cuda(start_server, tier):
    server = start_server(below=[tier])
    options = {"name": "a\ud800", "tp_size": 2, "groups": [MockGroup(replicated=True), MockGroup("w", window=9)]}
    with kvplug.Cache(server.config) as first:
        assert MockEngine(first, **options).save(REQUEST) == 32
    with kvplug.Cache(server.config_file) as second:
        assert MockEngine(second, **options).load(REQUEST, start=4) == 28
        assert MockEngine(second, **{**options, "name": "a\ud801"}).load(REQUEST) == 0
        assert_idle(second)
        assert (second.status().clients, second.status().faults) == (1, {})
    libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "kvplug-pool" in libraries
    assert "libtorch" not in libraries
    assert "libcuda" not in libraries
    assert "kvplug-pool" not in Path("/proc/self/maps").read_text()


def test_threads_of_two_clients_in_a_small_pool_over_a_tier(start_server, tier):
    server = start_server(size=16 * 4096, below=[tier])
    with kvplug.Cache(server.config) as one, kvplug.Cache(server.config) as two:
        engines = [MockEngine(one), MockEngine(two)]

        def serve(seed):
            loaded = 0
            for turn in range(40):
                request = MockRequest([(seed + turn) % 7] * 8 + [turn % 3] * 16)
                loaded += engines[seed % 2].load(request)
                engines[seed % 2].save(request)
            return loaded

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(serve, range(4)))
        assert_idle(one)
        assert one.status().faults == two.status().faults == {}


def test_the_servers_errors_reach_the_caller(start_server):
    server = start_server()
    with kvplug.Cache(server.config) as one, kvplug.Cache(server.config) as two:
        MockEngine(one, tp_size=2)
        with pytest.raises(kvplug.LayoutError, match="dtype|arrangement|block_bytes"):  # noqa: RUF043
            MockEngine(two, tp_size=2, groups=[MockGroup(layers=3)])
        with pytest.raises(kvplug.ConfigError, match="holds 4 MiB"):
            MockEngine(two, chunk_tokens=2**20)
        assert [model.references for model in two.status().models] == [2]


def test_the_server_decides_and_a_client_that_disagrees_is_told(start_server, caplog):
    server = start_server(hasher="blake3", lookup_seconds=7)
    with kvplug.Cache(server.config_file), kvplug.Cache(server.config) as silent:
        assert (silent.config.hasher, silent.config.chunk_tokens, silent.config.lookup_seconds) == ("blake3", 8, 7)
    assert not caplog.text
    with kvplug.Cache({**server.config, "hasher": "sha256", "tiers": ["cpu"], "chunk_tokens": 16}) as other:
        assert (other.config.hasher, other.config.chunk_tokens) == ("blake3", 16)
    assert "decides hasher, tiers" in caplog.text


def test_each_side_starts_only_its_own_plugins(start_server, install_plugin, monkeypatch, tmp_path):
    source = f"""
        import os
        class Plugin:
            def __init__(self): open({str(tmp_path)!r} + "/HOOK-%d" % os.getpid(), "w").close()
            @kvplug.hookimpl
            def kvplug_HOOK(self): pass
    """
    for hook in ("events", "store"):
        install_plugin(hook, source.replace("HOOK", hook), "Plugin")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    server = start_server(plugins=["events", "store"])
    with kvplug.Cache(server.config_file):
        assert {path.name for path in tmp_path.glob("*-*")} == {f"events-{server.process.pid}", f"store-{os.getpid()}"}


def test_the_sockets_are_private_unless_a_group_is_named(start_server):
    group = grp.getgrgid(1 if os.geteuid() == 0 else os.getgid())
    for server, mode, owner in (
        (start_server(), 0o600, os.getgid()),
        (start_server(server_group=group.gr_name), 0o660, group.gr_gid),
    ):
        with kvplug.Cache(server.config):
            found = [(server.folder / name).stat() for name in ("cache.sock", "cache.sock.fd")]
        assert [(stat.S_IMODE(each.st_mode), each.st_gid) for each in found] == [(mode, owner)] * 2


def test_a_second_server_is_refused_and_harms_nothing(start_server):
    server = start_server()
    with kvplug.Cache(server.config) as cache:
        MockEngine(cache).save(REQUEST)
    second = command("serve", "--address", server.address, "--size", "1MiB")
    assert (second.returncode, "already running" in second.stderr) == (1, True)
    with kvplug.Cache(server.config) as cache:
        assert MockEngine(cache).load(REQUEST) == 32


def test_what_is_not_ours_at_the_address_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text("mine")
    assert "not a socket" in command("serve", "--address", "notes").stderr
    assert Path("notes").read_text() == "mine"
    with socket.socket(socket.AF_UNIX) as other:
        other.bind("other")
        other.listen()
        assert "another program" in command("serve", "--address", "other").stderr
    assert sorted(os.listdir()) == ["notes", "other"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--log-level", "loud"], "log_level"),
        (["--address", "tcp://127.0.0.1:5555"], "not an address like"),
        (["--address", "x" * 200], "too long"),
        (["--address", "a", "--size", "900TiB"], "900 TiB exceeds the memory limit of"),
        (["--address", "a", "--size", "big"], "not a size"),
    ],
)
def test_a_wrong_start_is_one_clear_error(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = command("serve", *arguments)
    assert (result.returncode, len(result.stderr.splitlines()), os.listdir()) == (1, 1, [])
    assert message in result.stderr


def test_no_server_is_an_error_at_the_start(tmp_path):
    with pytest.raises(kvplug.UnavailableError, match="kvplug serve"):
        kvplug.Cache({"server": f"ipc://{tmp_path}/a", "connect_seconds": 0.1})


def test_status_and_clear(start_server, tier):
    server = start_server(below=[tier])
    with kvplug.Cache(server.config) as cache:
        engines = [MockEngine(cache, name) for name in ("[/a]", "b")]
        for engine in engines:
            engine.load(REQUEST)
            engine.save(REQUEST)
            engine.load(REQUEST)
        cache.flush()
        status = json.loads(command("status", "--config", server.config_file, "--json").stdout)
        assert (status["ok"], status["clients"], status["hit_rate"]) == (True, 1, 0.5)
        assert [(tier["name"], tier["stored_chunks"]) for tier in status["tiers"]] == [("cpu", 8), ("mock", 8)]
        table = command("status", "--address", server.address).stdout
        assert all(text in table for text in ("[/a]", "32 KiB", "Hit rate: 50.0%", "Clients: 1"))

        wrong = command("clear", "--address", server.address, "--tier", "mok", "--json")
        assert (wrong.returncode, json.loads(wrong.stdout)["ok"], "nearest is 'mock'" in wrong.stderr) == (
            1,
            False,
            True,
        )
        cleared = command("clear", "--address", server.address, "--model", "b", "--json")
        assert json.loads(cleared.stdout)["pool_chunks_removed"] == 4
        assert [engine.load(REQUEST) for engine in engines] == [32, 0]
        assert "4 chunks" in command("clear", "--address", server.address).stdout
        assert (engines[0].load(REQUEST), tier.stored()) == (0, set())

    server.process.send_signal(signal.SIGSTOP)
    assert command("status", "--address", server.address, "--wait", 0).returncode == 1
    server.stop(signal.SIGKILL)
    assert json.loads(command("status", "--address", server.address, "--wait", 0, "--json").stdout)["ok"] is False


def test_a_store_in_flight_does_not_survive_a_clear(start_server, pause_copies):
    server = start_server()
    with kvplug.Cache(server.config) as cache, kvplug.Cache(server.config) as operator:
        engine, gate = MockEngine(cache), pause_copies()
        future = engine.models[0].store(engine.keys(REQUEST), range(8))
        assert gate.reached.wait(10)
        operator.clear()
        gate.resume.set()
        assert future.result().tokens == engine.load(REQUEST) == cache.status().tiers[0].used_bytes == 0
        assert engine.save(REQUEST) == engine.load(REQUEST) == 32


def test_sigterm_finishes_the_writes_which_no_clear_may_miss_and_leaves_no_file(start_server, tier):
    server = start_server(below=[tier], drain_seconds=99, backing={"call_seconds": 99})
    tier.misbehave(write="hang")
    with kvplug.Cache(server.config) as cache:
        MockEngine(cache).save(REQUEST)
        server.process.terminate()
        wait_until(lambda: not (server.folder / "cache.sock.lock").exists())
    draining = server.process
    server.start()
    with kvplug.Cache(server.config) as cache:
        with pytest.raises(kvplug.UnavailableError, match="previous server"):
            cache.clear()
        tier.misbehave()
        assert (draining.wait(), len(tier.stored())) == (0, 4)
        cache.clear()
    assert (server.stop(), os.listdir(server.folder), tier.stored()) == (0, ["kvplug.json"], set())


def test_sigterm_ends_the_server_even_with_a_stuck_tier_and_a_stuck_thread(
    start_server, tier, install_plugin, tmp_path, monkeypatch
):
    source = """
        from threading import Event, Thread
        @kvplug.hookimpl
        def kvplug_events(): Thread(target=Event().wait, daemon=False).start()
    """
    install_plugin("stuck", source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    server = start_server(plugins=["stuck"], below=[tier], drain_seconds=0.2, backing={"call_seconds": 999})
    tier.misbehave(write="hang", close="hang")
    with kvplug.Cache(server.config) as cache:
        MockEngine(cache).save(REQUEST)
        assert server.stop() == 0
