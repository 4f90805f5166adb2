"""Each kind of KV and of parallelism, saved by one real engine and loaded by a fresh one."""

import pytest
from vllm_process import Offline, arguments, prompt, transfer

from kvplug.testing import assert_idle

CASES = {
    "tp2": ("llama", {"tensor_parallel_size": 2}),
    "pp2": ("llama", {"pipeline_parallel_size": 2}),
    "window": ("gemma3", {"max_num_batched_tokens": 200}),
    "window-pp2": ("gemma3", {"pipeline_parallel_size": 2}),
    "chunked": ("llama4", {"max_num_batched_tokens": 200, "disable_hybrid_kv_cache_manager": False}),
    "recurrent": ("qwen3-next", {"enable_prefix_caching": True}),
}


@pytest.mark.parametrize("case", [pytest.param(name, marks=[pytest.mark.ci] * (name == "recurrent")) for name in CASES])
def test_a_fresh_engine_reuses_a_prompt_and_its_answer(server, cache, monkeypatch, case):
    monkeypatch.setenv("VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE", "1")
    model, more = CASES[case]
    settings = arguments(model, kv_transfer_config=transfer(server.config), **more)
    first_turn = prompt(1100)
    with Offline(settings) as engine:
        cold = engine.ask(first_turn, 200)
        second_turn = first_turn + cold.tokens + prompt(20, seed=1)
        # With vLLM's own cache, since in 16 bits decoding and prefill round differently.
        expected = engine.ask(second_turn, params={"kvplug": {"load": False, "save": False}})
    assert cold.cached == 0

    with Offline(settings) as engine:
        loaded = engine.ask(first_turn, 200)
        assert loaded.cached == 1024
        assert loaded.equals(cold)
        engine.forget()
        loaded = engine.ask(second_turn)
        assert loaded.cached == 1280
        assert loaded.equals(expected)

        engine.forget()
        cache.flush()
        server.zero_pool()
        zeroed = engine.ask(second_turn)
        assert zeroed.cached == 1280
        assert zeroed.distance(expected) > 0.02
    assert_idle(cache)


def test_engines_that_order_the_conv_state_differently_each_load_their_own(server, monkeypatch):
    settings = arguments("qwen3-next", kv_transfer_config=transfer(server.config), enable_prefix_caching=True)
    for order in "DS", "SD":
        monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", order)
        with Offline(settings) as engine:
            cold = engine.ask(prompt(129))
            engine.forget()
            loaded = engine.ask(prompt(129))
        assert (cold.cached, loaded.cached, loaded.equals(cold)) == (0, 128, True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_latent_attention_is_stored_once_and_every_rank_gets_its_bytes(server, cache, monkeypatch, ranks):
    """The CPU's kernels give other log-probabilities after any hit, so this keeps kvplug on and compares bytes."""
    monkeypatch.setenv("KVPLUG_TEST_REUSE_CPU_MLA", "1")
    settings = arguments("deepseek-v2", kv_transfer_config=transfer(server.config), tensor_parallel_size=ranks)
    with Offline(settings) as engine:
        engine.ask(prompt(513), 1)
        computed = engine.call("collective_rpc", "page_digests")
    assert cache.status().tiers[0].chunks == 2

    with Offline(settings) as engine:
        loaded = engine.ask(prompt(513), 4)
        assert loaded.cached == 512
        for before, after in zip(computed, engine.call("collective_rpc", "page_digests"), strict=True):
            assert len(set(before) & set(after)) >= 2 * 512 // 16  # layers and blocks
        server.zero_pool()
        engine.forget()
        assert engine.ask(prompt(513), 4).distance(loaded) > 0.02
