"""Real transformers models with tiny random weights."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from tiny_models import FAMILIES, tiny

import kvplug
from kvplug_transformers import CachedGenerator

PROMPT = torch.randint(1, 128, (1, 40), generator=torch.Generator().manual_seed(0))
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [2.0] * 4,
    "factor": 2.0,
    "original_max_position_embeddings": 1024,
}
SCORED = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}


def reused(generator, prompt=PROMPT, salt=None, tags=None, **arguments):
    """Checks one call against the model's own, and says how many tokens it reused."""
    outputs = []
    for generate, keys in ((generator.model.generate, {}), (generator.generate, {"salt": salt, "tags": tags})):
        torch.manual_seed(1)
        outputs.append(generate(input_ids=prompt, **keys, **SCORED, **arguments))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, atol=2e-4, rtol=0)
    return generator.reused_tokens


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_families(cache, family, attention):
    generator = CachedGenerator(tiny(family, attn_implementation=attention), cache)
    assert [reused(generator, PROMPT[:, :length]) for length in (40, 40, 32, 20, 3, 1)] == [0, 32, 31, 16, 0, 0]


@pytest.mark.parametrize(
    "arguments",
    [
        {"do_sample": True},
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "attention_mask": torch.ones_like(PROMPT)},
        {"prefill_chunk_size": 7},
    ],
    ids=str,
)
def test_ways_of_decoding(cache, arguments):
    generator = CachedGenerator(tiny(), cache)
    assert [reused(generator, **arguments), reused(generator, **arguments), reused(generator)] == [0, 32, 32]


def test_a_chats_next_turn_reuses_the_answer(cache):
    generator = CachedGenerator(tiny(), cache)
    conversation = generator.generate(PROMPT, max_new_tokens=30, suppress_tokens=[0])
    assert reused(generator, torch.cat([conversation, PROMPT], dim=1)) == 64


def test_salts_and_tags_keep_prompts_apart(cache):
    generator = CachedGenerator(tiny(), cache)
    assert [reused(generator, salt=salt) for salt in "aba"] == [0, 0, 32]
    assert reused(generator, salt="a", tags={"x": "y"}) == 0


PADDED = torch.cat([torch.zeros(1, 2, dtype=torch.long), PROMPT], dim=1)


@pytest.mark.parametrize(
    "arguments",
    [
        {"prompt": PROMPT.repeat(2, 1)},
        {"prompt": PADDED},
        {"attention_mask": (torch.arange(40) > 3).long()[None]},
        {"position_ids": torch.arange(0, 80, 2)[None]},
        {"prompt": None, "inputs_embeds": torch.ones(1, 40, 32)},
        {"use_cache": False},
        {"output_hidden_states": True},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_calls_whose_kv_the_tokens_do_not_decide_run_uncached(cache, caplog, arguments):
    generator = CachedGenerator(tiny(), cache)
    reused(generator)
    assert reused(generator, **arguments) == 0
    assert "runs without kvplug" in caplog.text
    assert cache.status().tiers[0].chunks == 2


def test_other_weights_or_settings_under_the_same_name_miss(cache):
    reused(CachedGenerator(tiny(), cache))
    edited = tiny()
    edited.model.layers[0].self_attn.k_proj.weight.data[5, 7] += 1
    assert reused(CachedGenerator(edited, cache)) == 0
    assert reused(CachedGenerator(tiny(rms_norm_eps=0.1), cache)) == 0
    assert reused(CachedGenerator(tiny(), cache)) == 32


@pytest.mark.parametrize("named_in", ["the config", "the call"])
def test_copies_share_kv_under_a_model_name_and_the_log_says_when_they_do_not(cache, tmp_path, caplog, named_in):
    model = tiny()
    model.save_pretrained(first := tmp_path / "first")
    second = shutil.copytree(first, tmp_path / "second", copy_function=shutil.copy)
    model.model.layers[0].self_attn.k_proj.weight.data[5, 7] += 1
    model.save_pretrained(tuned := tmp_path / "tuned")
    models = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (first, second, tuned)]
    assert [reused(CachedGenerator(model, cache)) for model in models[:2]] == [0, 0]
    assert caplog.text.count("set model_name in both") == 1

    for model in models:
        model.config.part = transformers.PretrainedConfig(name_or_path=model.config.name_or_path)
    name = {"model_name": "org/model"}
    in_config, in_call = (name, {}) if named_in == "the config" else ({}, name)
    with kvplug.Cache({"chunk_tokens": 16, "tiers": [{"type": "cpu", "size": "8MiB"}], **in_config}) as named:
        assert [reused(CachedGenerator(model, named, **in_call)) for model in models] == [0, 32, 0]


@pytest.mark.parametrize("revision", [None, "v1"])
def test_weights_changed_in_place_miss(cache, revision):
    generator = CachedGenerator(tiny(), cache, revision=revision)
    weight = generator.model.model.layers[0].self_attn.k_proj.weight
    reused(generator)
    with torch.no_grad():
        weight.mul_(2)
    assert [reused(generator), reused(generator)] == [0, 32]
    weight.data[0, 1] += 1
    generator.refresh()
    assert reused(generator) == 0
    assert len(cache.status().models) == 1


def train_one_step(model):
    model(PROMPT, labels=PROMPT).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def merge_a_lora(model):
    peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    ).merge_and_unload().eval()


