"""`kvplug simulate`, the traces that a server records, and the `reuse` policy in both."""

import json
import random
from collections import OrderedDict
from functools import cache
from itertools import combinations, takewhile

import pytest
import torch
import workloads
from typer.testing import CliRunner

import kvplug
from kvplug.builtin.reuse.policy import Reuse
from kvplug.cli import app
from kvplug.testing import MockEngine, MockRequest


def lines(requests):
    return [json.dumps({"input_length": 512 * len(ids) + 9, "hash_ids": [*ids, -1]}) for ids in requests]


@pytest.fixture
def simulate(tmp_path):
    def run(trace, *flags):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(trace if isinstance(trace, bytes) else "\n".join(lines(trace)).encode())
        output = CliRunner().invoke(app, ["simulate", str(path), *map(str, flags)], catch_exceptions=False).stdout
        return json.loads(output) if "--json" in flags else output

    return run


def plain_lru(requests, size):
    cached, hits = OrderedDict(), 0
    for ids in requests:
        hits += len(list(takewhile(cached.__contains__, ids)))
        for block in reversed(ids):
            cached[block] = cached.pop(block, None)
        while len(cached) > size:
            cached.popitem(last=False)
    return hits


@pytest.mark.parametrize("name", ["conversations", "document questions"])
def test_lru_follows_the_replay_rules(simulate, name):
    requests = workloads.generate(name, 200)
    found = simulate(requests, "--blocks", "1,30,300", "--blocks", 10**15, "--json")["results"]
    assert [row["hit_blocks"] for row in found] == [plain_lru(requests, size) for size in (1, 30, 300, 10**15)]
    assert found[-1]["hit_blocks"] == found[-1]["optimum_hit_blocks"] > found[-2]["hit_blocks"]


@pytest.mark.parametrize("seed", range(5))
def test_the_optimum_is_the_best_of_all_choices(simulate, seed):
    requests = random.Random(seed).choices([[0], [0, 1], [0, 1, 2], [0, 3], [4], [4, 5], [6]], k=14)

    @cache
    def best(time, cached):
        if time == len(requests):
            return 0
        present = sorted({*cached, *requests[time]})
        hits = len(list(takewhile(cached.__contains__, requests[time])))
        return hits + max(best(time + 1, kept) for kept in combinations(present, min(3, len(present))))

    assert simulate(requests, "--blocks", 3, "--json")["optimum_hit_blocks"] == best(0, ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_byte_order_marks_line_endings_and_blank_lines(simulate, encoding):
    text = "\r\n\r\n".join(lines([[1, 2], [1, 2, 3], []])) + "\r\n  \n"
    found = simulate(text.encode(encoding), "--blocks", 9, "--json")
    assert (found["hit_blocks"], found["total_blocks"], found["requests"]) == (2, 5, 3)


def test_a_block_hits_only_after_the_same_prefix(simulate):
    found = simulate([[1, 2, 3], [1, 3, 2], [2, 2, 2], [1, 3, 2]], "--blocks", 99, "--json")
    assert (found["hit_blocks"], found["optimum_hit_blocks"]) == (1 + 3, 1 + 3)


def test_variables_do_not_change_the_figures(simulate, monkeypatch):
    monkeypatch.setenv("KVPLUG_TIERS_1_TYPE", "absent")
    assert simulate([[1], [1]], "--blocks", 9, "--json")["hit_blocks"] == 1


def test_limits(simulate, tmp_path):
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(4 * 2**30 + 1)
    for path, message in ("/dev/zero", "line 1: it is longer than"), (tmp_path / "huge", "limit of 4 GiB"):
        with pytest.raises(kvplug.InputError, match=message):
            CliRunner().invoke(app, ["simulate", str(path), "--blocks", "9"], catch_exceptions=False)
    with pytest.raises(kvplug.InputError, match="line 1: it is nested too deeply"):
        simulate(b'{"more": ' + b"[" * 10**6, "--blocks", 9)


@pytest.mark.parametrize(
    "line",
    [
        b'{"input_length": 512, "hash_ids": [1]',
        b'{"input_length": 512}',
        b'{"input_length": -1, "hash_ids": []}',
        b'{"input_length": 512, "hash_ids": ["a"]}',
        b'{"input_length": 2048, "hash_ids": [1]}',
        b'{"input_length": 64, "hash_ids": [1, 2, 3, 4]}',
        b'{"input_length": 16, "hash_ids": [1], "block_tokens": 16}',
        b"[1]",
        b"\xff\xfe",
    ],
)
def test_a_bad_line_is_named(simulate, line):
    with pytest.raises(kvplug.InputError, match="line 3: "):
        simulate(lines([[1]])[0].encode() + b"\n\n" + line, "--blocks", 9)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "--blocks N"),
        ("--blocks 0", "from 1 up"),
        ("--size 1GiB", "--shape"),
        ("--size 1MiB --shape 32,8,128", "holds no block"),
        ("--size much --shape 32,8,128", "not a size"),
        ("--blocks 1 --shape lama-3.1-8b", "llama-3.1-8b"),
        ("--blocks 1 --policy resue", "reuse"),
        ("--blocks 1 --plot /absent/plot.png", "cannot write"),
    ],
)
def test_bad_flags(simulate, flags, named):
    with pytest.raises(kvplug.KVPlugError, match=named):
        simulate([[1]], *flags.split())


