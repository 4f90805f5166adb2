"""Engines of different tensor-parallel sizes share KV."""

import pytest
import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode
from vllm_process import Offline, arguments, prompt, transfer
from vllm_releases import layer_config
from vllm_standin import BLOCK, recurrent_layers, setting

import kvplug

SHARDS = {"tp_shards": 4}


@pytest.mark.parametrize(
    ("model", "sizes"),
    [pytest.param("llama", (2, 1), marks=pytest.mark.ci), ("gemma3", (2, 1)), ("llama", (4, 1))],
    ids=str,
)
def test_each_size_loads_what_the_other_stored(server, cache, closing, model, sizes):
    """The models have two KV heads, so of four ranks two and two have the same."""
    settings = arguments(model, kv_transfer_config=transfer({**server.config, **SHARDS}))
    engines = [closing(Offline({**settings, "tensor_parallel_size": size})) for size in sizes]
    for seed, (saver, loader) in enumerate([engines, engines[::-1]]):
        cold = saver.ask(prompt(1100, seed))
        saver.forget()
        loaded = loader.ask(prompt(1100, seed))
        assert (cold.cached, loaded.cached) == (0, 1024)
        assert loaded.equals(cold)
    assert [each.differs for each in cache.status().models] == ["", ""]
    loader.forget()
    server.zero_pool()
    assert loader.ask(prompt(1100, seed)).distance(cold) > 0.02


def test_latent_attention_is_shared_whole(server, cache, monkeypatch):
    monkeypatch.setenv("KVPLUG_TEST_REUSE_CPU_MLA", "1")
    settings = arguments("deepseek-v2", kv_transfer_config=transfer({**server.config, **SHARDS}))
    with Offline(settings) as engine:
        engine.ask(prompt(513), 4)
        (computed,) = engine.call("collective_rpc", "page_digests")
    with Offline({**settings, "tensor_parallel_size": 2}) as engine:
        assert engine.ask(prompt(513), 4).cached == 512
        for loaded in engine.call("collective_rpc", "page_digests"):
            assert len(set(computed) & set(loaded)) >= 2 * 512 // 16
    assert cache.status().tiers[0].chunks == 2


@pytest.mark.parametrize("more", [{}, {"window": 64}, {"drafts": True}, {"kernel_block": 8}], ids=str)
def test_slices_in_any_layout_that_keeps_a_head_together(standin, more):
    extra = {**SHARDS, "tails": True, "chunk_tokens": 64}
    assert standin(extra, layout="LBHNC", **more).ask(prompt(300)) == 0
    for layout in "LBHNC", *["BLHNC"] * ("kernel_block" not in more):
        assert standin(extra, layout=layout, **more).ask(prompt(300)) == 288


def test_the_setting_is_in_the_keys_and_status_says_so(standin, cache):
    assert [standin(extra, layout="LBHNC").ask(prompt(300)) for extra in ({}, SHARDS, {"tp_shards": 8})] == [0, 0, 256]
    assert cache.status().models[0].differs == "tp_shards is 'unset' here and 'set' there"


def layers(**more):
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=8, dtype=torch.float16, **more)
    return {"full_layers": 0, "more_layers": [layer_config(FullAttentionManager.config(), spec)] * 2}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (setting("parallel_config.tensor_parallel_size", 3), "size, 3, does not divide 4"),
        (setting("parallel_config.decode_context_parallel_size", 2), "decode context parallelism"),
        ({"layout": "LBNHC"}, "ordered by token; set VLLM_KV_CACHE_LAYOUT=LBHNC"),
        ({"more_layers": recurrent_layers()}, "recurrent layer's state"),
        (layers(kv_quant_mode=KVQuantMode.INT8_PER_TOKEN_HEAD), "INT8_PER_TOKEN_HEAD keeps scales"),
        (layers(num_head_slots=4), "keys apart from its values"),
    ],
)
def test_what_cannot_be_sliced_is_refused(standin, change, reason):
    with pytest.raises(kvplug.ConfigError, match=f"tp_shards cannot be used here: .*{reason}"):
        standin(SHARDS, **{"layout": "LBHNC", **change})
