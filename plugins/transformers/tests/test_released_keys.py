"""The keys that the first release derives. If one changes, users lose their chunks: mend the code.

Whatever differs between machines and enters a key is replaced here: the processor, and the version of transformers,
which also decides what a model's config holds and which buffers it has.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import kvplug
from kvplug_transformers import CachedGenerator, identity

RELEASED = json.loads(Path(__file__).with_name("released_keys.json").read_text())
SHAPE = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG = {"_name_or_path": "anywhere", "dtype": torch.float32, "id2label": {0: "a", "b": 1}}
CASES = {
    "full": {},
    "window": {"family": "mistral", "sliding_window": 12},
    "bfloat16": {"dtype": torch.bfloat16},
    "gpu": {"device": "cuda"},
    "adapter": {"adapter": True},
    "salt and tags": {"request": {"salt": "tenant", "tags": {"b": "2", "a": "1"}}},
}


class AdapterLayer(torch.nn.Module):
    """What the adapter reads of a layer of PEFT's."""

    adapter_layer_names = ("lora_A",)

    def __init__(self):
        super().__init__()
        self.active_adapters, self.merged_adapters, self.scaling = ["sql"], [], {"sql": 2.0}


@pytest.fixture
def derive(cache, monkeypatch):
    """The key of a prompt's last chunk."""
    stored, store, settings = [], kvplug.Model.store, identity.settings
    monkeypatch.setattr(
        kvplug.Model,
        "store",
        lambda model, keys, *a, **k: stored.extend(model.chunk_keys(keys)) or store(model, keys, *a, **k),
    )

    def derive(family="llama", dtype=torch.float32, device="cpu", adapter=False, request=None, **more):
        config = transformers.AutoConfig.for_model(family, **SHAPE, **HEADS, **more)
        model = transformers.AutoModelForCausalLM.from_config(config).to(dtype).eval()
        described = SimpleNamespace(
            config=SimpleNamespace(to_dict=CONFIG.copy, _attn_implementation="sdpa"),
            device=torch.device(device),
            named_modules=lambda: [("q_proj", AdapterLayer())] * adapter,
        )
        monkeypatch.setattr(identity, "settings", lambda _, **options: settings(described, **options))
        monkeypatch.setattr(identity, "transformers", SimpleNamespace(__version__="5.27.0"))
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
        generator = CachedGenerator(model, cache, revision="v1")
        generator.generate(torch.arange(3, 43)[None], max_new_tokens=1, **request or {})
        return str(stored[-1])

    return derive


@pytest.mark.parametrize("case", CASES)
def test_keys(derive, case):
    found = derive(**CASES[case])
    assert found == RELEASED[case]


@pytest.mark.parametrize("case", ["digest of the weights"])
def test_the_default_revision(case):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.arange(12.0).view(3, 4))
    model.register_buffer("scale", torch.arange(4).bfloat16())
    found = identity.weights_digest(model)
    assert found == RELEASED[case]
