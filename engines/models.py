#!/usr/bin/env python
"""Download SmolLM2, and write tiny random-weight models, one for each kind of KV cache.

usage: models.py DIR

    DIR/llama        full attention                        float32
    DIR/gemma3       sliding window of 256 + full          float32
    DIR/llama4       chunked attention of 512 + full       float32
    DIR/deepseek-v2  multi-head latent attention (MLA)     float32
    DIR/qwen3-next   recurrent (linear) + full attention   bfloat16

The tiny ones have no tokenizer: pass skip_tokenizer_init=True and token ids below 1024.
Models already in DIR are left alone.
"""

import sys
from pathlib import Path

COMMON = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "dtype": "float32",
    # Small weights give near-uniform logits, and then a wrong KV load goes unnoticed.
    "initializer_range": 0.08,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}

# vLLM's attention kernels are compiled here for head sizes 64 and 128 only.
MODELS = {
    "llama": {"model_type": "llama", "head_dim": 64},
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "sliding_window": 256,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "llama4": {
        "model_type": "llama4_text",
        "head_dim": 64,
        "attention_chunk_size": 512,
        "no_rope_layers": [1, 0] * 2,
        "intermediate_size_mlp": 256,
        "moe_layers": [],
        "interleave_moe_layer_step": 0,
        "num_local_experts": 2,
    },
    "deepseek-v2": {
        "model_type": "deepseek_v2",
        "num_hidden_layers": 2,
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,  # both layers are dense
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "moe_layer_freq": 1,
        "n_group": 1,
        "topk_group": 1,
        **EXPERTS,
    },
    "qwen3-next": {
        "model_type": "qwen3_next",
        "dtype": "bfloat16",
        "head_dim": 64,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "shared_expert_intermediate_size": 128,
        **EXPERTS,
    },
}


def write(folder: Path, settings: dict) -> None:
    # Imported late, so that a run with nothing to do returns at once.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**{**COMMON, **settings})
    partial = folder.with_suffix(".partial")
    AutoModelForCausalLM.from_config(config, dtype=config.dtype).save_pretrained(partial)
    partial.rename(folder)


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    for name, settings in MODELS.items():
        folder = Path(sys.argv[1], name)
        if not folder.exists():
            write(folder, settings)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # These fetch each file by name. Not every mirror can list a repository, as `snapshot_download` asks.
    for part in AutoTokenizer, AutoModelForCausalLM:
        part.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


if __name__ == "__main__":
    main()