def test_sizes_in_bytes_as_a_table_and_a_plot(simulate, tmp_path):
    requests, flags = workloads.generate("conversations", 100), ["--size", "1GiB,8GiB", "--policy", "lru,reuse"]
    found = simulate(requests, *flags, "--shape", "32,8,128", "--json")["results"]
    assert [(row["gib"], row["blocks"]) for row in found] == [(1, 16), (1, 16), (8, 128), (8, 128)]
    table = simulate(requests, *flags, "--shape", "llama-3.1-8b", "--plot", tmp_path / "plot.svg")
    assert all(f"{row['hit_rate']:.1%}" in table for row in found)
    assert "offline optimum" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(("name", "least"), [("document questions", 0.99), ("system prompts", 1.1), ("scan", 1.05)])
def test_reuse_beside_lru(simulate, name, least):
    requests = workloads.generate(name, 1000)
    assert simulate(requests, "--blocks", 200, "--policy", "reuse", "--json")["hit_blocks"] > least * plain_lru(
        requests, 200
    )


def test_reuse_lets_go_of_an_old_revision_whose_prompts_live_on(open_cache):
    cache, requests = open_cache(size=16 * 4096, eviction="reuse"), [MockRequest([number] * 32) for number in range(4)]
    for revision in "12":
        engine = MockEngine(cache, revision=revision)
        hits = [(engine.load(request), engine.save(request))[0] for request in requests * 2]
    assert hits == [0] * 4 + [32] * 4


def test_reuse_remembers_a_bounded_past(monkeypatch):
    monkeypatch.setattr("kvplug.builtin.reuse.history._MIN_REMEMBERED", 500)
    policy = Reuse()
    for ids in workloads.generate("conversations", 1500):
        policy.expect([keys := [block.to_bytes(32, "big") for block in ids]])
        policy.touch(keys)
        for key in [key for key, _ in zip(policy.victims(), range(len(policy._chunks) - 100), strict=False)]:
            policy.discard(key)
    parts = policy, policy._history, policy._shadow_lru
    assert max(len(value) for part in parts for value in vars(part).values() if hasattr(value, "__len__")) <= 550


@pytest.mark.parametrize("policy", ["lru", "reuse"])
def test_a_server_gets_the_simulators_hits_and_records_its_traffic(simulate, start_server, tmp_path, policy):
    requests, ranks, hits = workloads.generate("system prompts", 400), 2, 0
    server = start_server(
        size=100 * ranks * 4096, eviction=policy, plugins=[{"type": "trace", "path": str(tmp_path / "t")}]
    )
    with kvplug.Cache(server.config) as cache:
        kv = kvplug.PagedKV([torch.zeros(64, 1)], block_size=8)
        models = [
            cache.register("m", revision="", kv=kv, rank=kvplug.Rank(tp=tp, tp_size=ranks)) for tp in range(ranks)
        ]
        for ids in requests:
            keys = models[0].keys([7_777_000 + block for block in ids for _ in range(8)], salt="tenant")
            with models[0].lookup(keys) as hit:
                hits += hit.tokens // 8
                for model in models:
                    model.retrieve(hit, range(64)).result()
            for model in models:
                model.store(keys, range(64), start=hit.end).result()
    server.stop()
    expected = simulate(requests, "--blocks", 100, "--policy", policy, "--json")["hit_blocks"]
    assert hits == pytest.approx(expected, rel=0.02)

    recorded = (tmp_path / "t").read_bytes()
    assert simulate(recorded, "--blocks", 100, "--policy", policy, "--json")["hit_blocks"] == expected
    first = json.loads(recorded.splitlines()[0])
    assert first.keys() == {"timestamp", "input_length", "output_length", "hash_ids", "block_tokens"}
    assert (first["input_length"], first["block_tokens"]) == (8 * len(requests[0]), 8)


def test_a_trace_is_added_to_with_ids_of_its_own_and_keeps_its_size(open_cache, tmp_path):
    for count in 1, 20:
        cache = open_cache(plugins=[{"type": "trace", "path": tmp_path / "t", "size": 500}])
        engine = MockEngine(cache)
        for _ in range(count):
            engine.load(MockRequest(range(11)))
            cache.flush()
    first, second, third, *_ = map(json.loads, (text := (tmp_path / "t").read_text()).splitlines())
    assert first["hash_ids"] != second["hash_ids"] == third["hash_ids"]
    assert (first["input_length"], 350 < len(text) <= 500) == (11, True)
