"""Everything about a loaded model that decides its KV."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

# What PEFT's layers keep outside their tensors.
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_SAMPLES = 64


def weights_digest(model: torch.nn.Module) -> str:
    """A hash of every byte of the weights. A sample would miss an edit to a few rows."""
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        digests = pool.map(_tensor_digest, _tensors(model).items())
        return hashlib.sha256(b"".join(digests)).hexdigest()


def weights_stamp(model: torch.nn.Module) -> object:
    """A cheap value that changes when the weights do.

    It includes samples of the weights, since fused optimizers and PEFT change them without raising torch's version
    counters.
    """
    tensors = [tensor for tensor in _tensors(model).values() if tensor.numel()]
    places = [(id(tensor), tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors]  # noqa: SLF001
    with torch.no_grad():
        # An odd step, so that the samples do not all fall in one column.
        samples = [
            tensor.reshape(-1)[:: tensor.numel() // _SAMPLES | 1].double().to(tensors[0].device) for tensor in tensors
        ]
    return places, torch.cat(samples).cpu().numpy().tobytes()


def settings(model: Any, *, without_paths: bool = False) -> dict[str, Any]:
    config = model.config.to_dict()
    config.pop("_name_or_path", None)
    if without_paths:
        config = _without_paths(config)
    on_cpu = model.device.type == "cpu"
    return {
        "config": json.dumps(_with_text_keys(config), sort_keys=True, default=str),
        "attention": str(model.config._attn_implementation),  # noqa: SLF001
        "device": torch.backends.cpu.get_cpu_capability() if on_cpu else model.device.type,
        "transformers": transformers.__version__,
        "adapters": [
            [name, *(repr(getattr(module, state, None)) for state in _ADAPTER_STATE)]
            for name, module in model.named_modules()
            if hasattr(type(module), "adapter_layer_names")
        ],
    }


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_buffers()), **dict(model.named_parameters())}


def _tensor_digest(item: tuple[str, torch.Tensor]) -> bytes:
    name, tensor = item
    digest = hashlib.sha256(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
    digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _without_paths(value: Any) -> Any:
    """Removes the paths that transformers records in a config, and in the configs of the model's parts."""
    if not isinstance(value, dict):
        return value
    return {key: _without_paths(item) for key, item in value.items() if key != "_name_or_path"}


def _with_text_keys(value: Any) -> Any:
    """Configs mix integer and string keys, which cannot be sorted together."""
    return {str(key): _with_text_keys(item) for key, item in value.items()} if isinstance(value, dict) else value
