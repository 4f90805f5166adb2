"""Lookups through a real server. A lookup touches only keys, so chunks are as small as they can be."""

import hashlib
import itertools
import random
import re
import statistics
import subprocess
import sys
import time
from array import array
from contextlib import ExitStack
from pathlib import Path

import pytest
import stores
import torch
import zmq
from targets import check

import kvplug
from kvplug.connector import Scheduler
from kvplug.testing import MockEngine, MockRequest, MockTier, ServerProcess, wait_until

ECHO = """
import sys, zmq
socket = zmq.Context().socket(zmq.REP)
socket.bind(sys.argv[1])
while True:
    socket.send(socket.recv())
"""


def prompt(tokens):
    return random.Random(0).choices(range(128_000), k=tokens)


@pytest.fixture
def engine():
    """Starts a server, and registers an engine's ranks with it."""
    with ExitStack() as cleanup:

        def engine(entries, ranks, **config):
            server = cleanup.enter_context(
                ServerProcess({"tiers": [{"type": "cpu", "size": entries * 4096}], **config})
            )
            cache = cleanup.enter_context(kvplug.Cache(server.config))
            kv = kvplug.PagedKV([torch.zeros(512, 1)], block_size=256)
            models = [
                cache.register("m", revision="", kv=kv, rank=kvplug.Rank(tp=tp, tp_size=ranks)) for tp in range(ranks)
            ]
            wait_until(lambda: cache.status().tiers[0].details["faulted_in_bytes"] == entries * 4096, 120)
            return server, cache, models

        yield engine


def store(models, keys):
    for future in [model.store(keys, range(512)) for model in models]:
        assert future.result().tokens == keys.tokens


@pytest.mark.parametrize("watched", [False, True], ids=["plain", "with metrics and reuse"])
def test_32k_tokens(against_floor, engine, watched):
    more = {"eviction": "reuse", "plugins": [{"type": "metrics", "port": stores.free_port()}]} if watched else {}
    server, cache, (model,) = engine(1024, ranks=1, **more)
    tokens, hits = prompt(32768), []
    store([model], model.keys(tokens))
    address = f"ipc://{server.folder}/echo"
    with (
        subprocess.Popen([sys.executable, "-c", ECHO, address]) as echo,
        zmq.Context() as context,
        context.socket(zmq.REQ) as socket,
    ):
        socket.connect(address)

        def floor():
            packed, digests = array("I", tokens).tobytes(), [bytes(32)]
            for at in range(0, len(packed), 1024):
                digests.append(hashlib.sha256(digests[-1] + packed[at : at + 1024]).digest())
            socket.send(b"".join(digests))
            socket.recv()

        def settle():
            """So that neither side is timed while the server works on the release."""
            while hits:
                assert hits[-1].tokens == len(tokens)
                hits.pop().release()
            cache.status()

        try:
            work = lambda: hits.append(model.lookup(model.keys(tokens)))  # noqa: E731
            against_floor(
                work, floor, between=settle, floor_name="packing, hashing and one echo", rounds=1000, at_most=2
            )
        finally:
            echo.kill()


def private_bytes(server):
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) * 1024


def test_128k_tokens_on_8_ranks_in_a_large_index(benchmark, report, engine):
    tokens, indexes = prompt(131072), {}
    for entries in (25 * 4096, 250 * 4096):
        server, cache, models = engine(entries, ranks=8)
        empty = private_bytes(server)
        # A quarter more than fits, so that the index has been through evictions.
        salts = [str(number) for number in range(entries // 4096 * 5 // 4)]
        for salt in salts:
            store(models, models[0].keys(tokens, salt=salt))
        assert cache.status().tiers[0].chunks == entries
        bytes_an_entry = (private_bytes(server) - empty) / entries
        indexes[entries] = (cache, models[0], salts[-(entries // 4096) :], [])

    rng = random.Random(0)

    def look_up_in_both():
        for cache, model, salts, seconds in indexes.values():
            began = time.perf_counter()
            with model.lookup(model.keys(tokens, salt=rng.choice(salts))) as hit:
                seconds.append(time.perf_counter() - began)
                assert hit.tokens == len(tokens)
            cache.status()

    benchmark.pedantic(look_up_in_both, rounds=500)
    small, large = (seconds for *_, seconds in indexes.values())
    report("1,024,000 entries: median {median:.1f} ms", median=statistics.median(large) * 1e3)
    check("p99 in ms", statistics.quantiles(large, n=100)[98] * 1e3, at_most=20)
    check("the server's bytes for each entry", bytes_an_entry, at_most=400)
    check("time against a tenth of the entries", statistics.median(large) / statistics.median(small), at_most=1.5)


def test_a_slow_tier_costs_the_scheduler_nothing(against_floor, tmp_path):
    with ExitStack() as cleanup:

        def hooks(name, **faults):
            tier = MockTier(tmp_path / name)
            tier.misbehave(**faults)
            server = cleanup.enter_context(ServerProcess({"tiers": [{"type": "cpu", "size": "16MiB"}, tier.config]}))
            engine = MockEngine(cleanup.enter_context(kvplug.Cache(server.config)))
            scheduler, ids = Scheduler(engine.models[0]), itertools.count()
            keys = engine.keys(MockRequest(prompt(4096)))

            def one_request():
                scheduler.begin(request := next(ids), keys, 4096)
                scheduler.match(request, 0)
                scheduler.step()
                scheduler.finish(request)

            return one_request

        slow, quick = hooks("slow", contains=1.0, read=1.0, write=1.0), hooks("quick")
        against_floor(
            slow, quick, between=lambda: time.sleep(0.005), floor_name="the same hooks with a quick tier", rounds=300
        )
