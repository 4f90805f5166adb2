"""Turns tensors' strides into runs of bytes, so that kvplug needs no list of known layouts."""

import math
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from kvplug.core.errors import LayoutError, checked_int

if TYPE_CHECKING:
    import torch

_MAX_RUNS = 2**20


@dataclass(frozen=True, eq=False)
class Region:
    """A part of every block, for `PagedKV.from_regions`.

    Block b owns `length` bytes, which begin `offset + b * stride` bytes after the tensor's first element. `layer` names
    the region's layer for `wait_layer`, and does not enter the keys.
    """

    tensor: "torch.Tensor"
    offset: int
    stride: int
    length: int
    layer: int | str | None = None


class Run(NamedTuple):
    """Like a `Region`, but its offset counts from the start of a tensor's storage."""

    storage: "torch.UntypedStorage"
    offset: int
    stride: int
    length: int


def checked_tensor(name: str, tensor: "torch.Tensor") -> "torch.Tensor":
    # If the caller has a real tensor, torch is already imported.
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_tensor(tensor):
        raise LayoutError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise LayoutError(f"{name} is sparse, nested or quantized; kvplug needs plain strided memory")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise LayoutError(f"{name} is a {type(tensor).__name__}, which wraps its memory; pass the tensor inside")
    if tensor.dim() == 0 or tensor.numel() == 0:
        raise LayoutError(f"{name} has shape {tuple(tensor.shape)}, and so holds no blocks")
    return tensor


def runs_of_tensor(name: str, tensor: "torch.Tensor") -> tuple[list[Run], list[int]]:
    """Returns the contiguous runs of one block, and the block's axes from the innermost in memory to the outermost."""
    width = tensor.element_size()
    axes = sorted(
        (stride * width, size, axis)
        for axis, (stride, size) in enumerate(zip(tensor.stride(), tensor.shape, strict=True))
        if size > 1
    )
    reach = width
    for stride, size, axis in axes:
        if stride < reach:
            raise LayoutError(f"{name} overlaps itself along axis {axis}, as an expanded tensor does")
        reach += stride * (size - 1)

    inner = [axis for axis in axes if axis[2] != 0]
    length, outer = width, list(inner)
    while outer and outer[0][0] == length:
        length *= outer.pop(0)[1]
    if math.prod(size for _, size, _ in outer) > _MAX_RUNS:
        raise LayoutError(f"a block of {name} is scattered over more than {_MAX_RUNS} runs of {length} bytes")
    offsets = [int(tensor.storage_offset()) * width]
    for stride, size, _ in reversed(outer):
        offsets = [offset + index * stride for offset in offsets for index in range(size)]
    storage, block_stride = tensor.untyped_storage(), tensor.stride(0) * width
    return [Run(storage, offset, block_stride, length) for offset in offsets], [axis for _, _, axis in inner]


def run_of_region(name: str, region: Region, block_count: int) -> Run:
    offset = checked_int(f"the offset of {name}", region.offset, 0, LayoutError)
    length = checked_int(f"the length of {name}", region.length, 1, LayoutError)
    stride = checked_int(f"the stride of {name}, whose blocks must not overlap,", region.stride, length, LayoutError)
    tensor = region.tensor
    width = tensor.element_size()
    extent = width * (1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)))
    if (end := offset + (block_count - 1) * stride + length) > extent:
        raise LayoutError(f"{block_count} blocks of {name} end at byte {end}, but its tensor spans {extent}")
    return Run(tensor.untyped_storage(), int(tensor.storage_offset()) * width + offset, stride, length)


def refuse_overlaps(runs: list[Run], block_count: int) -> None:
    """Runs whose blocks interleave in a storage must fit in one stride, or one block's bytes would be another's."""
    first, reach = None, 0
    for run in sorted(runs, key=lambda run: (id(run.storage), run.offset)) if block_count > 1 else ():
        if first is None or run.storage is not first.storage or run.offset >= reach:
            first, reach = run, 0
        elif run.stride != first.stride or run.offset + run.length > first.offset + first.stride:
            raise LayoutError(f"different blocks overlap, in the regions at bytes {first.offset} and {run.offset}")
        reach = max(reach, run.offset + (block_count - 1) * run.stride + run.length)


def merge_adjacent(runs: list[Run]) -> tuple[list[Run], list[list[int]]]:
    """Joins runs that touch in every block, as layers do in a cross-layer layout.

    Returns the joined runs, and for each the indices of the runs that went into it.
    """
    merged: list[tuple[list[int], Run]] = []
    for index in sorted(range(len(runs)), key=lambda i: (id(runs[i].storage), runs[i].stride, runs[i].offset)):
        run = runs[index]
        if merged and _continues(merged[-1][1], run):
            members, joined = merged.pop()
            members.append(index)
            merged.append((members, joined._replace(length=joined.length + run.length)))
        else:
            merged.append(([index], run))
    # Restore the caller's order. Unlike the order of addresses, it is the same in every process.
    merged.sort(key=lambda item: item[0][0])
    return [run for _, run in merged], [members for members, _ in merged]


def _continues(first: Run, second: Run) -> bool:
    return (
        first.storage is second.storage
        and first.stride == second.stride
        and first.offset + first.length == second.offset
        and first.length + second.length <= first.stride
    )
