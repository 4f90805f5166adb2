"""On made-up keys. The transformers plugin's tests run the check on models."""

import pytest
import torch

import kvplug
from kvplug.segments import find_rotations, probe_starts

FREQUENCIES = 1e4 ** -torch.linspace(0, 1, 8)
POSITIONS = [start + step for start in probe_starts(2**17, 4) for step in range(4)]
KEY, VALUE = torch.randn(2, 1, 2, 16, generator=torch.Generator().manual_seed(0))
VALUES = VALUE.expand(len(POSITIONS), -1, -1)


def with_rope(frequencies, interleaved=False):
    """By complex numbers, so that it shares no code with the product."""
    keys, count = KEY.repeat(len(POSITIONS), 1, 1).double(), len(frequencies)
    first = torch.arange(count) * (2 if interleaved else 1)
    second = first + (1 if interleaved else count)
    angles = torch.tensor(POSITIONS)[:, None, None] * frequencies.double()
    turned = torch.complex(keys[..., first], keys[..., second]) * torch.exp(1j * angles)
    keys[..., first], keys[..., second] = turned.real, turned.imag
    return keys.float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_layer_gets_its_own_rotation(dtype):
    kinds = [(FREQUENCIES, False), (FREQUENCIES, True), (FREQUENCIES[::2], False), (FREQUENCIES[:0], False)]
    layers = [(with_rope(*kind).to(dtype), VALUES.to(dtype)) for kind in kinds]
    found = find_rotations(layers, POSITIONS, [FREQUENCIES.repeat(2), FREQUENCIES[::2], FREQUENCIES])
    assert [(each.frequencies.tolist(), each.interleaved) for each in found] == [(f.tolist(), i) for f, i in kinds]


@pytest.mark.parametrize(
    ("keys", "values", "message"),
    [
        (with_rope(FREQUENCIES * torch.tensor([1] * 7 + [0.9])), VALUES, "keys of layer 1"),
        (with_rope(FREQUENCIES).roll(1, -1), VALUES, "keys of layer 1"),
        (with_rope(FREQUENCIES) * 0, VALUES, "keys of layer 1"),
        (with_rope(FREQUENCIES) * torch.nan, VALUES, "keys of layer 1"),
        (with_rope(FREQUENCIES), with_rope(FREQUENCIES), "values of layer 1"),
    ],
    ids=["the slowest frequency is off", "other pairs", "zeros", "NaN", "rotated values"],
)
def test_what_no_rotation_explains_is_refused(keys, values, message):
    with pytest.raises(kvplug.LayoutError, match=message):
        find_rotations([(with_rope(FREQUENCIES), VALUES), (keys, values)], POSITIONS, [FREQUENCIES])


@pytest.mark.parametrize("longest", [4, 8, 100, 2**20])
def test_the_probe_reaches_as_far_as_the_model_does(longest):
    starts = probe_starts(longest, 8)
    assert starts[0] == 0
    assert longest - 16 < starts[-1] <= max(longest - 8, 0)
