"""vLLM's ZMQ publisher feeds NVIDIA Dynamo's standalone indexer, which `engines/dynamo.sh` installs."""

import json
import os
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from stores import free_port
from vllm.config import KVEventsConfig
from vllm_process import prompt, transfer
from vllm_standin import BLOCK, StandIn

from kvplug.testing import MockEngine, MockGroup, MockRequest, MockTier, ServerProcess, wait_until

PYTHON = Path(os.environ["KVPLUG_ENGINES"], "dynamo/venv/bin/python")
pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="run engines/dynamo.sh first")


class Indexer:
    """It follows one engine at a time."""

    def __init__(self):
        self._port, self._events_port, self._replay_port = free_port(), free_port(), free_port()
        self._process = subprocess.Popen([PYTHON, "-m", "dynamo.indexer", "--port", str(self._port)])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def engine_settings(self):
        endpoints = {"endpoint": f"tcp://*:{self._events_port}", "replay_endpoint": f"tcp://*:{self._replay_port}"}
        return KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", **endpoints)

    def register(self):
        def is_up():
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{self._port}/health", timeout=10):
                return True

        wait_until(is_up)
        events, replay = (f"tcp://127.0.0.1:{port}" for port in (self._events_port, self._replay_port))
        self._post("register", instance_id=1, endpoint=events, replay_endpoint=replay, block_size=BLOCK)

    def unregister(self):
        self._post("unregister", instance_id=1)

    def reach(self, tokens):
        """The tokens matched on the GPU, then with the CPU's blocks too, then with the disk's too."""
        match = self._post("query", token_ids=tokens)["instances"].get("1", {})
        return tuple(match.get(tier, 0) for tier in ("gpu", "cpu", "disk"))

    def _post(self, path, **fields):
        body, headers = json.dumps({"model_name": "llama", **fields}).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}/{path}", body, headers)
        with urllib.request.urlopen(request, timeout=10) as reply:
            return json.load(reply)


@pytest.fixture
def indexer(closing):
    return closing(Indexer())


@pytest.fixture
def server(closing, tmp_path):
    return closing(ServerProcess({"tiers": [{"type": "cpu", "size": "1MiB"}, MockTier(tmp_path).config]}))


def start(server, indexer, **more):
    settings = transfer({**server.config, "chunk_tokens": 32})
    return StandIn(settings, kv_events_config=indexer.engine_settings(), **more)


def expect(indexer, engine, tokens, reach):
    def stepped():
        engine.scheduler.connector._scheduler._announcer.linger()
        engine.step()
        return indexer.reach(tokens) == reach

    with suppress(AssertionError):
        wait_until(stepped)
    assert indexer.reach(tokens) == reach


def wait_for_subscription(indexer, engine):
    """A new subscriber misses the first events, and asks for them only when a later one arrives.

    These requests are too short for a chunk, so only vLLM announces them.
    """
    asked = []

    def is_heard():
        asked.append(prompt(BLOCK + 1, seed=100 + len(asked)))
        engine.add(asked[-1], 1)
        engine.run()
        return any(indexer.reach(each)[0] for each in asked[-5:])

    wait_until(is_heard)


@pytest.mark.parametrize("more", [{}, {"drafts": True}, {"window": 64}], ids=str)
def test_it_learns_after_a_restart_and_forgets_what_leaves_a_tier(indexer, server, cache, more):
    tokens = prompt(100)
    with start(server, indexer, **more) as engine:
        indexer.register()
        wait_for_subscription(indexer, engine)
        engine.add(tokens)
        engine.run()
        expect(indexer, engine, tokens, (96, 96, 96))
        assert engine.scheduler.reset_prefix_cache()  # which tells the indexer to forget every tier
        expect(indexer, engine, tokens, (0, 96, 96))
        cache.flush()

    # Otherwise it would take the new engine's sequence numbers for old ones.
    indexer.unregister()
    with start(server, indexer, **more) as engine:
        indexer.register()
        wait_for_subscription(indexer, engine)
        expect(indexer, engine, tokens, (0, 96, 96))

        other_model = MockEngine(cache, groups=[MockGroup(block_shape=(2, 4, 16))], chunk_tokens=4, blocks=256)
        other_model.save(MockRequest(range(1024)))  # which fills the pool
        expect(indexer, engine, tokens, (0, 0, 96))
        cache.clear(tier="mock")
        expect(indexer, engine, tokens, (0, 0, 0))


def test_a_neighbours_chunks_continue_a_prefix_that_is_on_the_gpu(indexer, server, cache, closing):
    tokens, engine = prompt(200), closing(start(server, indexer))
    indexer.register()
    wait_for_subscription(indexer, engine)
    engine.add(tokens[:50], 1)
    engine.run()
    unheard = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    closing(StandIn(transfer({**server.config, "chunk_tokens": 32}), kv_events_config=unheard)).ask(tokens)
    expect(indexer, engine, tokens, (48, 192, 192))
    cache.flush()
    cache.clear(tier="cpu")
    expect(indexer, engine, tokens, (48, 48, 192))
