import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import torch

import kvplug
from kvplug.client.copiers import Copy
from kvplug.client.copiers.native import CpuCopier
from kvplug.testing import MockEngine, MockRequest, wait_until


def paged(blocks=32, **options):
    tensors = [torch.randn(blocks, 4, 8) for _ in range(3)]
    return tensors, kvplug.PagedKV(tensors, block_size=4, **options)


def test_store_lookup_retrieve(cache):
    tensors, kv = paged()
    before = [tensor.clone() for tensor in tensors]
    model = cache.register("llama", revision="0e9e39f", kv=kv)
    keys = model.keys(range(19), salt="tenant-a", tags={"lora": "sql-v2"})
    assert model.lookup(keys).tokens == 0

    assert model.store(keys, [9, 3, 4, 7, 1]).result().tokens == 16
    with model.lookup(keys) as hit:
        assert hit.tokens == 16
        assert model.retrieve(hit, [20, 11, 12, 30, 25, 26]).result().tokens == 16
    for tensor, expected in zip(tensors, before, strict=True):
        expected[[20, 11, 12, 30]] = expected[[9, 3, 4, 7]]
        assert torch.equal(tensor, expected)


@pytest.mark.parametrize(("shared", "expected"), [(0, 0), (7, 0), (8, 8), (23, 16), (32, 32)])
def test_a_hit_is_the_shared_whole_chunks(cache, shared, expected):
    engine = MockEngine(cache)
    engine.save(MockRequest(range(32)))
    assert engine.load(MockRequest([*range(shared), *[99] * 20])) == expected


@pytest.mark.parametrize("length", [0, 7])
def test_less_than_a_chunk_is_not_stored(cache, length):
    engine = MockEngine(cache)
    assert engine.save(MockRequest(range(length))) == engine.load(MockRequest(range(length))) == 0


@pytest.mark.parametrize(
    ("start", "end", "expected"), [(8, None, 24), (12, None, 20), (4, 31, 20), (32, None, 0), (40, 8, 0)]
)
def test_loading_leaves_what_the_engine_has_alone(cache, start, end, expected):
    engine, request = MockEngine(cache), MockRequest(range(32))
    engine.save(request)
    assert engine.load(request, start=start, end=end) == expected


def test_a_chunked_prefill_stores_as_it_goes(cache):
    engine, request = MockEngine(cache), MockRequest(range(40))
    assert engine.save(request, end=12) == 8
    assert engine.load(request) == 8
    assert engine.save(request, start=12, end=28) == 12
    assert engine.load(request) == 24


def test_a_tail_serves_an_engine_that_has_the_head(cache):
    engine, request = MockEngine(cache), MockRequest(range(32))
    assert engine.save(request, start=16) == 16
    assert engine.load(request) == 0
    assert engine.load(request, start=16) == 16


def test_an_adapter_can_load_less_than_the_hit(cache):
    engine, request = MockEngine(cache), MockRequest(range(32))
    engine.save(request)
    model = engine.models[0]
    with model.lookup_async(engine.keys(request)).result() as hit, engine.blocks_for(request) as blocks:
        assert model.retrieve(hit, blocks, end=31).result().tokens == 28
        engine.check(request, blocks, model.rank, 0, 28)


def test_cached_chunks_are_not_copied_again(cache):
    engine = MockEngine(cache)
    engine.save(MockRequest(range(16)))
    assert engine.save(MockRequest(range(24))) == 24
    assert cache.status().tiers[0].stored_chunks == 3


@pytest.mark.parametrize(
    ("block_size", "options", "expected"),
    [(4, {}, 8), (3, {}, 9), (48, {}, 48), (4, {"chunk_tokens": 1}, 4), (4, {"align_tokens": 6}, 12)],
)
def test_chunks_are_rounded_to_the_engine(cache, block_size, options, expected):
    kv = kvplug.PagedKV([torch.zeros(2, 8)], block_size)
    assert cache.register("m", revision="", kv=kv, **options).chunk_tokens == expected


