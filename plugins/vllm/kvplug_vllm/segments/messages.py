"""What the scheduler and the workers tell each other about segments."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kvplug.segments import Piece


class TokenLayout(NamedTuple):
    """What one token's KV consists of, as `SegmentStore` takes it."""

    shapes: list[tuple[int, int]]
    dtype: torch.dtype


class Copy(NamedTuple):
    """A piece of a segment to load or save, and the engine's blocks for it."""

    piece: Piece
    blocks: list[int]
    """The request's blocks, beginning with the block in which the piece starts."""


class Check(NamedTuple):
    """Tells the workers to check the rotation.

    One repeated token has been computed at each run of positions, into the start of that run's block.
    """

    runs: list[range]
    blocks: list[int]
    scratch_block: int


@dataclass
class SegmentPlan:
    loads: list[Copy] = field(default_factory=list)
    saves: list[Copy] = field(default_factory=list)
    check: Check | None = None


class Row(NamedTuple):
    """An extra row of a batch, which computes `tokens[start:end]` into `blocks`. It samples nothing."""

    tokens: list[int]
    blocks: list[int]
    start: int
    end: int
    request: str | None = None
    """The id of the request that owns the blocks."""
