"""Moves keys to another position, and checks on a real model that this is all that a position changes.

The check needs the KV of one token that is repeated. Attention over equal values gives that value, so in every layer
the values must be the same at all positions, and the keys must be the first key, rotated.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from kvplug.core.errors import LayoutError

# Rounding in 16 bits stays well below this, and a wrong rotation gives errors of about 1.
_MAX_ERROR = 0.1


@dataclass(frozen=True, eq=False)
class Rotation:
    """One layer's RoPE. It turns pairs among the first `2 * len(frequencies)` numbers of each key."""

    frequencies: torch.Tensor
    """Radians for each position. Empty for a layer that has no RoPE."""
    interleaved: bool = False
    """Whether a pair is two neighbours. If not, it is one number from each half."""

    def cos_sin(self, shifts: torch.Tensor) -> torch.Tensor:
        """The `cos_sin` argument of `rotate`, from the number of positions by which each token moves.

        It computes in 64 bits, since the angles grow large.
        """
        angles = shifts.double()[:, None] * self.frequencies.double()
        return torch.stack([angles.cos(), angles.sin()], dim=1).float()

    def rotate(self, keys: torch.Tensor, cos_sin: torch.Tensor) -> None:
        """Rotates `keys` in place. Their shape is [token, head, head size]."""
        if len(self.frequencies):
            cos, sin = cos_sin[:, :1], cos_sin[:, 1:]
            first, second = self.pairs(keys)
            turned = first * cos - second * sin, second * cos + first * sin
            first.copy_(turned[0])
            second.copy_(turned[1])

    def pairs(self, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        count = len(self.frequencies)
        if self.interleaved:
            return keys[..., 0 : 2 * count : 2], keys[..., 1 : 2 * count : 2]
        return keys[..., :count], keys[..., count : 2 * count]


def probe_starts(longest: int, run: int) -> list[int]:
    """The positions at which the check's runs of `run` tokens begin.

    A low frequency shows an error only at a far position.
    """
    last = max(longest // run - 1, 0)
    return sorted({0, *(run * (last // 8**power) for power in range(4))})


def find_rotations(
    layers: Iterable[tuple[torch.Tensor, torch.Tensor]], positions: Sequence[int], frequencies: Iterable[torch.Tensor]
) -> list[Rotation]:
    """Each layer's rotation, from its keys and values for one token that is repeated at `positions`.

    Both have the shape [token, head, head size]. `frequencies` has the frequencies of each RoPE that the model may use.
    Raises LayoutError if no rotation explains a layer.
    """
    candidates = [Rotation(torch.empty(0))]
    candidates += [Rotation(each.float().cpu(), interleaved) for each in frequencies for interleaved in (False, True)]
    shifts, found = torch.tensor(positions) - positions[0], []
    for index, (keys, values) in enumerate(layers):
        keys, values = keys.float().cpu(), values.float().cpu()
        # Written so that NaN fails, as keys that are all zero do.
        if not (values - values[:1]).norm() / values.norm() <= _MAX_ERROR:
            raise LayoutError(f"the values of layer {index} depend on their position")
        fitting = [each for each in candidates if 2 * len(each.frequencies) <= keys.shape[-1]]
        error, best = min(((_error(each, keys, shifts), each) for each in fitting), key=lambda pair: pair[0])
        if not error <= _MAX_ERROR:
            raise LayoutError(f"no rotation that kvplug knows moves the keys of layer {index} to another position")
        found.append(best)
    return found


def _error(rotation: Rotation, keys: torch.Tensor, shifts: torch.Tensor) -> float:
    """The largest relative error in any dimension of a key. In a sum, a few large dimensions would hide the others."""
    moved_back = keys.clone()
    rotation.rotate(moved_back, rotation.cos_sin(-shifts))
    errors, sizes = (each.norm(dim=(0, 1)) for each in (moved_back - keys[:1], keys))
    # Rounding in earlier layers adds about as much error to a small dimension as to a typical one.
    return float((errors / sizes.clamp(min=sizes.median())).max())