def test_a_layout_needs_no_addresses_and_memory_is_bound_later(cache):
    meta = kvplug.PagedKV([torch.empty(2, 4, 8, device="meta") for _ in range(3)], block_size=4)
    scheduler = cache.register(
        "m", revision="", kv=msgspec.json.decode(msgspec.json.encode(meta.layout), type=kvplug.Layout)
    )
    keys = scheduler.keys(range(8))
    with pytest.raises(kvplug.InputError, match="bind"):
        scheduler.store(keys, [0, 1])

    (source, source_kv), (destination, destination_kv) = paged(8), paged(50)
    assert scheduler.bind(source_kv).store(keys, [0, 1]).result().tokens == 8
    with scheduler.lookup(keys) as hit:
        assert scheduler.bind(destination_kv).retrieve(hit, [49, 48]).result().tokens == 8
    assert torch.equal(destination[2][[49, 48]], source[2][:2])
    with pytest.raises(kvplug.LayoutError, match="dtype is 'int32' here and 'float32' there"):
        scheduler.bind(kvplug.PagedKV([tensor.view(torch.int32) for tensor in source], block_size=4))


def test_opaque_keys_have_results_of_their_own(cache):
    (full, full_kv), (_, window_kv) = paged(), paged(window=4)
    model = cache.register("m", revision="", kv={"kv": full_kv, "swa": window_kv}, chunk_tokens=1)
    assert model.put(["a", b"c", "a"], [0, 1, 2], group="kv").result() == [True, True, True]
    assert model.exists(["a", "b", b"c", "c"], group="kv") == [True, False, True, False]
    assert model.exists(["a"], group="swa") == model.exists(model.opaque_keys(["a"], salt=""), group="kv") == [False]
    assert model.put([], [], group="kv").result() == []

    untouched = full[0][11].clone()
    assert model.get([b"c", "b", "a"], [10, 11, 12], group="kv").result() == [True, False, True]
    assert torch.equal(full[0][10:13], torch.stack([full[0][1], untouched, full[0][0]]))


def test_an_engines_own_digests_serve_for_prefixes(cache):
    model = cache.register("m", revision="", kv=paged()[1])
    model.store(model.opaque_keys([b"x"]).extend([b"xy"]), range(4)).result()
    with model.lookup(model.opaque_keys([b"x", b"xy", b"xyz"])) as hit:
        assert hit.tokens == 16


def test_store_returns_at_once_and_is_invisible_until_committed(cache, pause_copies):
    model = cache.register("m", revision="", kv=paged()[1])
    keys, gate = model.keys(range(16)), pause_copies()
    future = model.store(keys, range(4))
    assert gate.reached.wait(10)
    assert not future.done()
    assert not future.cancel()
    assert model.lookup(keys).tokens == 0
    gate.resume.set()
    cache.flush()
    assert future.result(0).tokens == 16


def test_the_block_list_may_change_once_store_has_returned(cache, pause_copies):
    engine, request = MockEngine(cache), MockRequest(range(16))
    gate = pause_copies()
    with engine.blocks_for(request) as blocks:
        engine.compute(request, blocks)
        future = engine.models[0].store(engine.keys(request), blocks)
        blocks["kv"].reverse()
        gate.resume.set()
        future.result()
    assert engine.load(request) == 16


def test_a_failed_copy_is_a_counted_miss(open_cache, monkeypatch, caplog):
    cache = open_cache(faults=True)
    engine = MockEngine(cache)
    engine.save(MockRequest(range(16)))
    with monkeypatch.context() as patch:
        patch.setattr(Copy, "run", lambda *_: 1 / 0)
        assert engine.save(MockRequest(range(1, 17))) == 0
        assert engine.load(MockRequest(range(16))) == 0
    assert cache.status().faults == {"store": 1, "retrieve": 1}
    assert "division by zero" in caplog.text
    assert engine.load(MockRequest(range(1, 17))) == 0
    assert engine.load(MockRequest(range(16))) == 16


def test_memory_that_moves_under_a_queued_copy_is_not_read(open_cache, pause_copies):
    tensors, kv = paged()
    model = open_cache(faults=True).register("m", revision="", kv=kv)
    gate = pause_copies()
    future = model.store(model.keys(range(8)), [0, 1])
    tensors[0].resize_(10000, 4, 8)
    gate.resume.set()
    assert future.result().tokens == 0


def test_a_copy_follows_the_fence_of_the_thread_that_asked(cache, monkeypatch):
    fences = []
    monkeypatch.setattr(CpuCopier, "fence", lambda _: threading.current_thread())
    monkeypatch.setattr(CpuCopier, "execute", lambda _, copy, *rest: fences.append(copy.fence))
    model = cache.register("m", revision="", kv=paged()[1])
    model.put(["a"], [0, 1]).result()
    model.get(["a"], [0, 1]).result()
    assert fences == [threading.current_thread()] * 2


