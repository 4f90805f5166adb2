"""Describes a worker's KV tensors as kvplug's groups."""

from collections.abc import Mapping
from typing import Any

import torch

import kvplug
from kvplug_vllm import releases, slices
from kvplug_vllm.facts import Engine
from kvplug_vllm.internals import interface, own_rank

with interface():
    from vllm import envs
    from vllm.platforms import current_platform


def read_memory(
    engine: Engine, config: Any, kv_config: Any, tensors: Mapping[str, torch.Tensor], tp_shards: int | None
) -> dict[str, kvplug.PagedKV]:
    """Returns a `PagedKV` for each group that has layers in this pipeline stage."""
    memory: dict[str, kvplug.PagedKV] = {}
    with interface():
        modules = layer_modules(config)
        for group in engine.groups:
            if not (layers := pages_of(group.name, kv_config, tensors)):
                continue
            backends = sorted({_backend(modules.get(layer)) for layer in layers})
            options: dict[str, Any] = {
                "block_size": group.block_size,
                "window": group.window,
                "recurrent": group.recurrent,
                "replicated": group.replicated,
                "chunked": group.chunked,
                "trim": group.trim,
                "format": " ".join([_device(), *backends, *_state_order(group.recurrent)]),
            }
            if tp_shards:
                specs = releases.groups(kv_config)[int(group.name)].kv_cache_specs
                memory |= slices.cut(group, layers, specs, options, config, own_rank(), tp_shards)
            else:
                memory[group.name] = kvplug.PagedKV(layers, **options)
    return memory


def layer_modules(config: Any) -> Mapping[str, Any]:
    return config.compilation_config.static_forward_context  # type: ignore[no-any-return]


def pages_of(group: str, kv_config: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns a group's tensors by layer. A layer that shares another layer's KV is left out."""
    engine_group, by_address = releases.groups(kv_config)[int(group)], dict[int, str]()
    for layer in engine_group.layer_names:
        by_address.setdefault(tensors[layer].data_ptr(), layer)
    return {layer: _pages(layer, engine_group.kv_cache_specs[layer], tensors[layer]) for layer in by_address.values()}


def _pages(layer: str, spec: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Views a layer's tensor with the scheduler's blocks along axis 0. A kernel may split each block into several."""
    if isinstance(tensor, torch.Tensor) and tensor.dim() == 4 and spec.num_states % tensor.shape[2] == 0:
        split = spec.num_states // tensor.shape[2]
        if tensor[0].nbytes * split == spec.num_heads * spec.num_states * spec.state_content_size_bytes:
            return torch.unflatten(tensor[: len(tensor) // split * split], 0, (-1, split))
    shape = tuple(getattr(tensor, "shape", ()))
    raise kvplug.LayoutError(f"the KV of {layer} has the shape {shape}, not vLLM's [block, head, token, content]")


def _backend(module: Any) -> str:
    return str(module.get_attn_backend().__name__) if hasattr(module, "get_attn_backend") else ""


def _state_order(is_recurrent: bool) -> list[str]:
    """Names the order of a recurrent state's bytes, which its size does not show. The default order has no name."""
    order = envs.VLLM_SSM_CONV_STATE_LAYOUT
    return [f"conv state {order}"] if is_recurrent and order not in (None, "SD") else []


def _device() -> str:
    """Names the processor, since kernels order a block's bytes to suit it."""
    if current_platform.is_cpu():
        amx = getattr(torch.cpu, "_is_amx_tile_supported", bool)()
        return f"cpu {torch.backends.cpu.get_cpu_capability()}{' AMX' * amx}"
    return f"{current_platform.device_name} {tuple(current_platform.get_device_capability() or ())}"
