"""Describes one group's blocks, and the rank that holds them. Only the client knows their addresses."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from kvplug.core.errors import LayoutError, checked_int


class TpSlice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Slice `index` of the `count` into which an engine's `group` is cut. It is the same at any tensor-parallel size.

    The ranks have the slices in order. Where there are more ranks than slices, neighbours have the same one.
    """

    group: str
    index: int
    count: int

    def __post_init__(self) -> None:
        if type(self.index) is not int or type(self.count) is not int or not 0 <= self.index < self.count < 2**31:
            raise LayoutError(f"a slice needs integers with 0 <= index < count, not {self.index!r} and {self.count!r}")


class Layout(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The KV of one group of layers on one rank, from `PagedKV.layout`. msgspec can serialise it for a scheduler."""

    block_size: int
    """The number of tokens in a block."""
    block_bytes: int
    dtype: str
    arrangement: str
    """A digest of the order of the bytes in a stored block. Two engines share KV only if it is equal."""
    format: str = ""
    """What the dtype and shape do not say, such as "fp8_e4m3" for tensors of bytes."""
    kind: Literal["full", "window", "recurrent"] = "full"
    window: int | None = None
    """How many tokens before a hit's end a window group needs."""
    replicated: bool = False
    """Whether every tensor-parallel rank holds the same bytes."""
    layers: tuple[str, ...] = ()
    chunked: bool = False
    """Whether the window starts afresh at each multiple of `window`, and does not slide."""
    trimmed_regions: tuple[int, ...] = ()
    """If set, a chunk stores only the blocks that the window covers at its end.

    The values are a block's bytes in each region.
    """
    tp_slice: TpSlice | None = None
    """If set, the keys leave out the tensor-parallel rank and size."""

    def __post_init__(self) -> None:
        checked_int("block_size", self.block_size, 1, LayoutError)
        checked_int("block_bytes", self.block_bytes, 1, LayoutError)
        if not all(isinstance(text, str) for text in (self.dtype, self.arrangement, self.format, *self.layers)):
            raise LayoutError("a layout's dtype, arrangement, format and layers must be strings")
        if self.kind == "window":
            checked_int("window", self.window, 1, LayoutError)
        elif self.kind not in ("full", "recurrent") or self.window is not None:
            raise LayoutError(f"a group cannot be of kind {self.kind!r} with window={self.window}")
        if (self.chunked or self.trimmed_regions) and (
            self.kind != "window" or (self.chunked and self.trimmed_regions)
        ):
            raise LayoutError("only a window can be chunked or trimmed, and not both")
        if self.trimmed_regions and (min(self.trimmed_regions) < 1 or sum(self.trimmed_regions) != self.block_bytes):
            raise LayoutError("trimmed_regions must add up to block_bytes")

    @property
    def is_whole_only_at_chunk_ends(self) -> bool:
        return self.kind == "recurrent" or bool(self.trimmed_regions)

    def engine_group(self, name: str) -> str:
        """The name of the engine's group whose blocks this layout uses. `name` is the layout's own group name."""
        return self.tp_slice.group if self.tp_slice else name

    def ranks_with_same_bytes(self, tp_size: int) -> int:
        if self.replicated:
            return tp_size
        return max(tp_size // self.tp_slice.count, 1) if self.tp_slice else 1

    def blocks_per_chunk(self, chunk_tokens: int) -> int:
        """A recurrent group stores only the state at a chunk's end."""
        if self.trimmed_regions and self.window:
            return -(-min(self.window, chunk_tokens) // self.block_size)
        return 1 if self.kind == "recurrent" else chunk_tokens // self.block_size

    def chunk_bytes(self, chunk_tokens: int) -> int:
        return self.blocks_per_chunk(chunk_tokens) * self.block_bytes

    def first_needed_token(self, start: int, end: int) -> int:
        """The first token to load, for an engine that has the tokens before `start` and continues at `end`."""
        if self.chunked and self.window:
            return max(start, end - end % self.window)
        reach = 1 if self.kind == "recurrent" else self.window or end
        return max(start, end - reach)

    def needed_chunks(self, start: int, end: int, chunk_tokens: int) -> range:
        """The positions of the chunks that a load of the tokens [start, end) reads."""
        if (first := self.first_needed_token(start, end)) >= end:
            return range(0)
        return range(first // chunk_tokens, -(-end // chunk_tokens))


class Rank(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A worker's place in tensor, pipeline and context parallelism. Data-parallel replicas have equal ranks."""

    tp: int = 0
    tp_size: int = 1
    pp: int = 0
    pp_size: int = 1
    cp: int = 0
    cp_size: int = 1

    def __post_init__(self) -> None:
        for axis in ("tp", "pp", "cp"):
            index, size = getattr(self, axis), getattr(self, f"{axis}_size")
            if type(index) is not int or type(size) is not int or not 0 <= index < size < 2**31:
                raise LayoutError(f"a rank needs integers with 0 <= {axis} < {axis}_size, not {index!r} and {size!r}")

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.tp_size, self.pp_size, self.cp_size

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size * self.cp_size


def groups_difference(here: Mapping[str, Layout], there: Mapping[str, Layout]) -> str | None:
    """Describes the first difference between two ranks' groups. None if they are equal."""
    if here.keys() != there.keys():
        return f"the groups are {sorted(here)} here and {sorted(there)} there"
    for group, layout in here.items():
        if difference := fields_difference(msgspec.structs.asdict(layout), msgspec.structs.asdict(there[group])):
            return f"in group {group!r}, {difference}"
    return None


def fields_difference(here: Mapping[str, Any], there: Mapping[str, Any]) -> str | None:
    names = (name for name, value in here.items() if value != there[name])
    return next((f"{name} is {here[name]!r} here and {there[name]!r} there" for name in names), None)
