"""SGLang as operators run it. Its device pool keeps old KV through a flush, so each reload has a new server."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file
from sglang_process import MODELS, SMOL, SGLang, long_rope, prompt

import kvplug
from kvplug.core.keys import NAMESPACE_BYTES
from kvplug.testing import MockTier, ServerProcess, assert_idle, wait_until
from kvplug_sglang.plugin import BACKEND

TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
# SGLang's CPU code runs DeepSeek with no other RoPE.
ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 2048}
YARN = "--json-model-override-args", json.dumps({"rope_parameters": ROPE})
FIRST, SECOND, THIRD = (prompt(600, seed) for seed in range(3))


def test_smollm2_from_the_pool_and_from_disk(server, cache):
    with SGLang(server.config_file, SMOL, "--hicache-host-memory-mode", "cache") as engine:
        cold = [engine.ask(tokens) for tokens in (FIRST, SECOND, THIRD)]
        engine.forget()
    assert [answer.cached for answer in cold] == [0, 0, 0]
    with SGLang(server.config_file, SMOL) as engine:
        loaded = engine.ask(FIRST)
        assert (loaded.cached, loaded.equals(cold[0])) == (576, True)
        assert engine.ask(FIRST, cache_salt="tenant").cached == 0
        cache.flush()
        server.zero_pool()
        zeroed = engine.ask(SECOND)
        assert (zeroed.cached, zeroed.distance(cold[1]) > 0.1) == (576, True)

        engine.forget()
        assert server.stop() == 0
        server.start()
        wait_until(lambda: has_models(server))
        loaded = engine.ask(THIRD)
        assert (loaded.cached, loaded.equals(cold[2])) == (576, True)
        assert cache.status().tiers[1].details["read_chunks"] == 9
        assert engine.ask(FIRST, cache_salt="tenant").cached == 576
    assert_idle(cache)


RADIX_CACHE_OFF = """
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.plugins.hook_registry import HookRegistry

def register():
    turn_off = lambda _, arguments: declare_resolution(arguments, "a test", disable_radix_cache=True)
    HookRegistry.register("sglang.srt.arg_groups.attention_hook.handle_multi_item_scoring", turn_off)
"""


def test_it_starts_where_it_turns_its_radix_cache_off(server, tmp_path):
    """SGLang's own reasons need a GPU, so a plugin gives it one in the same way."""
    (tmp_path / "radix_off.py").write_text(RADIX_CACHE_OFF)
    (package := tmp_path / "radix_off-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: radix-off\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[sglang.srt.plugins]\nradix_off = radix_off:register\n")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    with SGLang(server.config_file, MODELS / "llama", env={"PYTHONPATH": path}) as engine:
        cold = engine.ask(FIRST)
        engine.forget()
        again = engine.ask(FIRST)
        assert (again.cached, again.equals(cold), has_models(server)) == (0, True, [])
        assert "kvplug stays off" in engine.log()


def has_models(server):
    with kvplug.Cache(server.config) as cache:
        return cache.status().models


@pytest.mark.parametrize(
    ("model", "ranks", "copies"),
    [pytest.param("llama", 1, 1, marks=pytest.mark.ci), ("llama", 2, 2), ("deepseek-v2", 2, 1)],
)
def test_a_new_server_reuses_a_prefix(server, cache, model, ranks, copies):
    def start():
        env = {"MLA_CPU_SHIM": "1", **(TWO_RANKS if ranks > 1 else {})}
        return SGLang(
            server.config_file, MODELS / model, "--tp-size", str(ranks), *YARN * (model == "deepseek-v2"), env=env
        )

    with start() as engine:
        cold = [engine.ask(FIRST), engine.ask(SECOND)]
        engine.forget()
    assert cache.status().tiers[0].chunks == 2 * 9 * copies
    with start() as engine:
        loaded = engine.ask(FIRST)
        assert (loaded.cached, loaded.equals(cold[0])) == (576, True)
        cache.flush()
        server.zero_pool()
        zeroed = engine.ask(SECOND)
        assert (zeroed.cached, zeroed.distance(cold[1]) > 0.02) == (576, True)
    assert_idle(cache)


