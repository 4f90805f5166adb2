"""Real tensors on conda-forge's Python, and the oldest transformers that the plugin declares."""

import pytest
import torch
import transformers

import kvplug
from kvplug.testing import MockEngine, MockRequest, ServerProcess
from kvplug_transformers import CachedGenerator

POOL = {"type": "cpu", "size": "16MiB"}


def test_tensors_through_a_server_and_its_disk(tmp_path):
    tiers = [POOL, {"type": "disk", "path": str(tmp_path), "size": "16MiB"}]
    with ServerProcess({"tiers": tiers, "chunk_tokens": 8}) as server, kvplug.Cache(server.config) as cache:
        engine, request = MockEngine(cache, tp_size=2), MockRequest(range(64))
        assert engine.save(request) == 64
        cache.flush()
        cache.clear(tier="cpu")
        assert engine.load(request) == 64


def test_bench(cli):
    assert "memcpy" in cli("bench", "--shape", "llama-3.1-8b", "--size", "32MiB", "--rounds", 1)


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("mistral", {"sliding_window": 12})])
def test_transformers_reuses_a_prefix(family, settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    # Small weights give near-uniform logits, and wrong KV would go unnoticed.
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **settings, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    prompt = torch.randint(3, 128, (1, 40))
    scored = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **scored).logits
    with kvplug.Cache({"tiers": [POOL], "chunk_tokens": 16}) as cache:
        generator = CachedGenerator(model, cache)
        for reused_tokens in (0, 32):
            torch.testing.assert_close(generator.generate(prompt, **scored).logits, expected, atol=2e-4, rtol=0)
            assert generator.reused_tokens == reused_tokens
