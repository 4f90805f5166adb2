"""A server's log, its reloads, and how commands find it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import stores
import zmq
from typer.testing import CliRunner

import kvplug
from kvplug.cli import app
from kvplug.config import Choice
from kvplug.connector import inline_config
from kvplug.plugins import Plugins
from kvplug.server import protocol
from kvplug.server.private import _config_reloader, private_address, start_private_server
from kvplug.server.running import running_servers
from kvplug.server.summary import place_of_tier
from kvplug.testing import MockEngine, MockRequest, wait_until

REQUEST = MockRequest(range(32), salt="acme")
LAYOUT = kvplug.Layout(block_size=8, block_bytes=64, dtype="", arrangement="")
POOL = {"type": "cpu", "size": "4MiB"}


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    """The TMPDIR, so that no other server is found. pytest's own folders are too long for it."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        monkeypatch.setenv("TMPDIR", name)
        monkeypatch.setattr(tempfile, "tempdir", name)
        yield Path(name)


@pytest.fixture
def closing(folder):
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(folder, closing):
    def start(*flags, before=()):
        log = Path(tempfile.mkstemp(dir=folder)[1])
        with log.open("w") as file:
            process = subprocess.Popen([*before, sys.executable, "-m", "kvplug.cli", "serve", *flags], stderr=file)
        closing.enter_context(process)
        closing.callback(process.kill)
        process.log = log.read_text
        wait_until(lambda: "serving at" in process.log() or process.poll() is not None)
        return process

    return start


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)])


def as_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def write(folder, **config):
    (file := folder / "kvplug.json").write_text(json.dumps({"chunk_tokens": 8, "tiers": [POOL], **config}))
    return file


def disk(folder):
    return {"type": "disk", "path": str(folder / "chunks"), "size": "8MiB"}


def test_the_log_says_what_runs_and_who_comes_and_goes(serve, folder):
    port = stores.free_port()
    file = write(folder, server="s", tiers=[POOL, disk(folder)], plugins=[{"type": "metrics", "port": port}])
    server = serve("--config", file)
    with kvplug.Cache(file) as cache:
        for tp in range(2):
            cache.register("a\x1b[2J\nb", revision="r1", kv=LAYOUT, rank=kvplug.Rank(tp=tp, tp_size=2), instance="i")
    wait_until(lambda: "has gone" in server.log())
    started, came, left = lines = server.log().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\S+ kvplug: INFO: ", line) for line in lines)
    for fact in kvplug.__version__, f"ipc://{folder}/s;", "4194304 bytes", f"disk at {folder}/chunks", f":{port}":
        assert fact in started
    for line in came, left:
        assert all(fact in line for fact in (r"'a\x1b[2J\nb'", "'r1'", f"process {os.getpid()}"))


def test_a_tiers_place_has_no_secret():
    choice = Choice("valkey", {"url": ["redis://me:hunter@2@db:6379/0", "redis://db2?password=hunter2"]})
    assert place_of_tier(choice, Plugins()) == "redis://***@db:6379/0 redis://db2?***"


def test_flags_win_over_variables_and_the_address_has_a_default(serve, folder, monkeypatch):
    monkeypatch.setenv("KVPLUG_SIZE", "8MiB")
    server = serve("--size", "2MiB", "--log-format", "json")
    monkeypatch.delenv("KVPLUG_SIZE")
    started = [json.loads(line) for line in server.log().splitlines()][-1]
    address = f"ipc://{folder}/kvplug-{os.getuid()}/cache.sock"
    assert (started["level"], started["pool_bytes"], started["address"]) == ("info", 2 * 1024**2, address)
    assert "--confirm" in str(run("clear").exception)
    monkeypatch.setenv("KVPLUG_SIZE", "64GiB")  # which names no cache
    assert (as_json("status")["address"], as_json("clear", "--model", "mock")["reached_pool"], as_json("ls")["ok"]) == (
        address,
        True,
        True,
    )
    server.kill()
    server.wait()
    assert "no server of this user" in as_json("status", "--wait", 0)["error"]
    assert not list(folder.glob("*/*.server"))


def test_sighup_takes_a_good_file_and_keeps_the_pool(serve, folder):
    def reload(news):
        server.send_signal(signal.SIGHUP)
        wait_until(lambda: news in server.log())

    server = serve("--config", file := write(folder, server="s"))
    with kvplug.Cache(file) as cache:
        (engine := MockEngine(cache)).save(REQUEST)
        write(folder, server="s", tiers=[POOL, "dsk"], log_format="json")
        reload("ERROR: the config was not reloaded")
        wait_until(lambda: cache.status().faults == {"reloading the config": 1})

        write(folder, server="s", tiers=[POOL, disk(folder)], log_format="json", log_level="warning", eviction="reuse")
        reload("until the server is restarted: eviction")
        assert json.loads(server.log().splitlines()[-1])["level"] == "warning"
        assert ('"event": "reloaded"' in server.log(), '"level": "info"' in server.log()) == (True, False)
        assert ([tier.name for tier in cache.status().tiers], engine.load(REQUEST)) == (["cpu", "disk"], 32)
    socket_check = next(check for check in as_json("doctor", "--config", file)["checks"] if check["check"] == "socket")
    assert socket_check["detail"].endswith("other settings for eviction")


