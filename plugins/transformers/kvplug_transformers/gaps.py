"""Computes the tokens between a prompt's loaded segments, and joins them all in one cache."""

import inspect
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from kvplug_transformers.tensors import CACHE_ARGUMENT, CacheShape, append, by_token, reorder

Layers: TypeAlias = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, as `by_token` gives them."""

# With more tokens than this, one pass for each gap costs little more, and the mask for a single pass would be large.
MAX_TOKENS_IN_ONE_PASS = 512
# These settings depend on a token's place in the cache, at distances too long for `can_fill_at_once` to test.
_SETTINGS_BY_PLACE = re.compile(r"window|attention_chunk|alibi|temperature|llama_4")


def fill_in_turn(model: Any, state: Any, input_ids: torch.Tensor, loaded: Sequence[range], layers: Layers) -> None:
    """Extends `state` to the end of the last `loaded` range, with one forward pass for each gap.

    `layers` has the KV of the `loaded` ranges.
    """
    row = 0
    for part in loaded:
        if (start := state.get_seq_length()) < part.start:
            forward(model, state, input_ids[:, start : part.start], range(start, part.start))
        own, row = slice(row, row + len(part)), row + len(part)
        append(state, [(keys[own], values[own]) for keys, values in layers], len(input_ids))


def fill_at_once(model: Any, state: Any, input_ids: torch.Tensor, loaded: Sequence[range], layers: Layers) -> None:
    """Like `fill_in_turn`, but in one pass.

    The gaps come after the segments in the cache, and a mask hides later tokens.
    """
    given = [*range(state.get_seq_length()), *(position for part in loaded for position in part)]
    gaps = sorted(set(range(loaded[-1].stop)).difference(given))
    append(state, layers, len(input_ids))
    if gaps:
        positions = torch.tensor(given + gaps, device=model.device)
        is_later = positions > positions[len(given) :, None]
        mask = is_later.to(model.dtype) * torch.finfo(model.dtype).min
        forward(model, state, input_ids[:, gaps], gaps, mask.expand(len(input_ids), 1, -1, -1))
        reorder(state, positions.argsort())


def can_fill_at_once(model: Any, shape: CacheShape) -> bool:
    """Whether `fill_at_once` gives this model the same KV as a plain pass. The model must respect a custom mask."""
    config = model.config.get_text_config()
    if config._attn_implementation not in ("sdpa", "eager") or _has_setting_by_place(config.to_dict()):  # noqa: SLF001
        return False
    input_ids = torch.arange(12, device=model.device)[None] * (config.vocab_size // 12)
    plain, joined, loaded = shape.empty_cache(), shape.empty_cache(), [range(2, 6), range(8, 12)]
    rows = [position for part in loaded for position in part]
    try:
        forward(model, plain, input_ids, range(12))
        fill_at_once(model, joined, input_ids, loaded, [(keys[rows], values[rows]) for keys, values in by_token(plain)])
    except Exception:  # noqa: BLE001 - the model's own code may raise anything at such a mask
        return False
    tolerance = max(1e-4, 4 * torch.finfo(model.dtype).eps)
    pairs = (
        pair for layers in zip(by_token(plain), by_token(joined), strict=True) for pair in zip(*layers, strict=True)
    )
    return all((one - other).float().norm() <= tolerance * one.float().norm() for one, other in pairs)


def forward(
    model: Any, state: Any, input_ids: torch.Tensor, positions: Sequence[int], mask: torch.Tensor | None = None
) -> None:
    rows, device = len(input_ids), model.device
    optional = {"logits_to_keep": 1, "position_ids": torch.tensor([positions], device=device).expand(rows, -1)}
    if mask is None:
        mask = torch.ones(rows, state.get_seq_length() + len(positions), dtype=torch.long, device=device)
    # PEFT's wrapper passes on whatever it is given.
    known = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
    with torch.no_grad():
        model(
            input_ids=input_ids,
            attention_mask=mask,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in known},
            **{CACHE_ARGUMENT: state},
        )


def _has_setting_by_place(settings: dict[str, Any]) -> bool:
    return any(
        _has_setting_by_place(value) if isinstance(value, dict) else value and _SETTINGS_BY_PLACE.search(str(name))
        for name, value in settings.items()
        if name != "max_window_layers"  # Qwen has this setting even without a window
    )
