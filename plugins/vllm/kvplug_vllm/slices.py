"""With `tp_shards`, each group is cut by its KV heads into slices that are the same at any tensor-parallel size."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import kvplug
from kvplug_vllm.facts import Group

LAYOUT = "LBHNC"
"""In this layout each head's tokens lie together. NIXL asks for the same layout."""

_PLAIN_KV = ("NONE", "FP8_PER_TENSOR")
_HEAD_COUNTS = re.compile(r"(key_value|kv)_heads?$|heads_in_group|query_groups")


def check_setup(config: Any, shards: int) -> None:
    parallel, speculative = config.parallel_config, config.speculative_config
    if shards % parallel.tensor_parallel_size:
        raise _refusal(f"the tensor-parallel size, {parallel.tensor_parallel_size}, does not divide {shards}")
    if parallel.decode_context_parallel_size > 1:
        raise _refusal("decode context parallelism divides a block's tokens among the ranks")
    if speculative and speculative.draft_tensor_parallel_size not in (None, parallel.tensor_parallel_size):
        raise _refusal("the draft model has another tensor-parallel size than the model")


def cut(
    group: Group,
    pages: Mapping[str, torch.Tensor],
    specs: Mapping[str, Any],
    options: Mapping[str, Any],
    config: Any,
    rank: kvplug.Rank,
    shards: int,
) -> dict[str, kvplug.PagedKV]:
    """Returns this rank's slices of a group.

    The axes of `pages` are [block, kernel block, head, token, content], and `options` are arguments for `PagedKV`.
    """
    if group.recurrent:
        raise _refusal("a recurrent layer's state cannot be cut by heads")
    if group.is_at_prompt_end:
        raise _refusal("a DFlash draft's window is not supported")
    if group.replicated:
        return {group.name: kvplug.PagedKV(pages, **options, tp_slice=kvplug.TpSlice(group.name, 0, 1))}
    heads = {layer: _heads_on_all_ranks(layer, specs[layer], own, config, rank.tp_size) for layer, own in pages.items()}
    count = math.gcd(shards, *heads.values())
    # With more ranks than slices, neighbouring ranks have the same slice.
    first, own_count = rank.tp * count // rank.tp_size, max(count // rank.tp_size, 1)
    shapes = [(heads[layer], own.shape[1], *own.shape[3:]) for layer, own in pages.items()]
    options = {**options, "format": f"{options['format']} {shapes}", "layers": list(pages)}
    return {
        f"{group.name}/{first + index}": kvplug.PagedKV.from_regions(
            _regions(pages, index, own_count),
            block_count=min(map(len, pages.values())),
            tp_slice=kvplug.TpSlice(group.name, first + index, count),
            **options,
        )
        for index in range(own_count)
    }


def _regions(pages: Mapping[str, torch.Tensor], index: int, count: int) -> Iterator[kvplug.Region]:
    for layer, own in pages.items():
        for part in own.chunk(count, dim=2)[index].unbind(1):
            yield kvplug.Region(part, 0, part.stride(0) * part.element_size(), part[0].nbytes, layer)


def _heads_on_all_ranks(layer: str, spec: Any, pages: torch.Tensor, config: Any, tp_size: int) -> int:
    if spec.max_tp_shards == 1:
        raise _refusal(f"{layer} is the same on all ranks, and other layers of its group are not")
    if spec.kv_quant_mode.name not in _PLAIN_KV:
        raise _refusal(f"KV quantised as {spec.kv_quant_mode.name} keeps scales or codes beside its heads")
    if spec.num_heads != spec.num_kv_heads and not getattr(spec, "kv_head_major_slots", False):
        raise _refusal(f"the attention backend of {layer} keeps a head's keys apart from its values")
    if not pages[0, 0].is_contiguous():
        raise _refusal(f"the KV of {layer} is ordered by token; set VLLM_KV_CACHE_LAYOUT={LAYOUT}, or leave it unset")
    total: int = config.model_config.get_total_num_kv_heads()
    if spec.num_kv_heads > 1 or total >= tp_size:
        return int(spec.num_kv_heads) * tp_size
    # vLLM does not say how many heads a layer has in all. Wrongly treating two ranks' heads as the same head would give
    # wrong KV.
    if config.speculative_config or len(set(_head_counts(config.model_config.hf_text_config.to_dict()))) > 1:
        raise _refusal("there are more ranks than KV heads, and the layers or the draft may differ in their number")
    return total


def _head_counts(value: object, name: str = "") -> Iterator[object]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _head_counts(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _head_counts(item, name)
    elif value is not None and _HEAD_COUNTS.search(name):
        yield value


def _refusal(reason: str) -> kvplug.ConfigError:
    return kvplug.ConfigError(f"tp_shards cannot be used here: {reason}")
