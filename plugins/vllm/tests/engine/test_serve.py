"""The engine as operators run it."""

import contextlib
import json
import os
import random
import re
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import stores
import vllm_inside as inside
from vllm_process import MODELS, Offline, Served, answer_of, arguments, generate, prompt, transfer

import kvplug
from kvplug.testing import ServerProcess, assert_idle, wait_until


def flag(*args, **kwargs):
    return "--kv-transfer-config", json.dumps(transfer(*args, **kwargs))


def test_smollm2_across_two_engines_and_a_restart(server, cache, tmp_path):
    first, second = prompt(600), prompt(600, seed=1)
    from_file = {"KVPLUG_CONFIG": str(server.config_file)}
    with Served(tmp_path / "a", *flag(server.config)) as one, Served(tmp_path / "b", *flag(), env=from_file) as other:
        cold = [one.ask(first), other.ask(second)]
        loaded = [other.ask(first), one.ask(second)]
        assert [answer.cached for answer in cold + loaded] == [0, 0, 512, 512]
        assert all(a.equals(b) for a, b in zip(cold, loaded, strict=True))
        assert one.metric("external_prefix_cache_hits") == 512
        wait_until(lambda: re.search(r"kvplug_\w+_tokens=512", one.log.read_text() + other.log.read_text()))

    with Served(tmp_path / "c", *flag(server.config)) as engine:
        loaded = engine.ask(first)
        assert (loaded.cached, loaded.equals(cold[0])) == (512, True)
        server.zero_pool()
        zeroed = engine.ask(second)
        assert zeroed.cached == 512
        assert zeroed.distance(cold[1]) > 0.1

        engine.ask(first, kv_transfer_params={"kvplug": {"lod": False}})
        assert "lod" in engine.reply["kv_transfer_params"]["kvplug"]["not_cached"]
        assert_idle(cache)
        server.stop(signal.SIGKILL)
        engine.forget()
        assert engine.ask(first).equals(cold[0])
        wait_until(lambda: engine.metric("kvplug_errors"))


def test_the_flag_alone_serves_a_prefix_that_vllm_has_evicted(tmp_path):
    """vLLM's own cache holds 1,408 tokens."""
    flags = shlex.split(subprocess.check_output(["kvplug", "launch-args", "vllm"], text=True))
    small = "--max-model-len", "1024", "--kv-cache-memory-bytes", str(12 * 128 * 46080)
    with Served(tmp_path / "log", *flags, *small) as engine:
        cold, from_vllm = engine.ask(prompt(600)), engine.ask(prompt(600))
        for seed in 1, 2:
            engine.ask(prompt(900, seed))
        loaded = engine.ask(prompt(600))
        assert (cold.cached, from_vllm.cached, loaded.cached, loaded.equals(cold)) == (0, 0, 512, True)
    assert "smaller than the engine's own" not in engine.log.read_text()


def test_beside_sglang_on_one_server(server, cache, tmp_path, monkeypatch):
    # CI installs kvplug there from a copy of the checkout, which it then removes.
    python = Path(os.environ["KVPLUG_ENGINES"], "sglang/venv/bin/python")
    find_plugin = "import importlib.util; print(importlib.util.find_spec('kvplug_sglang'))"
    if not python.exists() or subprocess.check_output([python, "-Ic", find_plugin]) == b"None\n":
        pytest.skip("SGLang is not set up with kvplug; run `engines/install sglang`")
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "sglang/tests/engine")
    from sglang_process import SGLang

    model, printed = str(MODELS / "llama"), ["kvplug", "launch-args", "vllm", "--config", server.config_file]
    flags = shlex.split(subprocess.check_output(printed, text=True))
    with (
        Served(tmp_path / "log", *flags, "--skip-tokenizer-init", model=model) as one,
        SGLang(server.config_file, model) as other,
    ):
        for seed, engines in enumerate([(one, other), (other, one)]):
            cold = {}
            for engine in engines:
                cold[engine] = engine.ask(prompt(600, seed))
                engine.forget()
            assert [answer.cached for answer in cold.values()] == [0, 0]
            with ThreadPoolExecutor() as threads:
                loaded = {engine: threads.submit(engine.ask, prompt(600, seed)) for engine in engines}
            assert [loaded[engine].result().cached for engine in (one, other)] == [512, 576]
            assert all(loaded[engine].result().equals(cold[engine]) for engine in engines)
        assert {model.engine for model in cache.status().models} == {"vllm", "sglang"}


def test_data_parallel_replicas_share_the_default_pool(tmp_path):
    replicas = "--data-parallel-size", "2", "--skip-tokenizer-init"
    one_node = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}  # or each replica wants a NUMA node of its own
    with Served(tmp_path / "log", *flag(), *replicas, model=str(MODELS / "llama"), env=one_node) as engine:
        cold, loaded = (engine.ask(prompt(600), {"X-data-parallel-rank": rank}) for rank in "01")
        assert (cold.cached, loaded.cached, loaded.equals(cold)) == (0, 512, True)