def test_many_threads_in_a_small_pool_get_only_right_bytes(open_cache):
    engine = MockEngine(open_cache(size=12 * 4096))

    def serve(seed):
        requests = [MockRequest([(seed + turn) % 5] * 8 + [turn % 3] * 16) for turn in range(60)]
        loaded = 0
        for request in requests:
            loaded += engine.load(request)
            engine.save(request)
        return loaded

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(serve, range(6))) > 0


def pool_mappings():
    return Path("/proc/self/maps").read_text().count("kvplug-pool")


def test_close_finishes_transfers_and_frees_everything(pause_copies):
    gc.collect()
    before = pool_mappings(), len(os.listdir("/proc/self/fd")), set(threading.enumerate())
    cache = kvplug.Cache({"chunk_tokens": 8})
    model = cache.register("m", revision="", kv=paged()[1])
    assert pool_mappings() == before[0] + 1
    gate = pause_copies()
    futures = [model.store(model.keys(range(n, n + 8)), [0, 1]) for n in range(3)]
    threading.Timer(0.05, gate.resume.set).start()
    cache.close()
    assert [future.result(0).tokens for future in futures] == [8, 8, 8]
    assert (pool_mappings(), len(os.listdir("/proc/self/fd"))) == before[:2]
    assert not [thread for thread in set(threading.enumerate()) - before[2] if "kvplug" in thread.name]
    cache.close()


def test_an_abandoned_cache_frees_everything():
    gc.collect()
    mappings, threads = pool_mappings(), set(threading.enumerate())
    MockEngine(kvplug.Cache({"chunk_tokens": 8})).save(MockRequest(range(8)))
    gc.collect()
    wait_until(lambda: pool_mappings() == mappings and set(threading.enumerate()) <= threads)


def test_closing_under_load_gives_results_or_closed_errors():
    cache = kvplug.Cache({"chunk_tokens": 8, "tiers": [{"type": "cpu", "size": "1MiB"}]})
    engine, busy = MockEngine(cache), threading.Barrier(5)

    def serve(seed):
        engine.save(MockRequest([seed] * 16))
        busy.wait()
        while True:
            engine.save(MockRequest([seed] * 24))
            engine.load(MockRequest([seed] * 24))

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(serve, seed) for seed in range(4)]
        busy.wait()
        cache.close()
        assert [type(future.exception()) for future in futures] == [kvplug.ClosedError] * 4


def test_a_callback_that_would_wait_for_itself_is_refused(cache, pause_copies):
    model = cache.register("m", revision="", kv=paged()[1])
    gate, errors, called = pause_copies(), [], threading.Event()

    def callback(_):
        for action in (cache.flush, cache.close, model.close):
            with pytest.raises(kvplug.InputError) as error:
                action()
            errors.append(error)
        called.set()

    model.store(model.keys(range(8)), [0, 1]).add_done_callback(callback)
    gate.resume.set()
    assert called.wait(10)
    assert len(errors) == 3


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_import_brings_in_no_torch_numpy_or_plugin():
    result = run_python("import sys, kvplug; print(*sys.modules)")
    assert "kvplug.client.cache" in result.stdout
    slow = "torch", "numpy", "kvplug.builtin", "kvplug_"
    assert not [name for name in result.stdout.split() if name.startswith(slow)]


def test_a_cache_needs_no_torch_and_may_be_left_open_at_exit():
    result = run_python("import sys, kvplug; cache = kvplug.Cache(); print('torch' in sys.modules)")
    assert (result.returncode, result.stdout, result.stderr) == (0, "False\n", "")


def test_threads_go_on_serving_after_the_main_thread_has_returned():
    result = run_python("""
import threading, kvplug
def serve():
    threading.main_thread().join()
    print(cache._runtime.stores.submit(None, lambda: "ran").result())
cache = kvplug.Cache()
threading.Thread(target=serve).start()
""")
    assert result.stdout == "ran\n"


def test_a_forked_child_is_refused_and_harms_nothing():
    result = run_python("""
import os, sys, kvplug
with kvplug.Cache() as cache:
    if os.fork() == 0:
        try:
            cache.status()
        except kvplug.ClosedError as error:
            sys.exit(str(error))
    print(os.waitstatus_to_exitcode(os.wait()[1]), cache.status().holds)
""")
    assert result.stdout == "1 0\n"
    assert "fork" in result.stderr
