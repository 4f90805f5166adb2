"""Each kind of KV that vLLM declares is served, or refused with a reason."""

import inspect

import pytest
import torch
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec
from vllm_planner import GENERATED, Rig, deepseek_v4
from vllm_process import prompt
from vllm_releases import only_from

import kvplug
from kvplug.testing import MockTier, ServerProcess
from kvplug_vllm import kinds
from kvplug_vllm.releases import RELEASE

pytestmark = pytest.mark.ci

PLAIN = AttentionSpec(block_size=64, num_kv_heads=2, head_size=64, dtype=torch.bfloat16)
LATENT = MLAAttentionSpec(block_size=64, num_kv_heads=1, max_tp_shards=1, head_size=576, dtype=torch.bfloat16)
RING = AttentionSpec(
    block_size=4, num_kv_heads=2, head_size=128, head_size_v=0, dtype=torch.bfloat16, dcp_sharded=False
)
full = managers.FullAttentionManager.layer_config


def stack(*layers):
    return {f"model.layers.{number}.cache{at}": layer for number in range(2) for at, layer in enumerate(layers)}


def drafter(window):
    if RELEASE < 35:  # it has no manager of its own
        return managers.SlidingWindowManager.layer_config(PLAIN, sliding_window=window)
    return managers.DFlashSlidingWindowManager.layer_config(PLAIN, sliding_window=window, num_speculative_tokens=3)


def chunked(size):
    return managers.ChunkedLocalAttentionManager.layer_config(PLAIN, attention_chunk_size=size)


@pytest.fixture
def rig(server, closing):
    return lambda *args, **options: closing(Rig(server.config, *args, **options))


def test_every_manager_is_served_or_refused():
    def descendants(kind):
        return {*kind.__subclasses__(), *(each for child in kind.__subclasses__() for each in descendants(child))}

    names = {
        kind.__name__
        for kind in descendants(managers.SingleTypeKVCacheManager)
        if kind.__module__.startswith("vllm.") and not (kind.__name__.startswith("_") or inspect.isabstract(kind))
    }
    assert names <= kinds.SERVED.keys() | kinds.REFUSED.keys(), "read what a hit needs of it, and add it to kinds.py"


@only_from(35, "a layer does not name its manager")
def test_a_manager_that_is_not_known_is_refused_even_if_its_parent_is_served(rig):
    class NewManager(managers.FullAttentionManager):
        pass

    with pytest.raises(kvplug.ConfigError, match="NewManager: it is new"):
        rig(stack(NewManager.layer_config(PLAIN)), 64)


@pytest.mark.parametrize(
    ("layers", "block_size", "expected"),
    [
        (stack(full(LATENT), managers.CircularBufferManager.layer_config(RING)), 64, [1024, 1024, 1280]),
        (deepseek_v4(replay=True), 256, [1024 - 128, 1024 - 128, 1280 - 128]),
        (stack(full(PLAIN), drafter(512)), 64, [1088, 1088, 1344] if RELEASE >= 35 else [1024, 1024, 1280]),
        (stack(full(PLAIN), chunked(512)), 64, [1024, 1024, 1280]),
        (stack(full(PLAIN), chunked(576)), 64, [960, 960, 1344]),
        (stack(managers.SinkFullAttentionManager.layer_config(PLAIN, sink_len=64)), 64, [1024, 1024, 1280]),
    ],
    ids=["ring", "replayed window", "drafter", "chunked", "chunked by 9 blocks", "sinks"],
)
@pytest.mark.parametrize("batch", [2048, 300])
def test_a_prompt_and_its_next_turn_hit(rig, layers, block_size, expected, batch):
    engine, hits = rig(layers, block_size, batch), []
    for length in 1100, 1152:
        first = prompt(length, length)
        assert engine.ask(first, 200) == 0
        hits.append(engine.ask(first))
    assert [*hits, engine.ask(first + [GENERATED] * 200 + prompt(20))] == expected


