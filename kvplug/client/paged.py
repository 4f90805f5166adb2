"""`PagedKV`, which describes an engine's KV memory to kvplug."""

from collections.abc import Iterable, Mapping, Set
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvplug import _native
from kvplug.client.layers import LayerOrder, RunOwners
from kvplug.client.regions import (
    Region,
    Run,
    checked_tensor,
    merge_adjacent,
    refuse_overlaps,
    run_of_region,
    runs_of_tensor,
)
from kvplug.core.errors import LayoutError, checked_int, checked_str
from kvplug.core.keys import fingerprint, portable
from kvplug.core.layout import Layout, TpSlice

if TYPE_CHECKING:
    import torch


class PagedKV:
    """The memory in which an engine keeps the KV of one group of layers.

    `tensors` may have any dtype, shape and strides, as long as axis 0 counts blocks. A mapping also names the layers.
    Each block holds `block_size` tokens. Tensors on the "meta" device describe a layout without memory.

    By default the group is full attention. The other kinds are:

    - `window`: a sliding window of that many tokens. A hit needs only the window before its end. With `chunked`, the
      window starts afresh at each multiple of `window`. With `trim`, each chunk keeps only the blocks of the window
      before its own end, so hits can end only where chunks do.
    - `recurrent`: block i is the state after `(i + 1) * block_size` tokens. A hit needs only the last state.

    `replicated` says that all tensor-parallel ranks have the same bytes, which are then kept once. `tp_slice` says that
    this memory is one slice of a group, so that engines of other tensor-parallel sizes can share its chunks. `layers`
    lists the group's layers, and `format` is any text that describes its bytes. Both enter the keys.
    """

    layout: Layout
    block_count: int
    device: "torch.device"

    def __init__(
        self,
        tensors: "Iterable[torch.Tensor] | Mapping[str, torch.Tensor] | torch.Tensor",
        block_size: int,
        *,
        window: int | None = None,
        recurrent: bool = False,
        replicated: bool = False,
        layers: Iterable[int | str] | None = None,
        format: str = "",
        chunked: bool = False,
        trim: bool = False,
        tp_slice: TpSlice | None = None,
    ) -> None:
        names = list(tensors) if isinstance(tensors, Mapping) else None
        if isinstance(tensors, Mapping):
            layers = names if layers is None else layers
            tensors = tensors.values()
        elif isinstance(tensors, Set):
            raise LayoutError("tensors must be in a list: a set's order differs between processes")
        listed: Any = [tensors] if hasattr(tensors, "shape") or not isinstance(tensors, Iterable) else tensors
        checked = [checked_tensor(f"tensor {index}", tensor) for index, tensor in enumerate(listed)]

        runs, contents = [], []
        for index, tensor in enumerate(checked):
            if len(tensor) != len(checked[0]):
                raise LayoutError(f"tensor {index} has {len(tensor)} blocks, but tensor 0 has {len(checked[0])}")
            own_runs, axis_order = runs_of_tensor(f"tensor {index}", tensor)
            runs.append(own_runs)
            contents.append([str(tensor.dtype), tensor.shape[1:], axis_order, len(own_runs)])
        group = _group(block_size, window, recurrent, replicated, layers, format, chunked, tp_slice)
        block_count = len(checked[0]) if checked else 0
        self._describe(checked, runs, names or [None] * len(checked), contents, block_count, group, trim)

    @classmethod
    def from_regions(
        cls,
        regions: Iterable[Region],
        block_size: int,
        *,
        block_count: int,
        format: str,
        window: int | None = None,
        recurrent: bool = False,
        replicated: bool = False,
        layers: Iterable[int | str] | None = None,
        chunked: bool = False,
        trim: bool = False,
        tp_slice: TpSlice | None = None,
    ) -> "PagedKV":
        """Describe memory whose axis 0 does not count blocks.

        Regions have no shape, so `format` must say what their bytes mean. The other arguments are as for `PagedKV`.
        """
        block_count = checked_int("block_count", block_count, 1, LayoutError)
        tensors, runs, names = [], [], []
        for index, region in enumerate(regions if isinstance(regions, Iterable) else [regions]):
            if not isinstance(region, Region):
                raise LayoutError(f"region {index} must be a kvplug.Region, not {type(region).__name__}")
            tensors.append(checked_tensor(f"the tensor of region {index}", region.tensor))
            runs.append(run_of_region(f"region {index}", region, block_count))
            names.append(region.layer)
        contents = [[str(tensor.dtype), run.length] for tensor, run in zip(tensors, runs, strict=True)]
        group = _group(block_size, window, recurrent, replicated, layers, format, chunked, tp_slice)
        kv = cls.__new__(cls)
        kv._describe(tensors, [[run] for run in runs], names, contents, block_count, group, trim)  # noqa: SLF001
        return kv

    def __repr__(self) -> str:
        return f"<PagedKV of {self.block_count} blocks on {self.device}: {self.layout}>"

    def _describe(
        self,
        tensors: "list[torch.Tensor]",
        runs_of_each: list[list[Run]],
        names: list[Any],
        contents: object,
        block_count: int,
        group: dict[str, Any],
        trim: bool,
    ) -> None:
        if not tensors:
            raise LayoutError("a PagedKV needs at least one tensor")
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
            raise LayoutError(f"the tensors of a group must share a device, but are on {' and '.join(sorted(devices))}")
        self.device, self.block_count = tensors[0].device, block_count
        runs = [run for own in runs_of_each for run in own]
        refuse_overlaps(runs, block_count)
        # A slice's runs touch only at some tensor-parallel sizes, and joining them would reorder a chunk's bytes.
        self._runs, joined = (runs, [[n] for n in range(len(runs))]) if group["tp_slice"] else merge_adjacent(runs)
        self.layout = Layout(
            block_bytes=sum(run.length for run in runs),
            dtype="+".join(sorted({str(tensor.dtype).removeprefix("torch.") for tensor in tensors})),
            arrangement=fingerprint([contents, joined]).hex()[:32],
            trimmed_regions=tuple(run.length for run in self._runs) if trim else (),
            **group,
        )
        self._runs_of_each, self._joined, self._names = runs_of_each, joined, names
        if self.device.type == "meta":
            return
        self._tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._allocations = self._current_allocations()
        regions = [(storage.data_ptr(), storage.nbytes(), *place) for storage, *place in self._runs]
        try:
            self._memory = _native.BlockMemory(regions, block_count)  # type: ignore[arg-type]
        except ValueError as error:
            raise LayoutError(str(error)) from None

    @cached_property
    def _layer_order(self) -> LayerOrder:
        names = [None if name is None else portable(str(name)) for name in self._names]
        return RunOwners(self._runs_of_each, self._joined, names, self.layout.layers).order()

    def _current_allocations(self) -> list[tuple[int, int]]:
        return [(tensor.data_ptr(), tensor.untyped_storage().nbytes()) for tensor in self._tensors]

    def _check_in_place(self) -> None:
        if self._current_allocations() != self._allocations:
            raise LayoutError("a tensor's memory was resized or moved; make a new PagedKV and bind that")


