"""Decides whether one call of `generate` computes the KV that its tokens alone would give."""

from collections.abc import Mapping
from typing import Any

import torch

# Arguments of `generate` that are not in its config, and do not change the KV. Any other argument might.
_HARMLESS = {
    "attention_mask",
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
    "tokenizer",
}
# Settings that change the prompt, manage the cache themselves, or report on every token of the prompt.
_CONFLICTING = (
    "assistant_early_exit",
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)


class Call:
    def __init__(self, model: Any, input_ids: Any, arguments: Mapping[str, Any]) -> None:
        self._model, self._input_ids, self._arguments = model, input_ids, arguments

    @property
    def rows(self) -> int:
        """How many times `generate` repeats the prompt."""
        return max(self._setting("num_beams") or 1, self._setting("num_return_sequences") or 1)

    def obstacle(self) -> str | None:
        """Why this call must run without the cache, if it must."""
        model, ids = self._model, self._input_ids
        for name, value in self._arguments.items():
            if value is not None and name not in _HARMLESS and not hasattr(model.generation_config, name):
                return f"it has the argument `{name}`"
        for name in _CONFLICTING:
            if self._setting(name):
                return f"it sets `{name}`"
        if self._setting("use_cache") is False:
            return "it sets `use_cache=False`"
        if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or len(ids) != 1:
            return "it is not for exactly one prompt"
        if model.training or torch.is_autocast_enabled(model.device.type):
            return "the model is in training mode or under autocast"
        return "its attention mask hides tokens" if self._hides_tokens() else None

    def _hides_tokens(self) -> bool:
        if (mask := self._arguments.get("attention_mask")) is not None:
            return bool(mask.shape != self._input_ids.shape or not (mask == 1).all())
        # Without a mask, `generate` hides padding, unless that is also an end-of-text token.
        padding, ends = self._setting("pad_token_id"), self._setting("eos_token_id")
        if padding is None or (ends is not None and int(padding) in torch.as_tensor(ends).flatten().tolist()):
            return False
        return bool((self._input_ids == int(padding)).any())

    def _setting(self, name: str) -> Any:
        if name in self._arguments:
            return self._arguments[name]
        given = getattr(self._arguments.get("generation_config"), name, None)
        return getattr(self._model.generation_config, name, None) if given is None else given
