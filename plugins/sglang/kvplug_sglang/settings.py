"""Which of SGLang's settings and weights go into the keys. tests/engine/not_in_keys.txt lists the other settings."""

import json
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import kvplug
from kvplug.connector import Weights

# These are in every key, so adding a name here would make all stored chunks miss.
ARGUMENTS = """
    device dtype model_impl json_model_override_args weight_version enable_deterministic_inference mm_process_config
    quantization modelopt_quant quantize_and_serve rl_quant_profile
    kv_cache_dtype indexer_kv_cache_dtype qsa_indexer_dtype mamba_ssm_dtype
    attention_backend prefill_attention_backend decode_attention_backend
    training_free_loop inkling2_loop_num_passes inkling2_loop_share_cache
    speculative_algorithm speculative_draft_model_quantization speculative_draft_attention_backend
    speculative_draft_kv_cache_dtype model_loader_extra_config kt_method kt_num_gpu_experts
""".split()  # noqa: SIM905

# Each names files, which count as weights.
FILE_ARGUMENTS = (
    "quantization_param_path",
    "decrypted_config_file",
    "decrypted_draft_config_file",
    "kt_weight_path",
    "modelopt_checkpoint_restore_path",
    "uno_lora_path",
)

# In a key only when the user gives another value than the default.
ARGUMENTS_IF_CHANGED = (
    # Another model, or other inputs to it
    "forward_hooks",
    "model_config_parser",
    "experts_shared_outer_loras",
    "enable_precise_embedding_interpolation",
    "enable_token_space_processor",
    "image_processor_backend",
    "disable_fast_image_processor",
    # Approximations, and quantisation beyond the checkpoint's
    "enable_decoder_swa_bounded_replay",
    "enable_encoder_swa_bounded_replay",
    "enable_flashindexer",
    "enable_quant_communications",
    "enable_w4a4_mxfp4_megamoe",
    "kt_max_deferred_experts_per_token",
    # Other contents of a page, or other tokens on each rank
    "cp_kv_layout",
    "dsv4_attn_backend",
    "enable_deepseek_v4_fp4_indexer",
    "enable_dsa_cache_layer_split",
    "enable_dsa_fp4_indexer",
    "enable_dsa_fused_indexer",
    "enable_fp4_indexer",
    "enable_kv_cache_sharding",
    "enable_page_major_kv_layout",
    "enable_scattered_sconv",
    "enable_unified_memory",
    # Another KV of the draft model
    "enable_multi_layer_eagle",
    "speculative_draft_window_size",
)
VARIABLES_IF_CHANGED = (
    # Another model, or other inputs to it
    "SGLANG_DISABLED_MODEL_ARCHS",
    "SGLANG_EXTERNAL_MM_MODEL_ARCH",
    "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE",
    "SGLANG_EXTERNAL_MODEL_PACKAGE",
    "SGLANG_IMAGE_MAX_PIXELS",
    "SGLANG_RESIZE_RESAMPLE",
    "SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS",
    "SGLANG_SIMULATE_UNIFORM_EXPERTS",
    # Approximations
    "SGLANG_MINICPM_DENSE_AS_SPARSE",
    "SGLANG_MINICPM_FORCE_DENSE",
    "SGLANG_MINIMAX_M3_INDEX_TOPK_FREQ",
    "SGLANG_SKIP_SOFTMAX_DECODE_THRESHOLD_SCALE_FACTOR",
    "SGLANG_SKIP_SOFTMAX_PREFILL_THRESHOLD_SCALE_FACTOR",
    # Quantisation beyond the checkpoint's
    "SGLANG_CPU_QUANTIZATION",
    "SGLANG_ENABLE_MINIMAX_M3_AMD_QUICK_REDUCE_INT4",
    "SGLANG_FP4_IGNORED_LAYERS",
    "SGLANG_FP8_IGNORED_LAYERS",
    "SGLANG_HUMMING_INPUT_QUANT_CONFIG",
    "SGLANG_HUMMING_ONLINE_QUANT_CONFIG",
    "SGLANG_INT4_WEIGHT",
    "SGLANG_NVFP4_CKPT_FP8_GEMM_IN_ATTN",
    "SGLANG_NVFP4_ONLINE_DENSE_LINEAR",
    "SGLANG_ROCM_GDN_ONLINE_MXFP4",
    "SGLANG_ROCM_MUSE_A4W4_MOE",
    # Other contents of a page
    "SGLANG_AITER_KV_CACHE_LAYOUT",
    "SGLANG_DISABLE_AITER_FUSED_FP8_DSA_INDEXER",
    "SGLANG_DISABLE_DSA_INDEXER_FUSION",
    "SGLANG_DSA_HIP_DISABLE_PRESHUFFLE",
    "SGLANG_DSV4_COMPRESSED_KV_LAYOUT",
    "SGLANG_DSV4_COMPRESS_STATE_DTYPE",
    "SGLANG_DSV4_KV_LAYOUT",
    "SGLANG_DSV4_UNIFIED_KV_FP8",
    "SGLANG_HACK_FLASHMLA_BACKEND",
    "SGLANG_HIP_DSV41_INDEX_K_PAGE8",
    "SGLANG_MAMBA_CONV_DTYPE",
    "SGLANG_MINIMAX_M3_AMD_KV_FORMAT",
    "SGLANG_NPU_USE_MLAPO",
    "SGLANG_OPT_MINIMAX_M3_FP8_INDEX_CACHE",
    "SGLANG_OPT_SM120_DIRECT_SWA_KV",
    "SGLANG_OPT_USE_ONLINE_COMPRESS",
    "SGLANG_USE_HND_KVCACHE",
    # Another KV of the draft model
    "SGLANG_NPU_GLM_DSPARK_APPLY_QUAROT_TO_DRAFT",
    "SGLANG_SPEC_SKIP_ZERO_STEP_DRAFT_EXTEND",
)

