"""The server's CPU time with eight ranks. Chunks are tiny, since the server touches no KV.

It uses only the public API, so it can also measure the first release: set KVPLUG_RELEASE_PYTHON to a Python that has
that release and pytest.
"""

import os
import random
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import pytest
import torch
from targets import check

import kvplug
from kvplug.testing import ServerProcess, wait_until

RANKS, STEP, BLOCK, CHUNK, POOL_BYTES = 8, 8192, 16, 256, 256 * 2**20


def cpu_ms(server):
    tasks = Path(f"/proc/{server.process.pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e6


@contextmanager
def eight_ranks(tokens):
    kv = kvplug.PagedKV([torch.zeros(tokens // BLOCK, BLOCK, 8, dtype=torch.bfloat16)], block_size=BLOCK)
    with (
        ServerProcess({"tiers": [{"type": "cpu", "size": POOL_BYTES}]}) as server,
        kvplug.Cache(server.config) as cache,
    ):
        ranks = [kvplug.Rank(tp=tp, tp_size=RANKS) for tp in range(RANKS)]
        models = [cache.register("m", revision="", kv=kv, rank=rank) for rank in ranks]
        wait_until(lambda: cache.status().tiers[0].details["faulted_in_bytes"] == POOL_BYTES, 60)
        yield server, cache, models


def save(models, keys, start, end):
    stores = [model.store(keys, range(keys.tokens // BLOCK), start=start, end=end) for model in models]
    assert all(store.result().tokens for store in stores)


def cost_of_a_request(tokens):
    """A lookup, a load of the first half, and saves of the second."""
    chance = random.Random(0)
    head = chance.choices(range(128_000), k=tokens // 2)
    with eight_ranks(tokens) as (server, cache, models):

        def request():
            keys = models[0].keys(head + chance.choices(range(128_000), k=tokens // 2))
            with models[0].lookup(keys, seconds=60) as hit:
                loads = [model.retrieve(hit, range(tokens // BLOCK)) for model in models]
                assert all(load.result().end == hit.end for load in loads)
            for start in range(hit.end, tokens, STEP):
                save(models, keys, start, start + STEP)
            return hit.end

        request()
        count, before = min(max(800_000 // tokens, 1), 200), cpu_ms(server)
        assert all(request() == tokens // 2 for _ in range(count))
        cache.status()
        return (cpu_ms(server) - before) / count


def test_a_request(benchmark, report):
    lengths = 2048, 16384, 102_400, 1_024_000
    costs = benchmark.pedantic(lambda: [cost_of_a_request(tokens) for tokens in lengths], rounds=1)
    listed = ", ".join(f"{cost:.1f} ms at {tokens:,} tokens" for tokens, cost in zip(lengths, costs, strict=True))
    report(listed)
    check("CPU time at a million tokens, against 100k", costs[3] / costs[2], at_most=15)


@pytest.mark.parametrize(("tokens", "target"), [(2048, 1.5), (16384, 2), (102_400, 5)])
def test_a_request_beside_the_first_release(benchmark, report, tmp_path, tokens, target):
    if not (release := os.environ.get("KVPLUG_RELEASE_PYTHON")):
        pytest.skip("set KVPLUG_RELEASE_PYTHON to a Python that has the first release")
    costs = {"ours": [], "theirs": []}

    def one_round():
        for name, python in ("ours", sys.executable), ("theirs", release):
            # Outside the checkout, or the release's server would import this kvplug.
            costs[name].append(float(subprocess.check_output([python, __file__, str(tokens)], cwd=tmp_path)))

    benchmark.pedantic(one_round, rounds=3)
    ours, theirs = map(median, costs.values())
    report("{ours:.1f} ms, and {theirs:.1f} ms in the first release", ours=ours, theirs=theirs)
    check("the first release's CPU time against ours", theirs / ours, at_least=target)


def test_saving_one_more_chunk(benchmark, report):
    lengths, rounds = (2048, 131_072), 40
    with ExitStack() as cleanup:
        sides = {tokens: cleanup.enter_context(eight_ranks(tokens + CHUNK)) for tokens in lengths}
        costs, chance = dict.fromkeys(lengths, 0.0), random.Random(0)
        heads = {tokens: models[0].keys(range(tokens)) for tokens, (_, _, models) in sides.items()}
        for tokens, (_, _, models) in sides.items():
            save(models, heads[tokens], 0, tokens)

        def one_round():
            for tokens, (server, _, models) in sides.items():
                before = cpu_ms(server)
                for _ in range(5):
                    save(models, heads[tokens].extend(chance.choices(range(128_000), k=CHUNK)), tokens, None)
                costs[tokens] += (cpu_ms(server) - before) / 5 / rounds

        benchmark.pedantic(one_round, rounds=rounds)
    short, long = costs.values()
    report("{short:.2f} ms after 2k tokens and {long:.2f} ms after 128k", short=short, long=long)
    check("CPU time after 128k tokens, against 2k", long / short, at_most=2)


if __name__ == "__main__":
    print(cost_of_a_request(int(sys.argv[1])))
