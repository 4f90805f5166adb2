"""The keys that kvplug first derived on each SGLang. If one changes, users lose their chunks: mend the code.

Whatever differs between machines and enters a key is replaced here: paths, the default attention backend, and the
version of SGLang.
"""

import json
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import sglang
from sglang.srt import runtime_context
from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang_pools import attach, indexer_pool, mamba_pool, mha_pool, mla_pool, publish_arguments
from sglang_process import IS_OLD, MODELS

import kvplug

pytestmark = pytest.mark.ci

VERSION, FILE = ("0.5.23", "released_keys-0.5.23.json") if IS_OLD else ("1.0.1", "released_keys.json")
RELEASED = json.loads(Path(__file__).with_name(FILE).read_text())
MHA, MLA = partial(mha_pool, "page_first"), partial(mla_pool, "page_first")
CASES = {
    **{
        f"mha {layout}": {"pools": {"kv": partial(mha_pool, layout)}}
        for layout in ("layer_first", "page_first", "page_first_direct", "page_head")
    },
    **{
        f"mla {layout}": {"pools": {"kv": partial(mla_pool, layout)}, "is_mla_model": True}
        for layout in ("layer_first", "page_first", "page_first_direct")
    },
    "unequal K and V": {"pools": {"kv": partial(mha_pool, "page_first_direct", v_size=4)}},
    "window": {"pools": {"kv": MHA, "swa": MHA}},
    "recurrent": {"pools": {"kv": MHA, "mamba": partial(mamba_pool, "page_first")}},
    "indexer": {"pools": {"kv": MLA, "indexer": partial(indexer_pool, "page_first_direct")}, "is_mla_model": True},
    "rank 5 of 8": {"tp_rank": 5, "tp_size": 8},
    "second stage": {"pp_rank": 1, "pp_size": 2, "attn_cp_rank": 1, "attn_cp_size": 2},
    "replicated with a state and a draft, rank 5 of 8": {
        "pools": {"kv": MLA, "mamba": partial(mamba_pool, "page_first"), "draft": MHA},
        "is_mla_model": True,
        "tp_rank": 5,
        "tp_size": 8,
    },
    "gpu": {"resolved": {"device": "cuda", "attention_backend": "fa3", "kv_cache_dtype": "fp8_e4m3"}},
    "draft model": {"resolved": {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "draft"}},
    "LoRA": {"arguments": {"lora_paths": ["sql=adapter"]}},
    "safetensors": {"arguments": {"load_format": "safetensors"}},
    "named revision": {"config": {"revision": "v1"}},
}
if IS_OLD:  # which is refused a draft there
    del CASES["replicated with a state and a draft, rank 5 of 8"]["pools"]["draft"]


@pytest.fixture
def derive(server, tmp_path, monkeypatch):
    """For each pool, the key of one page."""
    monkeypatch.chdir(tmp_path)
    for folder in "model", "draft", "adapter":
        Path(folder).mkdir()
        Path(folder, "model.safetensors").write_text(folder)
    monkeypatch.setattr(sglang, "__version__", VERSION)
    asked = []
    monkeypatch.setattr(kvplug.Model, "exists", lambda model, keys, **_: asked.extend(model.chunk_keys(keys)) or [True])

    def derive(pools=None, arguments=None, resolved=None, config=None, **place):
        # SGLang needs the config while it reads its arguments. The file names its writer's version.
        shutil.copy(MODELS / "llama/config.json", "model")
        publish_arguments(model_path="model", attention_backend="torch_native", **arguments or {})
        Path("model/config.json").write_text("{}")
        if resolved:
            runtime_context.get_context().override("test", **resolved)
        made = {name: make() for name, make in (pools or {"kv": MHA}).items()}
        with closing(attach({**server.config, **(config or {})}, made, **place)) as backend:
            backend.batch_exists_v2(["page"], [PoolTransfer(name) for name in made if name != "kv"])
        return [str(key) for key in asked]

    return derive


@pytest.mark.parametrize("case", CASES)
def test_keys(derive, case):
    found = derive(**CASES[case])
    assert found == RELEASED[case]
