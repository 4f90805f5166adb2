"""Servers, clients and tiers that die, stop or misbehave."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

import kvplug
from kvplug.testing import MockEngine, MockRequest, MockTier, ServerProcess, assert_idle, wait_until

CHUNK = 4096
REQUEST = MockRequest(range(32))


def pools_mapped():
    return Path("/proc/self/maps").read_text().count("kvplug-pool")


def test_clients_miss_while_the_server_is_away_and_recover_by_themselves(start_server):
    server = start_server()
    with kvplug.Cache(server.config) as cache:
        engine = MockEngine(cache, tp_size=2)
        model = engine.models[0]
        engine.save(REQUEST)
        stale = model.lookup(engine.keys(REQUEST))
        server.stop(signal.SIGKILL)
        wait_until(lambda: pools_mapped() == 0)

        assert model.lookup_async(engine.keys(REQUEST)).result(0).tokens == 0
        assert engine.save(REQUEST) == model.retrieve(stale, range(8)).result().tokens == 0
        assert model.exists(["a"]) == model.get(["a"], [0, 1]).result() == [False]
        assert not stale.claim()
        cache.flush()
        with pytest.raises(kvplug.UnavailableError):
            cache.status()
        late = MockEngine(cache, "registered meanwhile")

        server.start()
        wait_until(lambda: engine.save(REQUEST) == 32)
        assert engine.load(REQUEST) == late.save(REQUEST) == 32
        # Its number means another hold to this server.
        fresh = [model.lookup(engine.keys(REQUEST)) for _ in range(3)]
        stale.release()
        assert (cache.status().holds, pools_mapped()) == (len(fresh), 1)


def test_a_restart_under_a_running_copy_is_safe_however_quick(start_server, pause_copies):
    server = start_server()
    with kvplug.Cache(server.config) as cache:
        engine, other = MockEngine(cache), MockRequest([5] * 32)
        model = engine.models[0]
        engine.save(REQUEST)
        gate = pause_copies()
        with engine.blocks_for(REQUEST) as blocks, model.lookup(engine.keys(REQUEST)) as hit:
            load, store = model.retrieve(hit, blocks), model.store(engine.keys(other), range(8))
            wait_until(lambda: cache.status().leases == 2)
            server.stop(signal.SIGKILL)
            server.start()
            with kvplug.Cache(server.config) as witness:
                gate.resume.set()
                assert (load.result().tokens, store.result().tokens) == (32, 0)
                engine.check(REQUEST, blocks, model.rank, 0, 32)
                assert witness.status().tiers[0].chunks == 0
        wait_until(lambda: engine.save(other) == 32)
        assert engine.load(other) == 32


def test_a_stopped_server_costs_one_deadline_and_its_late_answer_is_released(start_server):
    server = start_server(hold_seconds=999, lookup_seconds=0)
    with kvplug.Cache(server.config) as cache:
        engine = MockEngine(cache)
        model, keys = engine.models[0], engine.keys(REQUEST)
        engine.save(REQUEST)
        server.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
        cancelled = model.lookup_async(keys)
        assert cancelled.cancel()
        assert model.lookup(keys).tokens == 0
        assert model.lookup_async(keys).result(0).tokens == 0
        retrieve = model.get(keys, range(8))
        threading.Timer(0.1, server.process.send_signal, [signal.SIGCONT]).start()
        assert retrieve.result() == [True] * 4, "a transfer was given up for a hiccup"
        wait_until(lambda: engine.load(REQUEST) == 32)
        assert_idle(cache)
        assert cache.status().counters.hit_tokens >= 3 * 32, "the two late answers were hits"


DOOMED_CLIENT = """
import os, sys, time, kvplug
from kvplug.core import calls
cache = kvplug.Cache({"server": sys.argv[1]})
model = cache.register("m", revision="", kv=kvplug.Layout(block_size=8, block_bytes=64, dtype="", arrangement=""))
link, owner, keys = cache._runtime.service.connection(), model._session.owner.number, model.keys(range(16))
link.call(calls.Commit(owner, link.call(calls.Reserve(owner, calls.Span(keys.digests, {"kv": [0, 1]}))).ticket))
held, claimed = model.lookup(keys), model.lookup(keys)
claimed.claim()
link.call(calls.Reserve(owner, calls.Span(model.keys([9] * 8).digests, {"kv": [0]})))
waiting = model.lookup_async(model.keys(range(24)), seconds=999)
cache.status()
if os.fork():
    print(flush=True)