# With any other format the weights come from a URI, another process, or a copy made earlier.
_FORMATS_OF_OWN_FILES = (
    "auto",
    "bitsandbytes",
    "fastsafetensors",
    "flash_rl",
    "gguf",
    "instanttensor",
    "layered",
    "mistral",
    "runai_streamer",
    "safetensors",
)
_FORMATS_OF_OTHER_OWN_FILES = ("pt", "sharded_state")
"""These formats ignore the safetensors files that "auto" would read from the same folder."""


def weights_of(given: Mapping[str, Any], attached_at_launch: bool) -> list[Weights]:
    """The model's weights, then a draft model's, and then other files that change the KV."""
    own_formats = (*_FORMATS_OF_OWN_FILES, *_FORMATS_OF_OTHER_OWN_FILES)
    from_files = (
        attached_at_launch
        and given["load_format"] in own_formats
        # The weights then come from a daemon, which may have read them long ago.
        and given["weight_cache_mode"] != "client"
        and not (given["custom_weight_loader"] or given["checkpoint_engine_wait_weights_before_ready"])
    )
    weights = [Weights(given["model_path"], given["revision"], given["download_dir"], from_files)]
    if draft := given["speculative_draft_model_path"]:
        from_files = (given["speculative_draft_load_format"] or given["load_format"]) in own_formats
        weights.append(Weights(draft, given["speculative_draft_model_revision"], given["download_dir"], from_files))
    # SGLang's keys name these adapters by their paths. Those that are loaded later get random ids.
    weights += [Weights(_path_of(adapter)) for adapter in given["lora_paths"] or ()]
    return weights + [Weights(path) for name in FILE_ARGUMENTS if (path := given[name])]


def settings_of(
    given: Mapping[str, Any], launched: Any, envs: Any, version: str, optional: Iterable[str]
) -> dict[str, Any]:
    """`given` are the arguments as SGLang has resolved them, and `launched` as the user gave them.

    Raises `KeyError` or `AttributeError` if SGLang lacks a setting that is not `optional`.
    """
    absent = {name for name in optional if name not in given and not hasattr(envs, name)}
    settings = {name: given[name] for name in ARGUMENTS if name not in absent}
    settings |= {"stages": os.environ.get("SGLANG_PP_LAYER_PARTITION"), "sglang": version}
    settings.update(_changed(given, launched, envs, absent))
    return dict(json.loads(json.dumps(settings, default=str)))


def _changed(given: Mapping[str, Any], launched: Any, envs: Any, absent: Container[str]) -> Iterator[tuple[str, Any]]:
    defaults = type(launched)(model_path=launched.model_path)
    for name in ARGUMENTS_IF_CHANGED:
        if name not in absent and getattr(launched, name) != getattr(defaults, name):
            yield name, given[name]
    # Where it can, SGLang turns this on by default. Other arguments make it choose False.
    if given["enable_decoder_swa_bounded_replay"] is False:
        yield "enable_decoder_swa_bounded_replay", False
    for name in VARIABLES_IF_CHANGED:
        variable = None if name in absent else getattr(envs, name)
        if variable is not None and variable.is_set() and variable.get() != variable._resolve_default():  # noqa: SLF001
            yield name, variable.get()
    if given["load_format"] in _FORMATS_OF_OTHER_OWN_FILES and _has_plain_safetensors(given):
        yield "load_format", given["load_format"]


def _has_plain_safetensors(given: Mapping[str, Any]) -> bool:
    try:
        files = kvplug.WeightFiles.find(
            given["model_path"], revision=given["revision"], cache_dir=given["download_dir"]
        )
    except kvplug.InputError:
        return False
    return any("-rank-" not in file.name for file in files.folder.glob("*.safetensors"))


def _path_of(adapter: Any) -> str:
    return str(adapter["lora_path"] if isinstance(adapter, Mapping) else adapter.lora_path)
