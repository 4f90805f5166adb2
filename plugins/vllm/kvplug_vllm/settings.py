"""Which of vLLM's settings and weights go into the keys. tests/engine/not_in_keys.txt lists the other settings."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import kvplug
from kvplug.connector import Weights
from kvplug_vllm import releases
from kvplug_vllm.internals import interface

with interface():
    import vllm
    from vllm import envs

# These are in every key, so adding a name here would change the keys of all that users have stored.
ALWAYS = {
    "model_config": "dtype quantization quantization_config code_revision model_impl convert disable_sliding_window",
    "cache_config": "cache_dtype kv_cache_dtype_skip_layers mamba_cache_dtype mamba_ssm_cache_dtype "
    "kv_sharing_fast_prefill use_replayssm use_kda_recoverssm",
    "lora_config": "lora_dtype target_modules enable_tower_connector_lora",
    "speculative_config": "method model subfolder num_speculative_tokens quantization kv_cache_dtype",
}
MEDIA = "mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method mm_encoder_attn_dtype"

# In a key only when they differ from these defaults.
FIELDS_IF_CHANGED: dict[str, Any] = {
    "model_config.model_class_overrides": {},
    "attention_config.use_non_causal": False,
    "cache_config.sliding_window_cache_dtype": None,
    "lora_config.enable_embedding_modules": False,
    "lora_config.enable_mixed_moe_lora_format": False,
    "lora_config.enable_moe_shared_loras": False,
    "speculative_config.code_revision": None,
    "speculative_config.speculator_options": None,
    "speculative_config.use_heterogeneous_vocab": False,
    # With these, vLLM's own cache may give a request a draft's KV that was computed for another next token.
    "speculative_config.disable_eagle_block_drop": False,
    "speculative_config.disable_lookahead_block_hashes": False,
}
VARIABLES_IF_CHANGED = {
    # Another order of the bytes in a block
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": False,
    # Quantisation beyond the checkpoint's
    "VLLM_DEEPEPLL_NVFP4_DISPATCH": False,
    "VLLM_FP8_MOE_REQUANT": "none",
    "VLLM_FP8_MOE_REQUANT_ACT": "a8w4",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG": None,
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": None,
    "VLLM_MARLIN_INPUT_DTYPE": None,
    "VLLM_ROCM_AITER_MEGA_MOE_FUSE_SHARED_EXPERTS": False,
    "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT": "",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "NONE",
    "VLLM_ROCM_USE_AITER_FP4BMM": False,
    "VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4": None,
    "VLLM_ROCM_USE_AITER_MOE_SITUV2": "auto",
    # Another computation
    "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM": False,
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "",
}

# With any other format, a plugin's too, the weights come from a URI, another process, or a copy made earlier.
_FORMATS_OF_OWN_FILES = ("auto", "hf", "mistral", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
_FORMATS_OF_OTHER_OWN_FILES = ("pt", "sharded_state", "runai_streamer_sharded")
"""These formats ignore the safetensors that "auto" would read from the same folder."""
_LOADER_TUNING = (
    "enable_multithread_load",
    "num_threads",
    "enable_weights_track",
    "distributed",
    "concurrency",
    "memory_limit",
)
# vLLM's own entries in additional_config, which choose kernels. A platform's plugin may put anything there.
_KERNEL_CHOICE = re.compile(r"decode_backend|(gdn|kda)_\w+")


def weights_of(config: Any) -> list[Weights]:
    """Lists the model's weights, then a draft model's, then any other files that change the KV."""
    weights = [_weights(model, load) for model, load in _models(config)]
    media = config.model_config.multimodal_config
    return weights + ([Weights(media.mm_encoder_fp8_scale_path)] if media and media.mm_encoder_fp8_scale_path else [])


def settings_of(config: Any) -> dict[str, Any]:
    def chosen(parent: Any, section: str, names: str) -> dict[str, Any]:
        part = getattr(parent, section)
        return {name: getattr(part, name) for name in names.split() if part and releases.has(f"{section}.{name}")}

    model = config.model_config
    settings: dict[str, Any] = {part: chosen(config, part, names) for part, names in ALWAYS.items()}
    settings |= {
        "vllm": vllm.__version__,
        "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        "media": chosen(model, "multimodal_config", MEDIA),
        # The Hugging Face configs, with overrides such as RoPE's. They go through JSON, since their dicts may have keys
        # of several types, which cannot be sorted.
        "models": [json.loads(json.dumps(each.hf_config.to_dict(), default=_plain)) for each, _ in _models(config)],
    }
    # These kinds of RoPE choose their frequencies by the model's length.
    if re.search(r"'(longrope|su|dynamic)'", str(settings["models"])):
        settings["max_model_len"] = model.max_model_len
    settings.update(_changed(config))
    for name, (each, load) in zip(("loader", "draft loader"), _models(config), strict=False):
        if choice := _choice_of_files(each, load):
            # A digest, since a loader's config may hold credentials and `kvplug status` shows settings.
            settings[name] = hashlib.sha256(json.dumps(choice, sort_keys=True, default=_plain).encode()).hexdigest()
    return dict(json.loads(json.dumps(settings, default=_plain)))


def settings_of_groups(kv_config: Any) -> dict[str, Any]:
    """Marks an engine that recomputes a window after a hit, since all its KV after that hit is approximate."""
    is_replayed = any(group.prefix_replay_tokens for group in releases.groups(kv_config))
    return {"replays windows": True} if is_replayed else {}


def without_paths(settings: Mapping[str, Any], *, of_draft: bool) -> dict[str, Any]:
    """Drops the model's path from the settings, when `model_name` is set. The revision still covers the files."""
    models = [dict(model) for model in settings["models"]]
    speculative = dict(settings["speculative_config"])
    _drop_paths(models[0])
    # A model that drafts for itself has its own path as the draft model.
    if of_draft or speculative.get("model") == settings["models"][0].get("_name_or_path"):
        speculative.pop("model", None)
        for model in models[1:]:
            _drop_paths(model)
    return {**settings, "models": models, "speculative_config": speculative}


