"""The keys that the first release derives. If one changes, users lose their chunks: mend the code.

Whatever differs between machines and enters a key is replaced here: paths, the processor, and the versions of vLLM
and of transformers, which decides what a model's config holds.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache
from vllm_standin import BLOCK, recurrent_layers

import kvplug
from kvplug.testing import wait_until

pytestmark = pytest.mark.ci

RELEASED = json.loads(Path(__file__).with_name("released_keys.json").read_text())
MODEL_CONFIG = {"model_type": "llama", "dtype": torch.float32, "id2label": {0: "a"}, "ignored": {"b", "a"}}

LATENT = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, max_tp_shards=1, head_size=32, dtype=torch.float16)
RECURRENT = {"more_layers": recurrent_layers()}
REPLICATED = {"full_layers": 0, "more_layers": [FullAttentionManager.layer_config(LATENT)] * 2}


def extensible_views(kv_config, device, layout, kernel_blocks):
    """vLLM's own code for the views of a GPU's extensible cache, each with a storage of its own, over host memory."""
    cache = object.__new__(ExtensibleKVCache)
    cache.size, cache.capacity_blocks = kv_config.kv_cache_tensors[0].size, kv_config.num_blocks
    cache.num_committed_blocks = kv_config.num_blocks
    cache.segment_offsets, _ = cache._segments(kv_config.kv_cache_tensors, layout)
    memory, bounds = torch.zeros(cache.size, dtype=torch.uint8).numpy(), [*cache.segment_offsets, cache.size]
    cache.buffer = SimpleNamespace(segment_view=lambda at: torch.from_numpy(memory[bounds[at] : bounds[at + 1]]))
    views = cache.committed_views(kv_config, layout, kernel_blocks)
    assert len({id(view.untyped_storage()) for view in views.values()}) == len(views)
    return views


GPU = {"processor": "H100"}
EXTENSIBLE = {**GPU, "allocate": extensible_views}
ENGINES = {
    "cpu": {"layout": "LBHNC"},
    "cpu with AMX": {"layout": "LBHNC", "processor": "AMX"},
    "cpu window": {"layout": "LBHNC", "window": 100},
    "cpu recurrent": {"layout": "LBHNC", **RECURRENT},
    **{f"gpu {name}": {**GPU, "layout": name} for name in ("LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC")},
    **{f"extensible {name}": {**EXTENSIBLE, "layout": name} for name in ("LBNHC", "LBHNC", "BLNHC", "BLHNC")},
    "gpu split blocks": {**GPU, "kernel_block": 4},
    "extensible split blocks": {**EXTENSIBLE, "layout": "LBHNC", "kernel_block": 8},
    "extensible fp8": {**EXTENSIBLE, "dtype": torch.uint8},
    "extensible window": {**EXTENSIBLE, "window": 1000},
    "extensible recurrent": {**EXTENSIBLE, **RECURRENT},
    "extensible replicated, rank 5 of 8": {**EXTENSIBLE, **REPLICATED, "rank": kvplug.Rank(tp=5, tp_size=8)},
    "extensible, rank 5 of 8": {**EXTENSIBLE, "rank": kvplug.Rank(tp=5, tp_size=8)},
    "extensible, second stage": {**EXTENSIBLE, "rank": kvplug.Rank(tp=1, tp_size=2, pp=1, pp_size=2)},
    "extensible draft": {**EXTENSIBLE, "drafts": True},
    "named revision": {"extra": {"revision": "v1"}},
    "safetensors on threads": {"load_format": "safetensors", "model_loader_extra_config": {"num_threads": 2}},
    "no prefix cache": {"enable_prefix_caching": False},
    "LoRA enabled": {"enable_lora": True},
}
IMAGE = MultiModalFeatureSpec(data=None, modality="image", identifier="a", mm_position=PlaceholderRange(0, 20))
REQUESTS = {
    "salt": {"cache_salt": "tenant"},
    "tags": {"params": {"kvplug": {"tags": {"b": "2", "a": "1"}}}},
    "LoRA": {"lora_request": LoRARequest("sql", 1, "adapter")},
    "image": {"mm_features": [IMAGE]},
    "embeddings": {"prompt_embeds": torch.arange(1200.0).view(600, 2)},
}


class FlashAttentionBackend:
    """Only its name is used."""


@pytest.fixture
def derive(standin, tmp_path, monkeypatch):
    """For each group, the key of the last chunk of one request."""
    monkeypatch.chdir(tmp_path)
    for folder in "model", "draft", "adapter":
        Path(folder).mkdir()
        Path(folder, "model.safetensors").write_text(folder)
    monkeypatch.setattr(vllm, "__version__", "0.35.0")
    made, make_keys = [], kvplug.Model.keys
    monkeypatch.setattr(
        kvplug.Model, "keys", lambda model, *a, **k: made.append((model, make_keys(model, *a, **k))) or made[-1][1]
    )

    def derive(request, processor="AVX2", **settings):
        def edit(config):
            models = {"model": config.model_config}
            if speculative := config.speculative_config:
                models["draft"], speculative.model = speculative.draft_model_config, "draft"
            for name, model in models.items():
                model.model, model.hf_config.to_dict = name, lambda: MODEL_CONFIG
            layer = SimpleNamespace(get_attn_backend=lambda: FlashAttentionBackend)
            config.compilation_config.static_forward_context |= {f"model.layers.{n}.attn": layer for n in range(8)}
            monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
            monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: processor == "AMX", raising=False)
            if processor == "H100":
                monkeypatch.setattr(current_platform, "is_cpu", lambda: False)
                monkeypatch.setattr(current_platform, "device_name", "cuda")
                monkeypatch.setattr(current_platform, "get_device_capability", lambda: (9, 0))

        engine = standin(edit=edit, **settings)
        engine.add(None if "prompt_embeds" in request else list(range(600)), **request)
        wait_until(lambda: engine.scheduler.connector._scheduler._look_up_named_requests() or made)
        ((model, keys),) = made
        return [str(model.chunk_keys(keys, group=group)[-1]) for group in model.layouts]

    return derive


@pytest.mark.parametrize("case", ENGINES)
def test_engines(derive, case):
    found = derive({}, **ENGINES[case])
    assert found == RELEASED[case]


@pytest.mark.parametrize("case", [*REQUESTS, "image with a draft"])
def test_requests(derive, case):
    found = derive(REQUESTS[case.split()[0]], drafts="draft" in case)
    assert found == RELEASED[case]