# The rest of the client reaches a PagedKV's memory through these functions, which are not public.


def check_in_place(kv: PagedKV) -> None:
    kv._check_in_place()  # noqa: SLF001


def layer_order(kv: PagedKV) -> LayerOrder:
    return kv._layer_order  # noqa: SLF001


def native_memory(kv: PagedKV) -> _native.BlockMemory:
    return kv._memory  # noqa: SLF001


def runs_of(kv: PagedKV) -> list[Run]:
    return kv._runs  # noqa: SLF001


def _group(
    block_size: int,
    window: int | None,
    recurrent: bool,
    replicated: bool,
    layers: Iterable[int | str] | None,
    format: str,
    chunked: bool,
    tp_slice: TpSlice | None,
) -> dict[str, Any]:
    if not isinstance(tp_slice, TpSlice | None):
        raise LayoutError(f"tp_slice must be a kvplug.TpSlice, not {type(tp_slice).__name__}")
    if recurrent and window is not None:
        raise LayoutError("a group is either recurrent or has a window")
    if isinstance(layers, str) or not isinstance(layers, Iterable | None):
        raise LayoutError(f"layers must list the group's layers, as range(16, 32) does, not be {layers!r}")
    return {
        "block_size": checked_int("block_size", block_size, 1, LayoutError),
        "kind": "recurrent" if recurrent else "full" if window is None else "window",
        "window": None if window is None else checked_int("window", window, 1, LayoutError),
        "replicated": bool(replicated),
        "layers": () if layers is None else tuple(portable(str(layer)) for layer in layers),
        "format": portable(checked_str("format", format)),
        "chunked": bool(chunked),
        "tp_slice": tp_slice,
    }
