"""Writes and reads the KV of single tokens in vLLM's blocks.

Each attention backend orders a block's bytes in its own way, and has a method only for writing. So numbered values are
written into a scratch block once, and where they land says how to read.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

import kvplug
from kvplug_vllm.segments.messages import TokenLayout

# bfloat16 holds every integer up to this.
_DIGIT = 256


class _Layer:
    def __init__(self, module: Any, pages: torch.Tensor, block_size: int) -> None:
        self._module, self._pages, self._block_size = module, pages, block_size
        self.shapes = [(module.num_kv_heads, size) for size in (module.head_size, module.head_size_v)]
        # Where each number of the keys, and of the values, lies in a page.
        self._places: list[torch.Tensor] = []

    def write(self, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor) -> None:
        self._module.impl.do_kv_cache_update(self._module, keys, values, self._module.kv_cache, slots)

    def read(self, blocks: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pages = self._pages[blocks].flatten(1)
        keys, values = (pages[:, places].flatten(0, 1)[rows] for places in self._places)
        return keys, values

    def learn_order(self, scratch_block: int) -> None:
        page, device = self._pages[scratch_block], self._pages.device
        numbers = torch.arange(page.numel(), device=device)
        slots = scratch_block * self._block_size + torch.arange(self._block_size, device=device)
        found, unit = torch.zeros_like(numbers), 1
        while unit < len(numbers):
            keys, values = self._as_keys_and_values((numbers // unit % _DIGIT).to(page.dtype))
            self.write(keys, values, slots)
            found += page.flatten().long() * unit
            unit *= _DIGIT
        ordered, places = found.sort()
        if not torch.equal(ordered, numbers):
            raise kvplug.LayoutError("the attention backend changes the KV that it stores")
        self._places = self._as_keys_and_values(places)

    def _as_keys_and_values(self, numbers: torch.Tensor) -> list[torch.Tensor]:
        parts = numbers.split([self._block_size * heads * size for heads, size in self.shapes])
        return [part.view(self._block_size, *shape) for part, shape in zip(parts, self.shapes, strict=True)]


class Slots:
    """Reads and writes tokens' KV by slot.

    A token's slot is its block's id times the block size, plus its place in the block. Raises LayoutError if the layers
    keep anything but plain keys and values.
    """

    def __init__(
        self, modules: Mapping[str, Any], pages: Mapping[str, torch.Tensor], block_size: int, dtype: torch.dtype
    ) -> None:
        for name, tensor in pages.items():
            module = modules.get(name)
            if not hasattr(getattr(module, "impl", None), "do_kv_cache_update"):
                raise kvplug.LayoutError("segments do not work with this attention backend")
            if tensor.dtype != dtype:
                raise kvplug.LayoutError("segments do not work with a KV cache of another type than the model's")
            if tensor[0].numel() != block_size * module.num_kv_heads * (module.head_size + module.head_size_v):
                raise kvplug.LayoutError("segments do not work with blocks that hold more than keys and values")
        self._layers = [_Layer(modules[name], tensor, block_size) for name, tensor in pages.items()]
        self.block_size, self.device = block_size, next(iter(pages.values())).device
        self.layout = TokenLayout([shape for layer in self._layers for shape in layer.shapes], dtype)

    def learn_order(self, scratch_block: int) -> None:
        """Finds out how each layer orders a block's bytes. Call it once, before any read."""
        for layer in self._layers:
            layer.learn_order(scratch_block)

    def of(self, blocks: list[int], tokens: range) -> torch.Tensor:
        """Returns the slots of `tokens`. `blocks` begins with the block that contains the first token."""
        places = torch.arange(len(tokens), device="cpu") + tokens.start % self.block_size
        return (
            torch.tensor(blocks, device="cpu")[places // self.block_size] * self.block_size + places % self.block_size
        )

    def write(self, layers: Iterable[tuple[torch.Tensor, torch.Tensor]], slots: torch.Tensor) -> None:
        slots = slots.to(self.device, non_blocking=True)
        for layer, (keys, values) in zip(self._layers, layers, strict=True):
            layer.write(keys, values, slots)

    def read(self, slots: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's keys and values, as [token, head, number]."""
        blocks, which = (slots // self.block_size).unique(return_inverse=True)
        rows = which * self.block_size + slots % self.block_size
        blocks, rows = (each.to(self.device, non_blocking=True) for each in (blocks, rows))
        return (layer.read(blocks, rows) for layer in self._layers)