@pytest.mark.parametrize("spec", [PLAIN, LATENT], ids=["plain", "latent"])
def test_with_decode_context_parallelism_each_rank_keeps_its_share(rig, cache, spec):
    engine = rig(stack(full(spec)), 64, context_shares=2)
    assert [engine.ask(prompt(1100)) for _ in range(2)] == [0, 1024]
    # A block id stands for 128 tokens, of which each rank has 64.
    assert cache.status().tiers[0].used_bytes == 2 * (1024 // 128) * 2 * spec.page_size_bytes


def test_of_a_window_shorter_than_a_block_only_the_window_is_stored(rig, cache):
    engine = rig(layers := deepseek_v4(), 256, 1000)
    engine.ask(prompt(800))
    needed = sum(
        -(-getattr(layer.manager_config.params, "sliding_window", 256) // layer.spec.block_size)
        * layer.spec.unpadded_page_size_bytes
        for layer in layers.values()
    )
    assert cache.status().tiers[0].used_bytes / 3 < 1.05 * needed


@pytest.mark.parametrize(("length", "answer", "expected"), [(900, 1, 768), (600, 1200, 1792), (1100, 1, 1024)])
def test_such_a_window_is_saved_although_its_chunks_start_has_gone(rig, length, answer, expected):
    engine = rig(deepseek_v4(), 256, 1000)
    engine.ask(prompt(length), answer)
    assert engine.ask(prompt(length) + [GENERATED] * answer + prompt(20, 2)) == expected


def test_what_was_stored_of_such_a_window_in_whole_chunks_still_loads(tmp_path, monkeypatch):
    config, hits = {"tiers": [{"type": "cpu", "size": "256MiB"}, MockTier(tmp_path).config]}, []
    for is_trimmed in False, True:
        with monkeypatch.context() as patch, ServerProcess(config) as server:
            if not is_trimmed:
                patch.setattr(kinds, "_is_shorter", lambda *_: False)
            with Rig(server.config, deepseek_v4(), 256) as engine, kvplug.Cache(server.config) as cache:
                hits.append(engine.ask(prompt(900)))
                cache.flush()
    assert hits == [0, 768]


@only_from(35, "a drafter has no manager of its own")
@pytest.mark.parametrize("batch", [2048, 8192])
@pytest.mark.parametrize(("question", "expected"), [(700, 1856), (400, 1856), (30, 1408)])
@pytest.mark.parametrize("tier", ["cpu", "mock"])
def test_a_drafters_window_lies_before_the_prompts_end(closing, tmp_path, batch, question, expected, tier):
    config = {"tiers": [{"type": "cpu", "size": "256MiB"}, MockTier(tmp_path).config]}
    cache = closing(kvplug.Cache((server := closing(ServerProcess(config))).config))
    engine, document = closing(Rig(server.config, stack(full(PLAIN), drafter(512)), 64, batch)), prompt(1900)
    engine.ask(document + prompt(300, 1))
    if tier == "mock":
        cache.flush(), cache.clear(tier="cpu")
    # The first request left the drafter's blocks from token 1472 on with the small batch, and from 1664 with the large.
    assert engine.ask(document + prompt(question, 2)) == expected


@only_from(35, "a drafter has no manager of its own")
def test_vllm_caches_no_drafters_block_that_a_load_left_unfilled(rig, cache):
    engine = rig(stack(full(PLAIN), drafter(512)), 64, 8192, prefix_cache_retention_interval=None)
    document = prompt(1900)
    engine.ask(document + prompt(700, 1))
    assert engine.ask(document + prompt(700, 2)) == 1856
    cache.clear()
    # Its window begins at token 1419, and no request has had the drafter's blocks from there to 1856.
    assert engine.ask(document + prompt(30, 3), forget=False) == 1408


def test_kv_after_a_replayed_window_is_kept_from_an_engine_that_replays_none(rig, cache):
    replaying, exact = rig(deepseek_v4(replay=True), 256), rig(deepseek_v4(), 256)
    exact.ask(prompt(900))
    assert [replaying.ask(prompt(900)) for _ in range(2)] == [0, 768 - 128]