def test_private_servers_are_found_reloaded_and_erased(folder, closing):
    file = write(folder)
    caches = [closing.enter_context(kvplug.Cache(file, private_server=name)) for name in "ab"]
    caches.append(closing.enter_context(kvplug.Cache({"size": "2MiB", "chunk_tokens": 8}, private_server="other")))
    write(folder, tiers=[POOL, disk(folder)])
    for server in running_servers():
        os.kill(server.process, signal.SIGHUP)
    wait_until(lambda: [len(cache.status().tiers) for cache in caches] == [2, 2, 1])
    engines = [MockEngine(cache) for cache in caches]
    for cache, engine in zip(caches, engines, strict=True):
        assert engine.save(REQUEST) == 32
        cache.flush()

    addresses = [server["address"] for server in as_json("status")["servers"]]
    for result in run("status"), run("doctor"), run("clear"), run("ls"):
        assert all(address in f"{result.stdout}{result.exception}" for address in addresses)
    assert (len(addresses), "--address" in str(run("clear").exception)) == (3, True)
    assert f"at {folder}/chunks" in run("doctor", "--config", file).stdout
    assert run("doctor", "--address", addresses[0]).stdout.count("socket:") == 1

    def chunks(rows):
        return {row["tier"]: row["chunks"] for row in rows}

    erase = "clear", "--config", file, "--tenant", "acme"
    assert chunks(as_json("ls", "--config", file, "--by", "tier")["rows"]) == {"cpu": 8, "disk": 4}
    assert chunks(as_json(*erase, "--dry-run")["tiers"]) == {"cpu": 8, "disk": 4}
    assert chunks(as_json(*erase)["tiers"]) == {"cpu": 8, "disk": 4}
    assert [engine.load(REQUEST) for engine in engines] == [0, 0, 32]


def test_a_command_does_not_end_a_private_server_that_waits_for_its_engine():
    config = kvplug.load_config({"size": "1MiB"})
    start_private_server(config, private_address("engine", config), 0)
    (server,) = running_servers()
    assert [as_json("status")["ok"] for _ in range(3)] == [True] * 3
    with kvplug.Cache(config, private_server="engine"):
        assert running_servers() == [server]
    wait_until(lambda: not running_servers())


def test_an_erasure_that_misses_a_server_fails(serve, folder):
    server = serve("--config", file := write(folder, tiers=[POOL, disk(folder)]))
    server.send_signal(signal.SIGSTOP)
    result = as_json("clear", "--config", file)
    assert (result["ok"], "cache.sock" in result["error"], result["tiers"][0]["tier"]) == (False, True, "disk")


def test_a_client_that_cannot_be_served_shows(serve, folder):
    server = serve("--config", file := write(folder, server="s"))
    kvplug.Cache(file).close()
    with socket.socket(socket.AF_UNIX) as first_release:  # it reads the greeting, finds another version, and leaves
        first_release.connect(f"{folder}/s.fd")
        assert first_release.recv(65536)[1] == protocol.PROTOCOL_VERSION
    wait_until(lambda: re.search(f"process {os.getpid()} cannot be served.*first release", server.log()))
    assert as_json("status")["refused_clients"] == 1


def test_a_server_makes_its_removed_files_again(serve, folder):
    server = serve("--size", "1MiB")
    shutil.rmtree(folder / f"kvplug-{os.getuid()}")
    wait_until(lambda: "made them again" in server.log())
    with zmq.Context() as context, context.socket(zmq.REQ) as probe:
        probe.linger, probe.rcvtimeo = 0, 30_000
        probe.connect(as_json("status", "--wait", 30)["address"])
        probe.send(protocol.encode([2, 1, ["ping"]]))
        assert probe.recv() == protocol.encode_reply(1, None)


def test_a_displaced_server_leaves_its_successors_files(serve, folder):
    flags = "--address", f"{folder}/run/s", "--size", "1MiB"
    (first := serve(*flags)).send_signal(signal.SIGSTOP)
    shutil.rmtree(folder / "run")
    serve(*flags)
    first.send_signal(signal.SIGCONT)
    wait_until(lambda: "no new client can reach it" in first.log())
    first.terminate()
    assert (first.wait(), as_json("status")["ok"]) == (0, True)


@pytest.mark.parametrize("limit", [12, 20, 28, 32])
def test_a_low_limit_on_open_files_never_aborts_the_server(serve, folder, closing, limit):
    server = serve("--address", f"{folder}/s", "--size", "1MiB", before=["prlimit", f"--nofile={limit}"])
    if limit < 28:
        assert (server.wait(), "ulimit -n" in server.log()) == (1, True)
        return
    for _ in range(limit):
        closing.enter_context(socket.socket(socket.AF_UNIX)).connect(f"{folder}/s.fd")
    wait_until(lambda: "turned away" in server.log())
    server.terminate()
    assert server.wait() == 0


def test_help_is_short_to_ask_for_and_shows_switches_bare():
    for command in [], ["status"], ["config"]:
        result = run(*command, "-h")
        assert (result.exit_code, "--help" in result.stdout, "<bool>" in result.stdout) == (0, True, False)


def test_a_private_server_keeps_an_inline_size_when_its_file_gets_a_tier(folder):
    (file := folder / "inline.json").write_text("{}")
    load_again = _config_reloader(inline_config({"config": str(file), "size": "32MiB"}))
    file.write_text(json.dumps({"tiers": [disk(folder)]}))
    assert load_again().tiers == [{"type": "cpu", "size": "32MiB"}, disk(folder)]
