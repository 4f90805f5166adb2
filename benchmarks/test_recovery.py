"""How long starting, and recovering from kill -9, take. Each figure is the worst of its rounds."""

import signal
import subprocess
import sys

import pytest
from targets import check

import kvplug
from kvplug.testing import MockEngine, MockRequest, ServerProcess, wait_until

REQUEST = MockRequest(range(256))
HOLDER = """
import sys, kvplug
cache = kvplug.Cache({"server": sys.argv[1]})
model = cache.register("mock", revision="1", kv=kvplug.Layout(block_size=8, block_bytes=8, dtype="", arrangement=""))
span = kvplug.core.calls.Span([bytes(32)], {"kv": [0]})
cache._runtime.service.connection().call(kvplug.core.calls.Reserve(model._session.owner.number, span))
sys.stdin.read()
"""


@pytest.fixture
def worst(benchmark):
    def worst(work, setup, at_most):
        benchmark.pedantic(work, setup=setup, rounds=5)
        check("seconds", benchmark.stats.stats.max, at_most=at_most)

    return worst


@pytest.mark.parametrize("size", ["64MiB", "16GiB"])
def test_from_start_to_first_answer(worst, size):
    with ServerProcess({"tiers": [{"type": "cpu", "size": size}]}) as server:

        def start():
            server.start()
            with kvplug.Cache(server.config) as cache:
                cache.status()

        worst(start, setup=lambda: server.stop(signal.SIGKILL) and None, at_most=1)


def test_from_killing_and_restarting_the_server_to_a_hit(worst):
    with ServerProcess() as server, kvplug.Cache(server.config) as cache:
        engine = MockEngine(cache)

        def restart():
            server.stop(signal.SIGKILL)
            server.start()
            wait_until(lambda: engine.save(REQUEST) and engine.load(REQUEST))

        worst(restart, setup=None, at_most=2)


def test_from_killing_a_client_to_the_end_of_its_lease(worst):
    with ServerProcess() as server, kvplug.Cache(server.config) as cache:
        clients = []

        def hold():
            clients.append(subprocess.Popen([sys.executable, "-c", HOLDER, server.address], stdin=subprocess.PIPE))
            wait_until(lambda: cache.status().leases)

        def kill():
            with clients.pop() as client:
                client.kill()
                wait_until(lambda: not cache.status().leases)

        worst(kill, setup=hold, at_most=1)