def _drop_paths(config: dict[str, Any]) -> None:
    """Removes the path that transformers notes in a config, and in the configs of a model's parts."""
    config.pop("_name_or_path", None)
    for name, part in config.items():
        if isinstance(part, dict):
            _drop_paths(copy := dict(part))
            config[name] = copy


def _changed(config: Any) -> Iterator[tuple[str, Any]]:
    for path, default in FIELDS_IF_CHANGED.items():
        section = path.partition(".")[0]
        if (part := getattr(config, section)) and (value := releases.setting(path, part, default)) != default:
            yield path, value
    for name, default in VARIABLES_IF_CHANGED.items():
        if (value := releases.setting(name, envs, default)) != default:
            yield name, value
    if (shares := (parallel := config.parallel_config).decode_context_parallel_size) > 1:
        # These say which tokens a rank's block has.
        draft = releases.has("speculative_config.draft_decode_context_parallel_size") and config.speculative_config
        draft_shares = draft.draft_decode_context_parallel_size if draft else None
        yield "decode context parallelism", (shares, parallel.cp_kv_cache_interleave_size, draft_shares)
    if config.cache_config.use_replayssm:
        # Both shape the buffers inside a state's opaque page.
        buffers = config.cache_config.replayssm_buffer_len, config.mamba_config.backend.name == "FLASHINFER"
        if buffers != (16, False):
            yield "replay buffers", buffers
    additional = config.additional_config
    if not isinstance(additional, dict):
        yield "additional_config", _plain(additional)
    elif unknown := {name: value for name, value in additional.items() if not _KERNEL_CHOICE.fullmatch(name)}:
        yield "additional_config", unknown


def _models(config: Any) -> Iterator[tuple[Any, Any]]:
    yield config.model_config, config.load_config
    if (speculative := config.speculative_config) and speculative.draft_model_config not in (None, config.model_config):
        yield speculative.draft_model_config, speculative.draft_load_config or config.load_config


def _weights(model: Any, load: Any) -> Weights:
    name = model.model_weights or model.model
    from_files = (
        load.load_format in (*_FORMATS_OF_OWN_FILES, *_FORMATS_OF_OTHER_OWN_FILES)
        # A pattern of shards may lead out of the folder whose files are fingerprinted.
        and os.sep not in (_extra_config(load).get("pattern") or "")
        # Only Hugging Face's cache is searched for a name, and it may hold other weights under that name.
        and not (envs.VLLM_USE_MODELSCOPE and not os.path.exists(name))
    )
    return Weights(name, model.revision, load.download_dir, from_files)


def _choice_of_files(model: Any, load: Any) -> dict[str, Any]:
    """Returns the settings that make the loader read other weights than it would by default."""
    choice = {name: value for name, value in _extra_config(load).items() if name not in _LOADER_TUNING}
    if load.load_format in _FORMATS_OF_OTHER_OWN_FILES and _has_plain_safetensors(_weights(model, load)):
        choice["load_format"] = load.load_format
    return choice


def _extra_config(load: Any) -> dict[str, Any]:
    extra = load.model_loader_extra_config
    return dict(extra.to_serializable() if hasattr(extra, "to_serializable") else extra or {})


def _has_plain_safetensors(weights: Weights) -> bool:
    try:
        folder = kvplug.WeightFiles.find(weights.name, revision=weights.revision, cache_dir=weights.cache_dir).folder
    except kvplug.InputError:
        return False
    return any("-rank-" not in file.name for file in folder.glob("*.safetensors"))


def _plain(value: object) -> object:
    """Turns a value that JSON cannot hold into one that is the same in every process."""
    return sorted(map(str, value)) if isinstance(value, set) else re.sub(r" at 0x\w+", "", str(value))
