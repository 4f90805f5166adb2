"""Refuses models whose KV for a prefix depends on more than that prefix."""

from collections.abc import Iterator, Mapping
from typing import Any

import kvplug


def refuse_long_rope(model: Any) -> None:
    """`model` is SGLang's `ModelConfig`. LongRoPE changes frequencies once any position in a batch is past a limit."""
    config = model.hf_text_config.to_dict()
    for rope in _long_ropes([config.get("rope_parameters"), config.get("rope_scaling")]):
        # SGLang's models differ in where they read the limit.
        limits = [each.get("original_max_position_embeddings") for each in (rope, config)]
        limit = min(filter(None, limits), default=config.get("max_position_embeddings", 0))
        if model.context_len > limit:
            raise kvplug.ConfigError(
                f"kvplug cannot serve LongRoPE with a context of {model.context_len} tokens: the KV of a prefix "
                f"depends on whether any request in its batch is longer than {limit}. Set --context-length {limit}"
            )


def _long_ropes(candidates: list[Any]) -> Iterator[Mapping[str, Any]]:
    """A config may have one RoPE for each kind of layer."""
    for rope in candidates:
        if isinstance(rope, Mapping):
            if {rope.get("rope_type"), rope.get("type")} & {"longrope", "su"}:
                yield rope
            yield from _long_ropes(list(rope.values()))
