"""One real engine on two hosts, with a server on each."""

import signal
import time

import pytest
from vllm_hosts import FIRST, TWO_HOSTS, SecondHost, flags_of, network
from vllm_process import Offline, Served, arguments, prompt, transfer

import kvplug
from kvplug.testing import ServerProcess, assert_idle, wait_until

TP2, PP2 = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
PROMPT = prompt(1100)


@pytest.fixture
def servers(closing):
    return [closing(ServerProcess({"tiers": [{"type": "cpu", "size": "128MiB"}]})) for _ in range(2)]


@pytest.fixture
def start(closing, monkeypatch):
    host = closing(SecondHost())

    def start(model, servers, extra=None, in_process=False, **more):
        settings = arguments(model, kv_transfer_config=transfer(extra), **more)
        envs = ({"KVPLUG_CONFIG": str(each.config_file)} for each in servers)
        return host.engine(monkeypatch, settings, *envs, in_process=in_process)

    return start


def ask_afresh(engine, tokens=PROMPT):
    wait_until(lambda: engine.call("reset_prefix_cache"), 30)  # not while a save holds blocks
    return engine.ask(tokens)


@pytest.mark.parametrize(
    ("model", "more"), [("llama", TP2), pytest.param("gemma3", TP2, marks=pytest.mark.ci), ("gemma3", PP2)], ids=str
)
def test_a_prefix_is_reused_and_a_lost_server_costs_only_hits(start, servers, closing, model, more):
    caches = [closing(kvplug.Cache(server.config)) for server in servers]

    def hits():
        answer = ask_afresh(engine)
        assert answer.equals(cold)
        return answer.cached

    with start(model, servers, **more) as engine:
        cold = engine.ask(PROMPT)
        assert (cold.cached, hits()) == (0, 1024)
        assert [cache.status().counters.hit_tokens for cache in caches] == [1024, 0]
        assert [(each.ranks, each.ranks_elsewhere) for cache in caches for each in cache.status().models] == [
            (1, 1)
        ] * 2

        caches[1].clear()
        assert ask_afresh(engine, PROMPT[:600]).cached == 0
        assert hits() == 512, "all that both hosts have"

        for server in reversed(servers):
            server.process.send_signal(signal.SIGSTOP)
            began = time.monotonic()
            assert hits() == 0
            assert time.monotonic() - began < 60, "it hangs"
            server.process.send_signal(signal.SIGCONT)
            wait_until(lambda: hits() == 1024, 60)
            server.stop(signal.SIGKILL)
            assert hits() == 0
            server.start()
            wait_until(lambda: hits() == 1024, 60)

        servers[1].zero_pool()
        assert not ask_afresh(engine).equals(cold), "the second host's bytes are used"
        servers[0].zero_pool()
        assert ask_afresh(engine).distance(cold) > 0.02
        for cache in caches:
            assert_idle(cache)


def test_every_rank_gets_the_bytes_of_latent_attention(start, servers, monkeypatch):
    monkeypatch.setenv("KVPLUG_TEST_REUSE_CPU_MLA", "1")
    with start("deepseek-v2", servers, in_process=True, **TP2) as engine:
        engine.ask(prompt(513), 4)
        computed = engine.call("collective_rpc", "page_digests")
    with start("deepseek-v2", servers, in_process=True, **TP2) as engine:
        assert engine.ask(prompt(513), 4).cached == 512
        loaded = engine.call("collective_rpc", "page_digests")
    assert [len(set(before) & set(after)) >= 2 * 512 // 16 for before, after in zip(computed, loaded, strict=True)] == [
        True
    ] * 2


def test_private_servers_tails_and_weights_with_no_fingerprint(start):
    with start("llama", [], {"tails": True, "chunk_tokens": 512}, load_format="dummy", **TP2) as engine:
        cold = engine.ask(prompt(700))
        loaded = ask_afresh(engine, prompt(700))
    assert (cold.cached, loaded.cached, loaded.equals(cold)) == (0, 640, True)


def test_one_rank_loads_what_two_hosts_wrote_to_a_shared_tier(start, closing, tmp_path):
    tiers = [{"type": "cpu", "size": "64MiB"}, {"type": "mock", "path": str(tmp_path)}]
    servers = [closing(ServerProcess({"tiers": tiers})) for _ in range(2)]
    with start("llama", servers, {"tp_shards": 2}, **TP2) as engine:
        cold = engine.ask(PROMPT)
    closing(kvplug.Cache(servers[1].config)).flush()
    with Offline(arguments("llama", kv_transfer_config=transfer({**servers[0].config, "tp_shards": 2}))) as engine:
        loaded = engine.ask(PROMPT)
    assert (loaded.cached, loaded.equals(cold)) == (1024, True)


def test_data_parallel_replicas_each_use_their_own_hosts_server(servers, closing, tmp_path):
    settings = arguments("llama", kv_transfer_config=transfer(), data_parallel_size=2, data_parallel_address=FIRST)
    flags, model = flags_of({**settings, **TWO_HOSTS}), settings["model"]
    first, second = ({"KVPLUG_CONFIG": str(each.config_file)} for each in servers)
    closing(closing(SecondHost()).headless(model, flags, second))
    engine = closing(Served(tmp_path / "log", *flags, model=model, env={**network(FIRST), **first}))
    for replica, server in enumerate(servers):
        cache, headers = closing(kvplug.Cache(server.config)), {"X-data-parallel-rank": str(replica)}
        cold = engine.ask(PROMPT, headers)
        wait_until(lambda cache=cache: cache.status().tiers[0].chunks == 4)
        engine.forget()
        loaded = engine.ask(PROMPT, headers)
        assert (loaded.equals(cold), cache.status().counters.hit_tokens) == (True, 1024)
