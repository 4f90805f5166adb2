"""Any dtype and any strides come back bit for bit."""

import itertools

import pytest
import torch

import kvplug
from kvplug import PagedKV, Region
from kvplug.testing import MockEngine, MockGroup, MockRequest

REQUEST = MockRequest(range(24))
DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz uint8 int8 complex64"


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_dtypes(cache, dtype):
    engine = MockEngine(cache, groups=[MockGroup(dtype=getattr(torch, dtype))])
    assert engine.save(REQUEST) == engine.load(REQUEST) == 24


def test_every_order_of_axes_round_trips_and_none_is_served_anothers_bytes(cache):
    for order in itertools.permutations("LB012"):
        engine = MockEngine(cache, groups=[MockGroup(block_shape=(2, 4, 3), order="".join(order))], blocks=8)
        engine.load(REQUEST)
        assert engine.save(REQUEST) == engine.load(REQUEST) == 24


@pytest.mark.parametrize(
    "view",
    [
        lambda t: [t[::2]],
        lambda t: [t[1:, :, 1:3]],
        lambda t: [t[..., ::2]],
        lambda t: [t[:, 1], t[:, 0]],
        lambda t: [t[..., :3], t[..., 3:].transpose(1, 2)],
        lambda t: [t[:, 0, 0, 0]],
        lambda t: [t[:, :1, None], t.view(torch.uint8)[:, 1]],
        lambda t: {"shared": t, "again": t},
        lambda t: t,
    ],
)
def test_views_write_nothing_but_their_own_elements(cache, view):
    def listed(tensors):
        return [tensors] if torch.is_tensor(tensors) else tensors.values() if isinstance(tensors, dict) else tensors

    memory = torch.randint(2**31, (12, 2, 4, 6), dtype=torch.int32)
    expected = memory.clone()
    model = cache.register("m", revision="", kv=PagedKV(view(memory), 4))
    model.put(["key"], [3, 0]).result()
    assert model.get(["key"], [4, 5]).result() == [True]
    for tensor in listed(view(expected)):
        tensor[[4, 5]] = tensor[[3, 0]]
    assert torch.equal(memory, expected)


def test_layers_in_another_order_in_memory_are_another_layout():
    memory = torch.zeros(4, 2, 8)
    assert PagedKV([memory[:, 0], memory[:, 1]], 4).layout != PagedKV([memory[:, 1], memory[:, 0]], 4).layout


def test_where_layers_are_allocated_does_not_matter():
    assert PagedKV(torch.zeros(3, 9, 8).unbind(), 4).layout == PagedKV([torch.zeros(4, 8) for _ in range(3)], 4).layout


@pytest.mark.parametrize(("order", "regions"), [("BL012", 1), ("B0L12", 1), ("LB102", 2), ("L0B12", 4)])
def test_adjacent_runs_merge(order, regions):
    assert len(PagedKV(MockGroup(order=order).allocate(5).unbind(), 4)._runs) == regions


def test_regions_reach_memory_whose_first_axis_is_not_blocks(cache):
    pool = torch.randn(2, 3, 40, 5)  # K and V, layer, token, content
    expected, page = pool.clone(), 8 * 5 * 4
    regions = [Region(pool, plane * 5 * page, page, page) for plane in range(6)]
    model = cache.register("m", revision="", kv=PagedKV.from_regions(regions, 8, block_count=5, format="layer_first"))
    model.put(["a", "b"], [4, 0]).result()
    assert model.get(["b", "a"], [1, 2]).result() == [True, True]
    expected[:, :, 8:16], expected[:, :, 16:24] = pool[:, :, :8], pool[:, :, 32:]
    assert torch.equal(pool, expected)


def test_the_memory_outlives_the_callers_references(cache):
    with torch.inference_mode():
        model = cache.register("m", revision="", kv=PagedKV([torch.full((2, 2**18), 7.0)], 8))
    model.put(["key"], [1]).result()
    target = torch.zeros(2, 2**18)
    model.bind(kvplug.PagedKV([target], 8)).get(["key"], [0]).result()
    assert target[0].eq(7).all()


@pytest.mark.parametrize("wrong", ["bytes", "block"])
def test_the_mock_engine_notices(cache, wrong):
    engine = MockEngine(cache)
    rank = engine.models[0].rank
    with engine.blocks_for(REQUEST) as blocks:
        engine.compute(REQUEST, blocks)
        engine.check(REQUEST, blocks, rank, 0, 24)
        engine.memory[rank]["kv"][1, blocks["kv"][5], 1, 3, 31] ^= wrong == "bytes"
        with pytest.raises(AssertionError, match="wrong bytes" if wrong == "bytes" else "needlessly"):
            engine.check(REQUEST, blocks, rank, 0, 24 if wrong == "bytes" else 20)
