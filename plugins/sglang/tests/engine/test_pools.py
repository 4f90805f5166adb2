"""Every kind of host pool and layout, also those whose copies to the device need a GPU."""

from functools import partial

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang_pools import attach, indexer_pool, mamba_pool, mha_pool, mla_pool, publish_arguments, slots, storage_config
from sglang_process import IS_OLD

import kvplug
from kvplug_sglang import KVPlugStorage
from kvplug_sglang.pools import _tensors

pytestmark = pytest.mark.ci

KEYS = [f"page {number}" for number in range(8)]
POOLS = {
    **{
        f"mha {name}": partial(mha_pool, name)
        for name in ("layer_first", "page_first", "page_first_direct", "page_head")
    },
    **{f"mla {name}": partial(mla_pool, name) for name in ("layer_first", "page_first", "page_first_direct")},
    **{f"indexer {name}": partial(indexer_pool, name) for name in ("layer_first", "page_first_direct")},
    "unequal K and V": partial(mha_pool, "page_first_direct", v_size=4),
    "mamba": partial(mamba_pool, "page_first_direct"),
    "mamba with more state": partial(mamba_pool, "page_first_direct", extra=True),
}


@pytest.fixture(autouse=True)
def arguments():
    publish_arguments()


def randomised(pool):
    for tensor in _tensors([value for name, value in vars(pool).items() if name.endswith(("buffer", "state_buffers"))]):
        tensor.view(torch.uint8).random_(256)
    return pool


def page(pool, number):
    """As SGLang itself reads it."""
    if pool.layout == "page_first_direct" and isinstance(getattr(pool, "kv_buffer", None), tuple):
        return b"".join(half[number].view(torch.uint8).numpy().tobytes() for half in pool.kv_buffer)
    return pool.get_data_page(number * pool.page_size).view(torch.uint8).numpy().tobytes()


def test_every_kind_round_trips_and_none_is_given_anothers_pages(backend):
    for name, make in POOLS.items():
        source, target = randomised(make()), randomised(make())
        writer, reader = backend({"kv": source}), backend({"kv": target})
        expected = [page(target, number) for number in range(16)]
        assert reader.batch_exists(KEYS) == 0, name
        assert writer.batch_set_v1(KEYS[:3], slots(source, [15, 0, 7])) == [True] * 3
        assert reader.batch_exists(KEYS) == 3
        assert reader.batch_get_v1(KEYS[:4], slots(target, [1, 2, 15, 9])) == [True, True, True, False]
        expected[1], expected[2], expected[15] = (page(source, number) for number in (15, 0, 7))
        assert [page(target, number) for number in range(16)] == expected, name


def write(backend, name, pages):
    transfer = PoolTransfer(name, slots(backend.registered_pools[name], pages), keys=[KEYS[page] for page in pages])
    assert backend.batch_set_v2([transfer]) == {name: [True] * len(pages)}