def test_another_layout_dtype_or_model_misses_and_so_do_updated_weights(server, cache, tmp_path):
    model = shutil.copytree(MODELS / "llama", tmp_path / "model")

    def cached(*flags):
        with SGLang(server.config_file, model, *flags) as engine:
            first = engine.ask(FIRST)
            engine.forget()
            assert engine.ask(FIRST).cached == 576
            assert json.loads(engine.http("/update_weights_from_disk", {"model_path": str(model)}))["success"]
            assert engine.ask(FIRST).cached == 0
            assert "were updated" in cache.status().models[-1].differs
            for path in "/begin_weight_update", "/end_weight_update":
                engine.forget(), engine.http(path, {})
                assert engine.ask(FIRST).cached == 0
            return first.cached

    assert [cached(), cached("--hicache-mem-layout", "layer_first"), cached("--dtype", "bfloat16")] == [0, 0, 0]
    with (model / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(bytes(4))
    assert cached() == 0


def test_the_server_is_killed_in_the_middle_of_a_read(tmp_path):
    tier = MockTier(tmp_path)
    with (
        ServerProcess({"tiers": [tier.config], "lookup_seconds": 60}) as server,
        SGLang(server.config_file, MODELS / "llama") as engine,
        ThreadPoolExecutor() as thread,
    ):
        cold = engine.ask(FIRST)
        engine.forget()
        assert server.stop() == 0
        server.start()
        wait_until(lambda: has_models(server))
        tier.misbehave(read="hang")
        answer = thread.submit(engine.ask, FIRST)
        wait_until(lambda: tier.calls("read"))
        server.stop(signal.SIGKILL)
        assert (answer.result().cached, answer.result().equals(cold)) == (0, True)
        engine.http("/hicache/storage-backend/clear", {})
        assert engine.ask(SECOND).cached == 0


def test_with_no_server_the_ranks_share_a_pool_and_a_window_has_its_own_pages(tmp_path):
    (config := tmp_path / "kv.json").write_text(json.dumps({"tiers": [{"type": "disk", "path": "kv", "size": "1GiB"}]}))
    with SGLang(config, MODELS / "gemma3", "--tp-size", "2", env=TWO_RANKS) as engine:
        cold = engine.ask(FIRST)
        engine.forget()
        loaded = engine.ask(FIRST)
        assert (loaded.cached, loaded.equals(cold)) == (576, True)
        # Two ranks, and in each the full layers' nine pages and some of the window's.
        wait_until(lambda: len(list(tmp_path.rglob("*.kv"))) > 2 * 9)
        engine.forget()
        engine.http("/hicache/storage-backend/clear", {})
        assert engine.ask(FIRST).cached == 0


def test_copies_share_and_other_weights_under_one_served_name_do_not(server, tmp_path):
    """The second half follows SGLang issue 24758."""
    first, second, tuned = (tmp_path / name for name in ("first", "second", "tuned"))
    for folder in first, second, tuned:
        subprocess.run(["cp", "-r", MODELS / "llama", folder], check=True)
    weights = load_file(first / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"][5, 7] += 10
    save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    (named := tmp_path / "named.json").write_text(
        json.dumps({**server.config, "model_name": "org/model", "fingerprint": "content"})
    )

    def ask(config, folder, *flags):
        with SGLang(config, folder, *flags, env={"XDG_CACHE_HOME": str(tmp_path)}) as engine:
            answer = engine.ask(FIRST)
            engine.forget()
            return answer

    cold, copied, changed = (ask(named, folder) for folder in (first, second, tuned))
    assert (cold.cached, copied.cached, copied.equals(cold)) == (0, 576, True)
    assert (changed.cached, changed.equals(cold)) == (0, False)
    before, after = (ask(server.config_file, folder, "--served-model-name", "same") for folder in (first, tuned))
    assert (before.cached, after.cached, after.equals(changed)) == (0, 0, True)


def test_another_kv_dtype_misses(server):
    """SGLang issue 33268."""

    def ask(dtype):
        with SGLang(server.config_file, MODELS / "llama", "--dtype", "bfloat16", "--kv-cache-dtype", dtype) as engine:
            answer = engine.ask(FIRST)
            engine.forget()
            return answer.cached

    assert [ask(dtype) for dtype in ("bfloat16", "fp8_e4m3", "fp8_e5m2", "fp8_e4m3")] == [0, 0, 0, 576]


def test_ranks_that_find_different_prefixes_in_a_slow_tier_finish_a_full_queue(tmp_path):
    """SGLang issue 30760: tensor parallelism, the `timeout` policy, and more requests than fit in a batch."""
    tier, prompts = MockTier(tmp_path), [prompt(600, seed) for seed in range(12)]
    flags = "--tp-size", "2", "--hicache-storage-prefetch-policy", "timeout"
    with ServerProcess({"tiers": [tier.config]}) as server:
        with SGLang(server.config_file, MODELS / "llama", *flags, env=TWO_RANKS) as engine:
            cold = [engine.ask(tokens) for tokens in prompts]
            engine.forget()
        assert server.stop() == 0
        # In the order of their writing: one rank loses a late page of every second prompt.
        written = list(dict.fromkeys(tier.calls("write")))
        assert len(written) == 12 * 2 * 9
        one_rank = [key for key in written if key[:NAMESPACE_BYTES] == written[0][:NAMESPACE_BYTES]]
        for key in one_rank[6::18]:
            tier.file(key).unlink()
        server.start()
        with (
            SGLang(server.config_file, MODELS / "llama", *flags, env=TWO_RANKS) as engine,
            ThreadPoolExecutor(12) as threads,
        ):
            assert [engine.ask(tokens).cached for tokens in prompts[:2]] == [6 * 64, 576]
            tier.misbehave(read=0.4, contains=0.1)
            answers = list(threads.map(engine.ask, prompts))
            assert [answer.equals(each) for answer, each in zip(answers, cold, strict=True)] == [True] * 12
            assert any(answer.cached for answer in answers)


def test_long_rope_is_refused_before_the_weights_load(server):
    with SGLang(server.config_file, MODELS / "llama", "--json-model-override-args", long_rope(1024)) as engine:
        assert engine.exit_status() != 0
        assert ("kvplug cannot serve LongRoPE" in engine.log(), "Load weight" in engine.log()) == (True, False)


def test_a_decode_worker_with_sglangs_own_keys_saves_its_answers(server, cache):
    """SGLang's `fake` transfer stands in for the prefill worker, so the KV's values mean nothing."""
    extra = {**BACKEND, "config": str(server.config_file), "prefetch_threshold": 64, "prefetch_timeout_base": 5}
    flags = "--disaggregation-mode decode --disaggregation-transfer-backend fake --hicache-host-memory-mode cache"
    flags += " --disaggregation-decode-enable-offload-kvcache --hicache-storage-backend-extra-config"
    with SGLang(
        server.config_file, MODELS / "llama", *flags.split(), json.dumps(extra), without="--enable-hierarchical-cache"
    ) as engine:
        sampling = {"max_new_tokens": 140, "ignore_eos": True}
        engine.http("/generate", {"input_ids": FIRST[:64], "sampling_params": sampling, "bootstrap_room": 1})
        wait_until(lambda: cache.status().tiers[0].chunks == 2)