@pytest.mark.parametrize(
    "change", [train_one_step, merge_a_lora, lambda model: model.model.rotary_emb.inv_freq.mul_(2)]
)
def test_changes_that_torch_does_not_count_miss(cache, change):
    generator = CachedGenerator(tiny(), cache)
    reused(generator)
    change(generator.model)
    assert [reused(generator), reused(generator)] == [0, 32]


def test_each_lora_has_its_own_kv(cache):
    lora = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny(), lora, adapter_name="sql")
    model.add_adapter("chat", copy.copy(lora))
    generator = CachedGenerator(model.eval(), cache)
    found = []
    for adapter in ("sql", "chat", "sql"):
        model.set_adapter(adapter)
        found.append(reused(generator))
    with model.disable_adapter():
        found.append(reused(generator))
    model.merge_adapter()
    assert [*found, reused(generator)] == [0, 0, 32, 0, 0]


def test_bfloat16_kv_comes_back_bit_for_bit(cache):
    generator = CachedGenerator(tiny().bfloat16(), cache)
    cold, warm = (list(generator.generate(PROMPT, **SCORED).values())[-1] for _ in range(2))
    assert generator.reused_tokens == 32
    assert torch.equal(cold.layers[1].values[:, :, :32], warm.layers[1].values[:, :, :32])


def test_threads_share_a_generator(cache):
    generator = CachedGenerator(tiny(), cache)
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda n: [reused(generator, PROMPT.roll(n)) for _ in range(2)], range(8)))
    assert counts == [[0, 32]] * 8


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            lambda: tiny("qwen3_next", layer_types=["linear_attention", "full_attention"], num_experts=2),
            "LinearAttention",
        ),
        (lambda: tiny("mamba"), "not plain attention"),
        (lambda: tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), "RoPE"),
        (lambda: tiny(rope_parameters=LONG_ROPE), "longrope"),
        (lambda: tiny("gemma3_text", use_bidirectional_attention=True), "later tokens"),
        (
            lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=1, d_model=8)).eval(),
            "encoder",
        ),
        (
            lambda: peft.get_peft_model(
                tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
            ).eval(),
            "one entry a token",
        ),
        (lambda: tiny().train(), "eval"),
        (lambda: "gpt2", "transformers model"),
    ],
)
def test_what_cannot_be_reused_is_refused_at_the_start(cache, model, reason):
    with pytest.raises(kvplug.InputError, match=reason):
        CachedGenerator(model(), cache)
