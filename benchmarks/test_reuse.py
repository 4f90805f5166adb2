"""The `reuse` policy's hits as a multiple of LRU's, through the service. KVPLUG_TRACE names a real trace to add."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import workloads
from targets import check

import kvplug
from kvplug.cli.simulate.replay import through_service
from kvplug.cli.simulate.traces import Trace, read_trace
from kvplug.testing import ServerProcess


@pytest.fixture
def real_trace():
    if not (path := os.environ.get("KVPLUG_TRACE")):
        pytest.skip("set KVPLUG_TRACE to a trace in Mooncake's format")
    return read_trace(Path(path), 512)


@pytest.fixture
def compare(benchmark, report):
    def compare(trace, targets):
        def at_every_size():
            for size, target in targets.items():
                reuse, lru = (sum(through_service(trace, size, policy)) for policy in ("reuse", "lru"))
                if lru:
                    check(f"hits against LRU's at {size:,} blocks", reuse / lru, at_least=target)
                else:
                    report(f"{reuse:,} hits against none at {size:,} blocks")

        benchmark.pedantic(at_every_size)

    return compare


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_generated(compare, name):
    requests = workloads.generate(name, seed=1)
    trace = Trace(requests, len({block for ids in requests for block in ids}), 512)
    compare(trace, dict.fromkeys([100, 300, 1000, 3000], 0.99))


@pytest.mark.parametrize("part", ["whole", "second half"])
def test_real(compare, real_trace, part):
    skipped = len(real_trace.requests) // 2 if part == "second half" else 0
    targets = {100: 0.99, 300: 0.99, 1000: 1.5, 3000: 1.5, 10_000: 0.99, 30_000: 0.99}
    compare(replace(real_trace, requests=real_trace.requests[skipped:]), targets)


@pytest.mark.parametrize("ranks", [1, 2])
def test_real_through_a_server(benchmark, real_trace, ranks):
    config = {"tiers": [{"type": "cpu", "size": 1000 * ranks * 4096}], "eviction": "reuse", "chunk_tokens": 1}
    with ServerProcess(config) as server, kvplug.Cache(server.config) as cache:
        kv = kvplug.PagedKV([torch.zeros(4096, 1)], block_size=1)
        models = [
            cache.register("m", revision="", kv=kv, rank=kvplug.Rank(tp=tp, tp_size=ranks)) for tp in range(ranks)
        ]

        def replay():
            for ids in real_trace.requests:
                with models[0].lookup(keys := models[0].keys(ids)) as hit:
                    for model in models:
                        model.retrieve(hit, range(len(ids))).result()
                for model in models:
                    model.store(keys, range(len(ids)), start=hit.end).result()

        benchmark.pedantic(replay)
        ratio = cache.status().counters.hit_tokens / sum(through_service(real_trace, 1000, "reuse"))
    check("hits against the simulator's", ratio, at_least=0.98, at_most=1.02)
