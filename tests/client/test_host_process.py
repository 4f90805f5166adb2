"""Ctrl-C, a fork or a lack of descriptors never aborts or hangs the engine, disables its client or leaks the pool."""

import json
import subprocess
import sys
import textwrap
import threading
from concurrent import futures

import pytest
import torch

import kvplug
from kvplug.client.interrupts import SafeFuture
from kvplug.testing import MockEngine, MockRequest, wait_until

PRELUDE = """
import json, os, random, resource, signal, sys, time, kvplug
from kvplug.testing import assert_idle
config = json.loads(sys.argv[1])
"""


def run(source, config):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source), json.dumps(config)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.fixture(params=["embedded", "server"])
def config(request, start_server):
    if request.param == "server":
        return start_server().config
    return {"tiers": [{"type": "cpu", "size": "4MiB"}], "chunk_tokens": 8}


def test_after_ctrl_c_at_any_moment_the_cache_still_hits_and_closes(config):
    source = """
        import torch
        kv = kvplug.PagedKV([torch.ones(4, 64)], block_size=8)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        chance = random.Random(0)
        with kvplug.Cache(config) as cache:
            for trial in range(40):
                with cache.register("m", revision="", kv=kv) as model:
                    for _ in range(10):
                        try:
                            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0001, 0.002))
                            for _ in range(1000):  # Python drops an interrupt that lands in a destructor
                                model.store(keys := model.keys(range(16)), [0, 1]).result()
                                model.lookup_async(keys).cancel()
                                with model.lookup(keys) as hit:
                                    model.retrieve(hit, [2, 3]).result()
                                cache.flush()
                        except KeyboardInterrupt:
                            pass
                    model.store(keys := model.keys(range(16)), [0, 1]).result()
                    assert model.lookup(keys, seconds=30).tokens == 16
            assert_idle(cache)
    """
    run(source, config)


def test_a_forked_child_keeps_nothing_of_the_pool_and_leaves_its_parent_working(config):
    source = """
        import torch
        def pool_references():
            links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
            return sum("kvplug-pool" in line for line in [*links, *open("/proc/self/maps")])
        cache = kvplug.Cache(config)
        model = cache.register("m", revision="", kv=kvplug.PagedKV([torch.ones(4, 64)], block_size=8))
        model.store(keys := model.keys(range(16)), [0, 1]).result()
        hit = model.lookup(keys)
        if not (child := os.fork()):
            hit.release()
            cache.close()
            sys.exit(pool_references())
        assert os.waitpid(child, 0)[1] == 0
        assert pool_references() >= 2 and hit.claim() and model.retrieve(hit, [2, 3]).result().tokens == 16
    """
    run(source, config)


def test_a_cache_that_is_closed_by_a_destructor_lets_python_exit(config):
    source = """
        class Engine:
            def __del__(self):
                self.cache.close()
        engine = Engine()
        engine.cache = kvplug.Cache(config)
        engine.cache.status()
    """
    run(source, config)


def test_a_cancel_runs_callbacks_on_the_callers_thread():
    future, threads = SafeFuture(), []
    future.add_done_callback(lambda _: threads.append(threading.current_thread()))
    assert future.cancel()
    assert threads == [threading.current_thread()]


def test_connecting_with_too_few_descriptors_is_an_error_and_later_works(start_server):
    source = """
        kvplug.Cache(config).close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        taken = []
        while not taken or taken[-1] < 63:
            taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(12):
            try:
                kvplug.Cache(config).close()
                print("opened")
            except kvplug.KVPlugError:
                print("refused")
            os.close(taken.pop())
    """
    outcomes = run(source, start_server().config).split()
    assert (outcomes[0], outcomes[-1]) == ("refused", "opened")


def test_a_refused_registration_is_tried_again_and_a_new_servers_hold_time_is_adopted(start_server):
    server, request = start_server(), MockRequest(range(32))
    with kvplug.Cache(server.config) as cache, kvplug.Cache(server.config) as rival:
        engine = MockEngine(cache)
        access, session = cache._runtime.service, engine.models[0]._session
        access.connection().call(kvplug.core.calls.Unregister(session.owner.number))
        access._unconfirmed.add(session.owner.number)
        wait_until(lambda: rival.status().models)
        assert engine.save(request) == 32
        server.stop()
        server.config_file.write_text(server.config_file.read_text().replace("{", '{"hold_seconds": 7, ', 1))
        server.start()
        wait_until(lambda: cache.config.hold_seconds == 7, 30)


@pytest.mark.parametrize("blocks", [range(10**12), iter(range(10**12))], ids=["range", "iterator"])
def test_an_endless_block_list_is_not_expanded(cache, blocks):
    model = cache.register("m", revision="", kv=kvplug.PagedKV([torch.ones(4, 64)], block_size=8))
    with pytest.raises(kvplug.InputError, match="block id 4 at position 4"):
        model.store(model.keys(range(8)), blocks)


def test_a_safe_future_behaves_as_a_plain_one():
    future, cancelled, failed, seen = SafeFuture(), SafeFuture(), SafeFuture(), []
    future.add_done_callback(seen.append)
    with pytest.raises(futures.TimeoutError):
        future.result(0.001)
    threading.Timer(0.01, future.set_result, [5]).start()
    assert futures.wait([future]).done == {future}
    assert (future.done(), future.result(), future.cancel()) == (True, 5, False)
    wait_until(lambda: seen == [future])
    assert (cancelled.cancel(), cancelled.cancel(), cancelled.cancelled(), cancelled.done()) == (True,) * 4
    with pytest.raises(futures.CancelledError):
        cancelled.result()
    failed.set_exception(KeyError())
    with pytest.raises(KeyError):
        failed.result()
