"""How much of the server's CPU time another client's short lookup waits for, behind a large job."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from targets import check

import kvplug
from kvplug.testing import ServerProcess

RANKS, CHUNK, MILLION = 8, 256, 1_024_000


def eight_ranks(cache):
    kv = kvplug.PagedKV([torch.zeros(MILLION // CHUNK, 1)], block_size=CHUNK)
    return [cache.register("m", revision="", kv=kv, rank=kvplug.Rank(tp=tp, tp_size=RANKS)) for tp in range(RANKS)]


def request(models, keys):
    with models[0].lookup(keys, seconds=60) as hit:
        assert all(model.retrieve(hit, range(len(keys))).result().end == hit.end for model in models)
    assert all(model.store(keys, range(len(keys)), start=hit.end).result().end == keys.tokens for model in models)


def a_million_tokens(cache):
    models = eight_ranks(cache)
    keys = models[0].keys(range(MILLION))
    # A miss, a hit, and other prompts that evict it.
    others = [models[0].keys(range(MILLION), salt=salt) for salt in "ab"]
    return lambda: [request(models, each) for each in (keys, keys, *others)]


def a_clear_of_a_million_entries(cache):
    models = eight_ranks(cache)
    for salt in range(32):
        request(models, models[0].keys(range(MILLION), salt=str(salt)))
    return lambda: cache.clear(model="m")


def a_status_of_3000_registrations(cache):
    layout = kvplug.Layout(block_size=CHUNK, block_bytes=64, dtype="", arrangement="")
    for number in range(3000):
        cache.register("m", revision=str(number % 100), kv=layout, instance=str(number))
    return lambda: [cache.status() for _ in range(5)]


@pytest.mark.parametrize("prepare", [a_million_tokens, a_clear_of_a_million_entries, a_status_of_3000_registrations])
def test_a_short_lookup_behind(benchmark, prepare):
    entries = 2 * RANKS * MILLION // CHUNK if prepare is a_million_tokens else MILLION
    config = {"tiers": [{"type": "cpu", "size": (entries + 64) * 4096, "prefault": False}]}
    with ServerProcess(config) as server, kvplug.Cache(server.config) as busy, kvplug.Cache(server.config) as other:
        job, model = prepare(busy), other.register("short", revision="", kv=kvplug.PagedKV([torch.zeros(8, 1)], CHUNK))
        model.store(keys := model.keys(range(2048)), range(8)).result()
        loop_thread, waits = Path(f"/proc/{server.process.pid}/schedstat"), []

        def look_up_during_the_job():
            with ThreadPoolExecutor(1) as thread:
                running = thread.submit(job)
                while not running.done():
                    before, answered = int(loop_thread.read_text().split()[0]), model.lookup_async(keys, seconds=60)
                    with answered.result() as hit:
                        waits.append((int(loop_thread.read_text().split()[0]) - before) / 1e6)
                        assert hit.tokens == 2048
                running.result()

        benchmark.pedantic(look_up_during_the_job, rounds=1)
    check(f"the longest of {len(waits)} waits, in ms of the server's CPU", max(waits), at_most=20)