@pytest.mark.parametrize("in_process", [True, False])
def test_the_flag_alone_through_reset_sleep_and_wake(in_process):
    with Offline(arguments("llama", kv_transfer_config=transfer()), in_process) as engine:

        def ask_once_saved(*args):
            if in_process:  # such an engine returns from a request before the request's save has ended
                engine.call(inside.finish_copies)
            return engine.ask(*args)

        cold = engine.ask(prompt(513), 1)
        engine.forget()
        assert ask_once_saved(prompt(513), 1).cached == 512
        engine.ask(prompt(600, seed=1), 1)
        engine.call("sleep", reset_connector=False)
        engine.call("wake_up")
        assert ask_once_saved(prompt(600, seed=1)).cached == 512
        engine.call("sleep")
        engine.call("wake_up")
        assert engine.ask(prompt(513), 1).cached == 0
        engine.forget()
        loaded = ask_once_saved(prompt(513), 1)
        assert (loaded.cached, loaded.equals(cold)) == (512, True)


def test_inside_multiconnector(server, tmp_path):
    other = transfer({"shared_storage_path": str(tmp_path)}, kv_connector="ExampleConnector")
    both = transfer({"connectors": [transfer(server.config), other]}, kv_connector="MultiConnector")
    with Offline(arguments("llama", kv_transfer_config=both)) as engine:
        cold = engine.ask(prompt(600))
        engine.forget()
        loaded = engine.ask(prompt(600) + prompt(200, seed=1))
        assert (cold.cached, loaded.cached) == (0, 512)
        engine.forget()
        assert engine.ask(prompt(600)).equals(cold)


@pytest.mark.parametrize("own_server", [True, False])
def test_reuse_from_disk_after_the_engine_and_the_server_have_restarted(tmp_path, closing, own_server):
    config = {"tiers": [{"type": "disk", "path": str(tmp_path), "size": "1GiB"}]}
    server = closing(ServerProcess(config)) if own_server else None
    settings = arguments("llama", kv_transfer_config=transfer(server.config if server else config))
    with Offline(settings, in_process=False) as engine:
        cold = engine.ask(prompt(1100))
    if server:
        assert server.stop() == 0
        server.start()
    with Offline(settings, in_process=False) as engine:
        loaded = engine.ask(prompt(1100))
    assert (cold.cached, loaded.cached, loaded.equals(cold)) == (0, 1024, True)


def test_reuse_between_two_hosts_through_each_store(closing, monkeypatch):
    for name, value in stores.AWS.items():
        monkeypatch.setenv(name, value)
    cluster, s3 = (closing(contextlib.closing(kind())) for kind in (stores.ValkeyCluster, stores.SeaweedS3))
    config = {"tiers": [{"type": "cpu", "size": "64MiB"}, cluster.config(), s3.config()]}
    one, other = (closing(ServerProcess(config)) for _ in range(2))
    here, there = (closing(Offline(arguments("llama", kv_transfer_config=transfer(s.config)))) for s in (one, other))
    writer, reader = (closing(kvplug.Cache(server.config)) for server in (one, other))
    for seed, emptied in enumerate(["s3", "valkey"]):
        cold = here.ask(prompt(1100, seed))
        writer.flush(), writer.clear(tier=emptied)
        loaded = there.ask(prompt(1100, seed))
        assert (cold.cached, loaded.cached, loaded.equals(cold)) == (0, 1024, True)
    assert [tier.details["read_chunks"] for tier in reader.status().tiers[1:]] == [4, 4]


def add_requests(llm, prompts):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=150, ignore_eos=True, logprobs=0)
    llm.answers, llm.preemptions = {}, 0
    for number, tokens in enumerate(prompts):
        llm.llm_engine.add_request(str(number), {"prompt_token_ids": tokens}, sampling)


def run_until(llm, answered, abort=()):
    """Returns the answers, and how often requests were preempted."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    for position in abort:
        llm.llm_engine.abort_request([list(scheduler.requests)[position]], internal=True)
    while llm.llm_engine.has_unfinished_requests() and len(llm.answers) < answered:
        llm.answers |= {int(out.request_id): answer_of(out) for out in llm.llm_engine.step() if out.finished}
        llm.preemptions += any(request.num_preemptions for request in scheduler.requests.values())
    return llm.answers, llm.preemptions


def used_blocks(llm):
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    while scheduler.has_requests():
        llm.llm_engine.step()
    pool = scheduler.kv_cache_manager.block_pool
    return pool.num_gpu_blocks - pool.get_num_free_blocks() - 1


@pytest.mark.parametrize(("model", "blocks"), [("llama", 16), ("gemma3", 30)])
def test_a_crowd_with_preemption_aborts_and_a_server_restart(server, cache, model, blocks):
    chance = random.Random(0)
    prompts = [prompt(chance.randrange(260, 600), seed=n % 5) + prompt(10, seed=100 + n) for n in range(32)]
    small = {"max_model_len": 1024, "num_gpu_blocks_override": blocks}
    with Offline(arguments(model, kv_transfer_config=transfer(server.config), **small)) as engine:
        skip = {"kvplug": {"load": False, "save": False}}
        expected = engine.call(generate, prompts, 150, skip)
        engine.forget()
        engine.call(add_requests, prompts)
        engine.call(run_until, 6)
        engine.call(run_until, 10, abort=[0, 3])
        hits = cache.status().counters.hit_tokens
        server.stop(signal.SIGKILL)
        engine.call(run_until, 13, abort=[1])
        server.start()
        answers, preemptions = engine.call(run_until, 32, abort=[-1])
        assert (len(answers), bool(preemptions), bool(hits)) == (28, True, True)
        assert [number for number, answer in answers.items() if not answer.equals(expected[number])] == []
        assert engine.call(used_blocks) == 0
        assert cache.status().tiers[0].chunks
        assert_idle(cache)
