"""What the host does before a GPU can begin a load: 128k tokens of Llama-3.1-70B on one of eight ranks."""

import random
import time
from statistics import median

import pytest
import torch
from targets import check

import kvplug
from kvplug.client.copiers.native import CpuCopier
from kvplug.testing import ServerProcess

TOKENS, LAYERS, FRAGMENT_BYTES = 2**17, 80, 8192
BLOCKS = TOKENS // 16


@pytest.mark.parametrize("through", ["embedded", "server"])
def test_planning_a_load(benchmark, report, monkeypatch, through):
    """From the call of `retrieve` until the executor has its plan. No byte is copied, so no page is ever touched."""
    planned = []

    def execute(copier, copy, plan, *_):
        assert plan.mean_fragment_bytes // FRAGMENT_BYTES == 1
        planned.append(time.perf_counter())

    monkeypatch.setattr(CpuCopier, "execute", execute)
    tensors = [torch.empty(BLOCKS, FRAGMENT_BYTES, dtype=torch.uint8) for _ in range(LAYERS)]
    blocks, seconds = random.Random(0).sample(range(BLOCKS), BLOCKS), []
    config = {"tiers": [{"type": "cpu", "size": BLOCKS * LAYERS * FRAGMENT_BYTES, "prefault": False}]}
    with ServerProcess(config) as server, kvplug.Cache(server.config if through == "server" else config) as cache:
        model = cache.register("70b", revision="", kv=kvplug.PagedKV(tensors, 16), rank=kvplug.Rank())
        model.store(keys := model.keys(range(TOKENS)), blocks).result()

        def load():
            with model.lookup(keys) as hit:
                began = time.perf_counter()
                assert model.retrieve(hit, blocks).result().tokens == TOKENS
            seconds.append(planned[-1] - began)

        benchmark.pedantic(load, rounds=51)
    share = median(seconds) / (BLOCKS * LAYERS * FRAGMENT_BYTES / 50e9)
    report("{time:.2f} ms", time=median(seconds) * 1e3)
    check("time against what its bytes need at 50 GB/s", share, at_most=0.05)
