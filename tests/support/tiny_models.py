"""Real transformers models with tiny random weights."""

import torch
import transformers

COMMON = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    # Small weights give near-uniform logits, and wrong KV would go unnoticed.
    "initializer_range": 0.3,
}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 12},
    "gemma3_text": {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "deepseek_v2": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": None,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
        "first_k_dense_replace": 2,
    },
}


def tiny(family="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**COMMON, **FAMILIES.get(family, {}), **settings})
    return transformers.AutoModelForCausalLM.from_config(config).eval()
