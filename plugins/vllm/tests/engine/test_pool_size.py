"""An engine's own pool is sized for its KV, and a pool that is too small is warned of."""

import pytest
import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm_process import transfer
from vllm_standin import BLOCK, StandIn

import kvplug
from kvplug_vllm import KVPlugConnector  # noqa: F401 (it cannot be imported while a test has replaced kvplug.Cache)

pytestmark = pytest.mark.ci

BLOCKS, BLOCK_BYTES = 400, 2048
LATENT = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, max_tp_shards=1, head_size=32, dtype=torch.float16)


def replicas(local, dense=False, rank=0):
    def edit(config):
        parallel = config.parallel_config
        parallel.data_parallel_size = parallel.data_parallel_size_local = parallel.elastic_ep_max_dp_size = local
        parallel.data_parallel_rank_local = rank
        if dense:
            parallel.reconfigure_for_independent_dp_rank()

    return {"edit": edit}


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"window": 64}, 1),
        ({"rank": kvplug.Rank(tp_size=4, pp_size=2)}, 8),
        ({"rank": kvplug.Rank(tp_size=2), **replicas(3)}, 6),
        (replicas(8, dense=True), 8),
    ],
)
def test_each_process_asks_for_the_kv_of_all_ranks(standin, monkeypatch, settings, ranks):
    asked, open_cache = [], kvplug.Cache
    monkeypatch.setattr(kvplug, "Cache", lambda *a, **k: asked.append(k["engine_kv_bytes"]) or open_cache(*a, **k))
    standin(**settings)
    assert asked == [BLOCKS * BLOCK_BYTES * ranks] * 2


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ({}, 1),
        (replicas(2, rank=1), 0),
        ({"full_layers": 0, "more_layers": [FullAttentionManager.layer_config(LATENT)] * 2}, 0),
    ],
    ids=["eight shards", "a later replica", "MLA, kept once"],
)
def test_a_small_pool_is_warned_of_once(caplog, settings, warnings):
    with StandIn(transfer({"tiers": [{"type": "cpu", "size": "4MiB"}]}), rank=kvplug.Rank(tp_size=8), **settings):
        assert caplog.text.count("smaller than the engine's own KV cache") == warnings
