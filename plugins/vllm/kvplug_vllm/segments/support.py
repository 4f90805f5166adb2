"""Which engines can use segments, and what the segments need from vLLM's config."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

import kvplug
from kvplug_vllm import releases
from kvplug_vllm.facts import Engine
from kvplug_vllm.internals import interface
from kvplug_vllm.plugin import SCHEDULER_CLASS
from kvplug_vllm.support import has_our_scheduler


class Settings(NamedTuple):
    marker: int | None
    recomputed: int
    probe_token: int
    longest_prompt: int

    @classmethod
    def of(cls, config: Any, own: kvplug.Config) -> "Settings":
        model = config.model_config
        marker = _token_id(model, own.segment_marker) if isinstance(own.segment_marker, str) else own.segment_marker
        return cls(marker, own.segment_recompute_tokens, model.get_vocab_size() // 2, model.max_model_len)


def why_not(config: Any, engine: Engine) -> str | None:
    return next(_reasons(config, engine), None)


def _reasons(config: Any, engine: Engine) -> Iterator[str]:
    model, parallel = config.model_config, config.parallel_config
    if not releases.has("segments"):
        yield "segments need vLLM 0.35 or later"
    if not has_our_scheduler(config):
        yield f"vLLM was started without --scheduler-cls {SCHEDULER_CLASS}"
    unsupported = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "micro-batching": parallel.use_ubatching,
        "speculative decoding": config.speculative_config,
        "a pooling model": model.runner_type == "pooling",
        "returning routed experts": config.aux_output_config.enabled,
        "recurrent layers": engine.has_state,
        "sliding windows": any(group.window for group in engine.groups),
        "several kinds of layers": len(engine.groups) > 1,
        "MLA": model.use_mla,
        "M-RoPE": model.uses_mrope,
        "RoPE that depends on the prompt's length": any(
            re.search("dynamic|longrope", str(each.get("rope_type"))) for each in _ropes(model).values()
        ),
    }
    yield from (f"segments do not work with {name}" for name, is_used in unsupported.items() if is_used)


def frequencies(config: Any) -> list[torch.Tensor]:
    """Computes the frequencies of each RoPE in the model's config.

    They cannot be read from the model, which has no rotary module of vLLM's if it runs through transformers.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    model, found = config.model_config, []
    for layer_type, rope in _ropes(model).items():
        if compute := ROPE_INIT_FUNCTIONS.get(rope.get("rope_type")):
            found.append(compute(model.hf_text_config, "cpu", layer_type=layer_type)[0])
        elif "rope_theta" in rope:
            size = int(model.get_head_size() * rope.get("partial_rotary_factor", 1))
            found.append(rope["rope_theta"] ** -(torch.arange(0, size, 2, device="cpu") / size))
    return found


def _ropes(model: Any) -> dict[str | None, Any]:
    """Returns the RoPE parameters by type of layer, or under None if the config has only one set."""
    ropes = getattr(model.hf_text_config, "rope_parameters", None) or {}
    return {name: rope for name, rope in ropes.items() if isinstance(rope, Mapping)} or {None: ropes}


def _token_id(model: Any, marker: str) -> int:
    with interface():
        from vllm.tokenizers import cached_tokenizer_from_config

        tokenizer = cached_tokenizer_from_config(model)
    if tokenizer is None:
        raise kvplug.ConfigError("vLLM runs without a tokenizer, so segment_marker must be a token's id, not its text")
    # The marker must be a special token, since any other could merge with the text beside it.
    added = tokenizer.get_added_vocab()
    if marker not in added:
        examples = ", ".join(list(added)[-5:])
        raise kvplug.ConfigError(f"segment_marker {marker!r} is not one of the model's special tokens: {examples}, ...")
    return int(added[marker])
