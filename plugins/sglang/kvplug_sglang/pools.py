"""Describes one of SGLang's host pools to kvplug.

It asks the pool where its pages lie, so it needs no list of layouts.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import kvplug


def is_logical(pool: Any) -> bool:
    """Whether the pool only hands out indices, while other pools hold the bytes."""
    return type(pool).__name__ == "LogicalHostPool"


def paged(pool: Any, span: int, *, replicated: bool, layers: Sequence[str]) -> kvplug.PagedKV:
    """`span` is how many of the pool's slots one key covers."""
    if (pages := pool.size // span) < 2:
        raise kvplug.LayoutError(f"{_name(pool)} has {pages} pages; raise --hicache-ratio or --hicache-size")
    tensors = list(_tensors(list(vars(pool).values())))
    first, second, last = (_spans(pool, page * span, span) for page in (0, 1, pages - 1))
    regions = []
    for (address, length), (next_address, _), last_span in zip(first, second, last, strict=True):
        stride = next_address - address
        end = address + (pages - 1) * stride + length
        owners = [tensor for tensor in tensors if tensor.data_ptr() <= address < end <= _end_of(tensor)]
        if not owners or last_span != (end - length, length):
            raise kvplug.LayoutError(f"the pages of {_name(pool)} do not lie evenly in its tensors")
        regions.append(kvplug.Region(owners[0], address - owners[0].data_ptr(), stride, length))
    shape = [getattr(pool, name, None) for name in ("layer_num", "head_num", "head_dim", "v_head_dim", "kv_cache_dim")]
    return kvplug.PagedKV.from_regions(
        regions, span, block_count=pages, format=f"{_name(pool)} {shape}", replicated=replicated, layers=layers
    )


def device_share(pool: Any, main: Any) -> float:
    """The device pool's size divided by this host pool's. A pool that does not say is sized like the `main` one."""
    known = next((each for each in (pool, main) if getattr(each, "device_capacity_tokens", 0)), None)
    return float(known.device_capacity_tokens / known.size) if known is not None else 1.0


def pages_of(slots: torch.Tensor | None, keys: int, span: int) -> list[int]:
    if slots is None or slots.numel() != keys * span:
        raise kvplug.InputError(f"{keys} keys need {keys * span} host slots")
    firsts = slots[::span]
    if (firsts % span).any():
        raise kvplug.InputError(f"a key's host slots must begin at a multiple of {span}")
    return (firsts // span).tolist()


def _spans(pool: Any, slot: int, span: int) -> list[tuple[int, int]]:
    """The addresses and lengths of one page's pieces."""
    try:
        addresses, lengths = pool.get_page_buffer_meta(torch.arange(slot, slot + span))
        return [piece for piece in zip(addresses, lengths, strict=True) if piece[1]]
    except (ValueError, NotImplementedError):
        # For some layouts SGLang gives only views. If they were copies, `paged` would refuse them: no pool tensor holds
        # them.
        listing = getattr(pool, "_iter_page_tensors", None)
        views = listing(slot) if listing else [pool.get_data_page(slot, flat=False)]
        return [piece for view in views if view.numel() for piece in _pieces(view)]
    except AttributeError as error:
        raise kvplug.LayoutError(f"{_name(pool)} does not say where its pages lie: {error}") from None


def _pieces(view: torch.Tensor) -> list[tuple[int, int]]:
    return [(view.data_ptr(), view.nbytes)] if view.is_contiguous() else [p for row in view for p in _pieces(row)]


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif isinstance(value, torch.Tensor) and value.is_cpu and value.dim() and value.numel():
        yield value


def _end_of(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _name(pool: Any) -> str:
    return f"{type(pool).__name__} in layout {getattr(pool, 'layout', None)}"
