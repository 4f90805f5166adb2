"""A hit ends where every group on every rank can be restored."""

import pytest
import torch

import kvplug
from kvplug import Rank
from kvplug.testing import MockEngine, MockGroup, MockRequest

REQUEST = MockRequest(range(48))
FULL, WINDOW, STATE = (
    MockGroup("full"),
    MockGroup("window", window=10, block_size=2),
    MockGroup("state", recurrent=True),
)


def store_without(engine, **absent_tokens):
    """Stores REQUEST; in each named group, the blocks that hold the given tokens are absent."""
    with engine.blocks_for(REQUEST) as blocks:
        engine.compute(REQUEST, blocks)
        for group in engine.groups:
            for token in absent_tokens.get(group.name, ()):
                blocks[group.name][token // group.block_size] = None
        return engine.models[0].store(engine.keys(REQUEST), blocks).result().tokens


@pytest.mark.parametrize(
    ("absent", "expected"),
    [
        ({}, 48),
        ({"window": range(32)}, 48),
        ({"window": [32]}, 32),  # the window before 48 reaches back to 38, and so into this chunk
        ({"window": [47]}, 40),
        ({"state": range(44)}, 48),
        ({"state": [47]}, 40),
        ({"state": [47, 39], "window": [23]}, 16),
        ({"state": range(16, 48), "window": [0]}, 0),
    ],
)
def test_a_hybrid_hit_has_all_of_its_state(cache, absent, expected):
    engine = MockEngine(cache, groups=[FULL, WINDOW, STATE])
    assert store_without(engine, **absent) == expected
    assert engine.load(REQUEST) == expected


@pytest.mark.parametrize("groups", [[WINDOW], [STATE], [FULL, WINDOW, STATE]])
@pytest.mark.parametrize("start", [0, 12, 20])
def test_a_shared_system_prompt_hits(cache, groups, start):
    engine = MockEngine(cache, groups=groups, tp_size=2)
    engine.save(REQUEST)
    assert engine.load(MockRequest([*range(27), *[0] * 20]), start=start) == 24 - start


def test_only_the_window_and_the_last_state_are_held_and_need_blocks(cache):
    engine = MockEngine(cache, groups=[WINDOW, STATE])
    engine.save(REQUEST)
    model = engine.models[0]
    with model.lookup(engine.keys(REQUEST)) as hit, engine.blocks_for(REQUEST) as blocks:
        assert cache.status().tiers[0].held_bytes == 2 * 8192 + 4096
        sparse = {"window": [None] * 19 + blocks["window"][19:], "state": [None] * 11 + blocks["state"][11:]}
        assert model.retrieve(hit, sparse).result().tokens == 48
        engine.check(REQUEST, blocks, model.rank, 0, 48)
        sparse["window"][19] = None
        with pytest.raises(kvplug.InputError, match="position 19 of group 'window'"):
            model.retrieve(hit, sparse)


@pytest.mark.parametrize(("groups", "expected"), [([FULL, WINDOW], 44), ([FULL, STATE], 40)])
def test_a_load_may_stop_at_a_block_unless_it_needs_a_state(cache, groups, expected):
    engine = MockEngine(cache, groups=groups)
    engine.save(REQUEST)
    model = engine.models[0]
    with model.lookup(engine.keys(REQUEST)) as hit, engine.blocks_for(REQUEST) as blocks:
        assert model.retrieve(hit, blocks, end=47).result().tokens == expected
        engine.check(REQUEST, blocks, model.rank, 0, expected)


def test_a_hybrid_load_that_lacks_its_state_delivers_nothing(cache):
    engine = MockEngine(cache, groups=[FULL, STATE])
    store_without(engine, state=[39])
    model = engine.models[0]
    with model.lookup(engine.keys(REQUEST)) as hit, engine.blocks_for(REQUEST) as blocks:
        assert model.retrieve(hit, blocks, end=40).result().tokens == 0
        engine.check(REQUEST, blocks, model.rank, 0, 0)


def test_one_slot_is_not_stored_as_several_states(cache):
    engine = MockEngine(cache, groups=[STATE])
    with pytest.raises(kvplug.InputError, match=r"7 appears twice.*give None"):
        engine.models[0].store(engine.keys(REQUEST), [7] * 12)


def test_an_unknown_kind_of_group_is_refused():
    with pytest.raises(kvplug.LayoutError, match="chunked"):
        kvplug.Layout(block_size=4, block_bytes=4, dtype="", arrangement="", kind="chunked")


def test_ranks_settle_on_the_shortest_prefix(cache):
    ranks = [Rank(tp=tp, tp_size=2, pp=pp, pp_size=2) for tp in range(2) for pp in range(2)]
    whole = MockEngine(cache, ranks=ranks)
    for rank, end in zip(ranks, (48, 16, 32, 24), strict=True):
        assert whole.load(REQUEST) == 0
        assert MockEngine(cache, ranks=[rank]).save(REQUEST, end=end) == end
    assert whole.load(REQUEST) == 16


def test_nothing_hits_while_a_rank_is_missing(cache):
    engine = MockEngine(cache, tp_size=2)
    engine.save(REQUEST)
    engine.models.pop().close()
    assert engine.load(REQUEST) == 0
    assert [(model.ranks, model.world_size) for model in cache.status().models] == [(1, 2)]
    MockEngine(cache, ranks=[Rank(tp=1, tp_size=2)])
    assert engine.load(REQUEST) == 48


def test_replicated_kv_is_stored_once_for_each_pipeline_stage(cache):
    engine = MockEngine(cache, groups=[MockGroup("latent", replicated=True), STATE], tp_size=4, pp_size=2)
    assert engine.save(REQUEST) == engine.load(REQUEST) == 48
    assert cache.status().tiers[0].chunks == 6 * (2 + 8)


def test_pipeline_stages_may_have_different_groups(cache):
    first = MockEngine(cache, groups=[FULL], ranks=[Rank(pp=0, pp_size=2)])
    second = MockEngine(cache, groups=[STATE], ranks=[Rank(pp=1, pp_size=2)])
    first.save(REQUEST)
    assert store_without(second, state=[47]) == first.load(REQUEST) == second.load(REQUEST) == 40


def test_the_registry_counts_references_and_refuses_a_conflict(cache):
    engines = [MockEngine(cache, tp_size=2) for _ in range(2)]
    assert [model.references for model in cache.status().models] == [4]
    half = [MockGroup(dtype=torch.float16)]
    with pytest.raises(kvplug.LayoutError, match="chunk_tokens is 16 here and 8 there"):
        MockEngine(cache, tp_size=2, chunk_tokens=16)
    for engine in engines:
        with pytest.raises(kvplug.LayoutError, match="dtype is 'float16' here and 'bfloat16' there"):
            MockEngine(cache, tp_size=2, groups=half)
        engine.close()
    assert cache.status().models == []
    assert MockEngine(cache, tp_size=2, groups=half).save(REQUEST) == 48


def test_instances_keep_ranks_apart_but_share_equal_kv(cache):
    MockEngine(cache, tp_size=2, instance="a").save(REQUEST)
    assert MockEngine(cache, tp_size=2, instance="b").load(REQUEST) == 48
    assert MockEngine(cache, tp_size=2, instance="c", groups=[MockGroup(dtype=torch.float16)]).load(REQUEST) == 0
