"""Windows that start afresh, and windows of which a chunk keeps only what a hit at its end needs."""

from dataclasses import replace

import pytest
import torch

import kvplug
from kvplug.testing import MockEngine, MockGroup, MockRequest

REQUEST = MockRequest(range(64))
SHORT = MockGroup("w", block_size=2, window=3, block_shape=(2, 2, 512))


@pytest.mark.parametrize("window", [16, 20, 24])
@pytest.mark.parametrize("start", [0, 8, 28])
def test_a_chunked_window_loads_only_from_its_latest_start(cache, window, start):
    engine = MockEngine(cache, groups=[MockGroup(), MockGroup("c", window=window, chunked=True)], tp_size=2)
    assert [engine.save(REQUEST, start=first, end=first + 8) for first in range(0, 64, 8)][:2] == [8, 8]
    assert [engine.load(REQUEST, start=start, end=end) for end in range(32, 65, 8)] == [
        end - start for end in range(32, 65, 8)
    ]


def test_a_chunked_window_needs_nothing_before_its_start(cache):
    engine = MockEngine(cache, groups=[MockGroup(), MockGroup("c", window=32, chunked=True)])
    with engine.blocks_for(REQUEST) as blocks:
        engine.compute(REQUEST, blocks)
        engine.models[0].store(
            engine.keys(REQUEST), blocks | {"c": [None] * 8 + blocks["c"][8:12] + [None] * 4}
        ).result()
    assert [engine.load(REQUEST, end=end) for end in (24, 32, 40, 48, 56, 64)] == [0, 32, 40, 48, 48, 64]


def test_a_trimmed_window_takes_less_room_and_loads_the_same(open_cache):
    used = []
    for group in SHORT, replace(SHORT, trim=True):
        engine = MockEngine(cache := open_cache(), groups=[group])
        assert engine.save(REQUEST) == 64
        assert [engine.load(REQUEST, start=8, end=end) for end in (16, 40, 64)] == [8, 32, 56]
        used.append(cache.status().tiers[0].used_bytes)
    assert used[1] == used[0] // 2


@pytest.mark.parametrize("order", ["LB012", "BL012", "0LB12"])
@pytest.mark.parametrize("kind", ["mock", "gds"])
def test_a_trimmed_window_loads_what_was_stored_whole(open_cache, tier, tmp_path, order, kind):
    below = tier.config if kind == "mock" else {"type": "gds", "path": str(tmp_path / "gds"), "size": "64MiB"}
    whole, tiers = replace(SHORT, order=order), [{"type": "cpu", "size": "4MiB"}, below]
    MockEngine(cache := open_cache(tiers=tiers), groups=[MockGroup(), whole]).save(REQUEST)
    cache.flush()
    engine = MockEngine(open_cache(tiers=tiers), groups=[MockGroup(), replace(whole, trim=True)])
    assert [engine.load(REQUEST, end=end) for end in (64, 24)] == [64, 24]


@pytest.mark.parametrize("options", [{"chunked": True}, {"trim": True}, {"window": 4, "chunked": True, "trim": True}])
def test_only_a_window_can_be_chunked_or_trimmed(options):
    with pytest.raises(kvplug.LayoutError, match="only a window"):
        kvplug.PagedKV([torch.zeros(4, 8)], 4, **options)