def test_hit_policies(backend):
    pools = {name: mha_pool("page_first") for name in ("kv", "swa", "indexer", "blocks")}
    storage = backend({**pools, "mamba": mamba_pool("page_first")})
    for name, pages in {"kv": range(7), "swa": [0, 2, 3, 5, 6, 7], "mamba": [3, 4, 6], "indexer": range(5)}.items():
        write(storage, name, pages)
    write(storage, "blocks", [1, 5])
    window = PoolTransfer("swa", keys=["?"] * 2, hit_policy=PoolHitPolicy.TRAILING_PAGES)
    state = PoolTransfer("mamba", keys=["?"], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    blocks = PoolTransfer("blocks", hit_policy=PoolHitPolicy.BLOCK_GROUPS, block_pages=2)

    def ends(*transfers):
        found = storage.batch_exists_v2(KEYS, list(transfers))
        assert found.kv_hit_pages == max(found.restorable_prefix_pages)
        return found.restorable_prefix_pages

    assert [ends(window), ends(window, state), ends(window, state, PoolTransfer("indexer"))] == [[1, 4, 7], [4, 7], [4]]
    assert ends(blocks) == [*range(1, 8)]
    assert storage.batch_exists_v2(KEYS, [state, blocks]).extra_pool_hit_pages == {"kv": 7, "mamba": 7, "blocks": 2}
    reads = [PoolTransfer("swa", slots(pools["swa"], [9 + page]), keys=[KEYS[page]]) for page in (0, 1)]
    assert storage.batch_get_v2(reads) == {"swa": [True, False]}


def test_a_main_pool_that_holds_no_bytes_and_a_pool_that_comes_late(backend):
    storage = backend({"kv": LogicalHostPool(256, 16)})
    storage.register_mem_host_pool_v2(mla_pool("page_first"), "indexer")
    assert storage.batch_set_v1(KEYS, torch.arange(128)) == [True] * 8
    assert (storage.batch_exists(KEYS), storage.batch_exists_v2(KEYS, [PoolTransfer("indexer")]).kv_hit_pages) == (0, 0)
    write(storage, "indexer", range(3))
    assert storage.batch_exists_v2(KEYS, [PoolTransfer("indexer")]).kv_hit_pages == 3


def test_ranks_share_only_what_they_have_in_common(backend):
    def rank(**place):
        pools = {"kv": mla_pool("page_first"), "mamba": mamba_pool("page_first")}
        pools |= {} if IS_OLD else {"draft": mha_pool("page_first")}
        return backend(pools, **{"tp_size": 2, "pp_size": 2, "is_mla_model": True, **place})

    writer = rank()
    for name in writer.registered_pools:
        write(writer, name, [0])
    transfers = [PoolTransfer(name) for name in writer.registered_pools if name != "kv"]
    own = len(transfers)
    found = [rank(**place).batch_exists_v2(KEYS, transfers) for place in ({}, {"tp_rank": 1}, {"pp_rank": 1})]
    expected = [[1] + [1] * own, [1] + [0] * own, [0] + [0] * own]
    assert [list(each.extra_pool_hit_pages.values()) for each in found] == expected


def test_a_hybrid_hit_has_every_part_of_its_own_prompts_state(backend):
    """SGLang issue 39830: a hit left another request's side state in the slot."""

    def engine():
        states = randomised(mamba_pool("page_first_direct", extra=True))
        return backend({"kv": mha_pool("page_first_direct"), "mamba": states}), states

    def parts(states, slot):
        tensors = states.temporal_buffer, *states.conv_buffer, *states.slot_state_buffers
        return [tensor[slot].view(torch.uint8).tolist() for tensor in tensors]

    (writer, source), (reader, target) = engine(), engine()
    prompts = [[*KEYS[:2], f"{name} 2", f"{name} 3"] for name in ("first", "second")]
    for slot, keys in enumerate(prompts):
        assert all(writer.batch_set_v1(keys, slots(writer.mem_pool_host, range(4))))
        assert writer.batch_set_v2([PoolTransfer("mamba", slots(source, [slot]), keys=[keys[2]])]) == {"mamba": [True]}
    state = PoolTransfer("mamba", keys=["?"], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    # Attention has four pages of each, and two of a third prompt, but only a page with a state can end a hit.
    assert [reader.batch_exists_v2(keys, [state]).kv_hit_pages for keys in (*prompts, KEYS)] == [3, 3, 0]
    for slot, keys in enumerate(prompts):
        assert reader.batch_get_v2([PoolTransfer("mamba", slots(target, [5]), keys=[keys[2]])]) == {"mamba": [True]}
        assert (len(parts(target, 5)), parts(target, 5)) == (3, parts(source, slot))


def test_an_adapters_files_and_the_arguments_are_in_the_key(backend, tmp_path):
    def hits(**arguments):
        publish_arguments(**arguments)
        storage = backend({"kv": mha_pool("page_first")})
        found = storage.batch_exists(KEYS)
        write(storage, "kv", [0])
        return found

    (weights := tmp_path / "adapter_model.safetensors").write_text("1")
    lora = {"lora_paths": [f"sql={tmp_path}"]}
    assert [hits(**lora), hits(**lora), hits(json_model_override_args='{"rope_theta": 5}')] == [0, 1, 0]
    weights.write_text("2")
    assert hits(**lora) == 0
    attached_later = {"hicache_storage_backend": "file"}
    assert [hits(), hits(), hits(**attached_later), hits(**attached_later)] == [0, 1, 0, 0]


def test_a_private_pool_is_sized_for_the_device_pools_of_all_ranks(backend, monkeypatch):
    asked, open_cache = [], kvplug.Cache
    monkeypatch.setattr(kvplug, "Cache", lambda *a, **k: asked.append(k["engine_kv_bytes"]) or open_cache(*a, **k))
    runtime_context.get_context().override("test", tp_size=4, dp_size=2)
    backend({"kv": mha_pool("page_first"), "swa": mha_pool("page_first", layers=1)}, tp_size=4)
    # Each device pool has one page of 16 tokens, with K and V of 2 heads of 8 values in each layer.
    assert asked == [8 * (3 + 1) * 16 * 2 * 2 * 8 * 2]


@pytest.mark.parametrize(
    ("place", "warnings"), [({}, 1), ({"tp_rank": 1}, 0), ({"is_mla_model": True}, 0)], ids=["first", "second", "MLA"]
)
def test_a_small_pool_is_warned_of_once(backend, caplog, place, warnings):
    runtime_context.get_context().override("test", tp_size=8)
    pool = mla_pool("page_first")
    pool.device_capacity_tokens = 64 * 2**20 // pool.size_per_token  # the server has 256 MiB
    backend({"kv": pool}, tp_size=8, **place)
    assert caplog.text.count("smaller than the engine's own KV cache") == warnings


def test_it_announces_itself_once_and_counts_each_loaded_token_once(backend, cache, caplog):
    caplog.set_level("INFO", "kvplug")
    runtime_context.get_context().override("test", tp_size=2, served_model_name="prod")
    for rank in range(2):
        pools = {"kv": mha_pool("page_first"), "swa": mha_pool("page_first", layers=1)}
        storage = backend(pools, tp_size=2, tp_rank=rank)
        for name, pool in pools.items():
            storage.batch_set_v2([PoolTransfer(name, host_indices=slots(pool, [0, 1]), keys=KEYS[:2])])
            storage.batch_get_v2([PoolTransfer(name, host_indices=slots(pool, [2, 3, 4]), keys=KEYS[:3])])
        storage.batch_exists(KEYS)  # it follows the counts on this rank's connection
    assert caplog.text.count(" is on: pool 256 MiB") == 1
    assert cache.status().counters.loaded_tokens_by_tier == {"cpu": 2 * pools["kv"].page_size}
    assert {model.served_name for model in cache.status().models} == {"prod"}


def test_wrong_settings(server):
    with pytest.raises(kvplug.ConfigError, match="interface_v1"):
        KVPlugStorage(storage_config({}), {})
    with pytest.raises(kvplug.ConfigError, match="nearest is 'server'"):
        attach({"sever": server.address}, {})
