"""Presents transformers' KV tensors as kvplug's blocks. Every use of transformers' cache classes is here."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import kvplug

_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT = "cache" if "cache" in _PARAMETERS else "past_key_values"

_PROBE_TOKENS = 4


class CacheShape:
    """What a model's cache holds, learnt from a forward pass over a few tokens, since configs do not say reliably."""

    def __init__(self, model: Any) -> None:
        _refuse_unsupported(model)
        self._config = model.config
        first, second = (self._probe(model, tokens) for tokens in ([0, 1, 2, 3], [0, 1, 4, 5]))
        for one, other in zip(first, second, strict=True):
            if (one[:, :, :2] - other[:, :, :2]).float().norm() > 0.05 * one[:, :, :2].float().norm():
                raise _unsupported(model, "a token's KV depends on later tokens")
        self._samples = first

    @property
    def heads_and_sizes(self) -> list[tuple[int, int]]:
        return [(tensor.shape[1], tensor.shape[3]) for tensor in self._samples]

    @property
    def dtype(self) -> torch.dtype:
        if len(dtypes := {tensor.dtype for tensor in self._samples}) > 1:
            raise kvplug.LayoutError("its KV has several dtypes")
        return dtypes.pop()

    def empty_cache(self) -> Any:
        cache = DynamicCache(config=self._config)
        # A sliding layer drops old tokens, which another prompt may need. The model's masks still apply the window.
        cache.layers = [DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer for layer in cache.layers]
        return cache

    def empty_tensors(self, tokens: int) -> list[torch.Tensor]:
        return [t.new_empty((1, t.shape[1], tokens, t.shape[3])) for t in self._samples]

    def filled_cache(self, tensors: Sequence[torch.Tensor], tokens: int, rows: int) -> Any:
        cache = self.empty_cache()
        views = [tensor[:, :, :tokens].expand(rows, -1, -1, -1) for tensor in tensors]
        for layer, keys, values in zip(attention_layers(cache), views[::2], views[1::2], strict=True):
            # Not through `update`, which would copy them once more.
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        return cache

    def _probe(self, model: Any, tokens: list[int]) -> list[torch.Tensor]:
        cache = self.empty_cache()
        for layer in cache.layers:
            if type(layer) is not DynamicLayer and type(layer).__name__ != "DummyLayer":
                raise _unsupported(model, f"its cache has a {type(layer).__name__}, which is not plain attention")
        with torch.no_grad():
            model(input_ids=torch.tensor([tokens], device=model.device), use_cache=True, **{CACHE_ARGUMENT: cache})
        tensors = [tensor for layer in attention_layers(cache) for tensor in (layer.keys, layer.values)]
        if not tensors or any(t is None or t.dim() != 4 or t.shape[::2] != (1, _PROBE_TOKENS) for t in tensors):
            raise _unsupported(model, "its cache does not hold one entry a token")
        if len({tensor.device for tensor in tensors}) > 1:
            raise _unsupported(model, "it is spread over several devices")
        return tensors


def first_row(cache: Any) -> list[torch.Tensor]:
    """Keys and values of each layer in turn, shaped [1, heads, tokens, head size]."""
    return [tensor[:1].contiguous() for layer in attention_layers(cache) for tensor in (layer.keys, layer.values)]


def by_token(cache: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each layer's keys and values for the first row, shaped [tokens, heads, head size]."""
    return [(layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1)) for layer in attention_layers(cache)]


def append(cache: Any, layers: Sequence[tuple[torch.Tensor, torch.Tensor]], rows: int) -> None:
    """Adds tokens, given as `by_token` gives them, to every row."""
    for layer, tensors in zip(attention_layers(cache), layers, strict=True):
        layer.update(*(tensor.transpose(0, 1).expand(rows, -1, -1, -1) for tensor in tensors))


def reorder(cache: Any, tokens: torch.Tensor) -> None:
    for layer in attention_layers(cache):
        layer.keys, layer.values = layer.keys.index_select(2, tokens), layer.values.index_select(2, tokens)


def as_blocks(tensors: Sequence[torch.Tensor], block_size: int) -> kvplug.PagedKV:
    """Tokens run along axis 2, so each head is a region, in which blocks follow one another."""
    regions = []
    for index, tensor in enumerate(tensors):
        _, heads, tokens, head_size = tensor.shape
        token_bytes = head_size * tensor.element_size()
        length = block_size * token_bytes
        offsets = (head * tokens * token_bytes for head in range(heads))
        regions += [kvplug.Region(tensor, offset, length, length, layer=index // 2) for offset in offsets]
    block_count = tensors[0].shape[2] // block_size
    return kvplug.PagedKV.from_regions(regions, block_size, block_count=block_count, format="layer, k/v, head, token")


def attention_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if type(layer) is DynamicLayer]


def _refuse_unsupported(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise _unsupported(model, "it is an encoder-decoder")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise _unsupported(model, "some of its weights are offloaded")
    for module in model.modules():
        rope = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope or "longrope" in rope:
            raise _unsupported(model, f"with RoPE of type {rope} a prefix's KV depends on the length of the prompt")
        if hasattr(module, "rope_deltas"):
            raise _unsupported(model, "it keeps position offsets outside its cache")


def _unsupported(model: Any, reason: str) -> kvplug.LayoutError:
    return kvplug.LayoutError(f"kvplug cannot reuse prefixes for this {type(model).__name__}: {reason}")