sys.stdin.read()
os._exit(0)
"""


def test_a_killed_clients_holds_and_leases_end_though_its_child_lives_on(start_server, tier):
    server = start_server(below=[tier], hold_seconds=999, backing={"call_seconds": 999})
    tier.misbehave(contains="hang")
    command = [sys.executable, "-c", DOOMED_CLIENT, server.address]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client,
        kvplug.Cache(server.config) as cache,
    ):
        client.stdout.readline()
        status = cache.status()
        assert (status.holds, status.leases, status.clients, status.tiers[0].used_bytes) == (1, 3, 2, 3 * CHUNK)
        client.kill()
        wait_until(lambda: cache.status().clients == 1)
        status = cache.status()
        assert (status.holds, status.leases, status.models, status.tiers[0].used_bytes) == (0, 0, [], 2 * CHUNK)


def test_no_one_keeps_the_pool_of_a_server_that_crashed(start_server):
    server = start_server()
    with kvplug.Cache(server.config) as cache:
        MockEngine(cache).save(REQUEST)
        server.stop(signal.SIGKILL)

        def descriptors():
            return [path for path in Path("/proc/self/fd").iterdir() if "kvplug-pool" in os.path.realpath(path)]

        wait_until(lambda: not pools_mapped() and not descriptors())


def test_a_lookups_callback_cannot_wedge_the_link(start_server, tier):
    tier.misbehave(contains="hang")
    with kvplug.Cache(start_server(below=[tier]).config) as cache:
        engine, errors, called = MockEngine(cache), [], threading.Event()

        def callback(_):
            for action in (
                cache.status,
                cache.close,
                engine.close,
                lambda: engine.load(REQUEST),
                lambda: MockEngine(cache),
            ):
                with pytest.raises(kvplug.InputError, match="callback") as error:
                    action()
                errors.append(error)
            called.set()

        engine.models[0].lookup_async(engine.keys(REQUEST)).add_done_callback(callback)
        tier.misbehave()
        assert called.wait(10)
        assert engine.save(REQUEST) == 32


def test_clients_beyond_the_limit_on_open_files_are_turned_away(tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('s')}/a"
    command = [
        "prlimit",
        "--nofile=48",
        sys.executable,
        "-m",
        "kvplug.cli",
        "serve",
        "--address",
        address,
        "--size",
        "1Mi",
    ]
    with subprocess.Popen(command) as server, ExitStack() as cleanup:
        cleanup.callback(server.kill)
        caches = [cleanup.enter_context(kvplug.Cache({"server": address})) for _ in range(12)]
        with pytest.raises(kvplug.UnavailableError, match="too many clients"):
            kvplug.Cache({"server": address, "connect_seconds": 0})
        assert caches[0].status().clients == 12


class TestTiers:
    """One server serves all these cases, as it must outlive all their faults."""

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, tmp_path_factory):
        tier = MockTier(tmp_path_factory.mktemp("tier"))
        tiers = [{"type": "cpu", "size": 32 * CHUNK}, tier.config]
        config = {"tiers": tiers, "chunk_tokens": 8, "lookup_seconds": 5, "backing": {"call_seconds": 0.3}}
        with ServerProcess(config) as server, kvplug.Cache(server.config) as cache:
            yield cache, tier

    def from_tier(self, cache, engine, request):
        engine.save(request)
        cache.flush()
        cache.clear(tier="cpu")
        return engine.load(request)

    @pytest.mark.parametrize(
        ("method", "fault"),
        [
            *[
                (method, fault)
                for method in ("contains", "read", "write")
                for fault in ("raise", "hang", "lie", "nonsense")
            ],
            *[(method, fault) for method in ("delete", "touch", "usage") for fault in ("raise", "hang")],
            ("usage", "lie"),
        ],
    )
    def test_requests_finish_a_counter_rises_and_hits_return(self, rig, method, fault):
        cache, tier = rig
        engine, request = MockEngine(cache, f"{method} {fault}"), MockRequest(range(16))
        # Only damage makes the service delete.
        tier.misbehave(**{method: fault}, **({"read": "lie"} if method == "delete" else {}))

        def counted():
            status = cache.status()
            tending = sum(status.faults.get(f"{doing} tier 'mock'", 0) for doing in ("tending", "polling"))
            others = sum(status.faults.values()) - tending + status.tiers[1].details["vanished_chunks"]
            return tending if method in ("delete", "touch", "usage") else others

        before = counted()
        wait_until(lambda: self.from_tier(cache, engine, request) in (0, 16) and counted() > before)
        tier.misbehave()
        wait_until(lambda: self.from_tier(cache, engine, request) == 16 and cache.status().tiers[1].healthy)
        assert_idle(cache)

    def test_many_hits_far_larger_than_the_pool_all_end(self, rig):
        cache, _ = rig
        engine, requests = MockEngine(cache, "long"), [MockRequest([name] * 8 * 120) for name in range(4)]
        with kvplug.Cache({"tiers": [rig[1].config], "chunk_tokens": 8}) as roomy:
            for request in requests:
                MockEngine(roomy, "long").save(request)
        futures = [engine.models[0].lookup_async(engine.keys(request)) for request in requests * 8]
        hits = [future.result() for future in futures]
        assert 0 < max(hit.tokens for hit in hits) <= 8 * 32
        for hit, request in zip(hits, requests * 8, strict=True):
            with hit, engine.blocks_for(request) as blocks:
                assert engine.models[0].retrieve(hit, blocks).result().tokens == hit.tokens
                engine.check(request, blocks, kvplug.Rank(), 0, hit.end)
        assert_idle(cache)
        assert engine.load(requests[0]) == 8 * 32
