"""Copies keep the link busy. The simulated runtime counts the calls, and keeps their order."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_helpers import DMA, copier, host_memory, noise

import kvplug
from kvplug.client.copiers import Copy
from kvplug.testing import wait_until

pytestmark = pytest.mark.simulated
MIB = 2**20


def layers(gpu, layout):
    """Llama-3.1-70B on one of eight ranks."""
    if layout == "block outermost, a storage each":
        return [torch.from_dlpack(layer) for layer in noise(gpu, 64, 80, 8192).unbind(1)]
    whole = noise(gpu, 80, 64, 8192)
    return [torch.from_dlpack(layer) for layer in whole] if layout == "a storage each" else whole.unbind()


def round_trip(gpu, cache, tensors):
    """Two chunks in falling blocks. Returns the calls of each kind that it took."""
    model = cache.register("m", revision="", kv=kvplug.PagedKV(tensors, 16), chunk_tokens=256)
    wait_until(lambda: cache.status().tiers[0].details["gpu_pinned_bytes"])
    names, expected = ("cudaMemcpy2DAsync", "cudaMemcpyBatchAsync", "launch_copy_kernel"), torch.stack(tensors)[:, 32:]
    before = [gpu.count(name) for name in names]
    model.store(keys := model.keys(range(512)), range(63, 31, -1)).result()
    with model.lookup(keys) as hit:
        assert model.retrieve(hit, range(31, -1, -1)).result().tokens == 512
    assert torch.equal(torch.stack(tensors)[:, :32], expected)
    return [gpu.count(name) - earlier for name, earlier in zip(names, before, strict=True)]


@pytest.mark.parametrize("layout", ["one storage", "a storage each", "block outermost, a storage each"])
def test_a_block_of_all_layers_is_one_copy_and_takes_no_kernel(gpu, open_cache, layout):
    cache = open_cache(tiers=[{"type": "cpu", "size": "32MiB"}])
    assert round_trip(gpu, cache, layers(gpu, layout)) == [2 * 32, 0, 0]


def test_strided_copies_can_be_turned_off(gpu, open_cache):
    cache = open_cache(tiers=[{"type": "cpu", "size": "32MiB"}], copy={"strided_dma": False})
    assert round_trip(gpu, cache, layers(gpu, "one storage")) == [0, 0, 4]


@pytest.mark.parametrize("error", [1, 12])
def test_the_kernel_serves_memory_that_the_driver_will_not_stride_over(gpu, open_cache, caplog, error):
    gpu.fail("cudaMemcpy2DAsync", error, after=3)  # the self-test's pass
    cache = open_cache(tiers=[{"type": "cpu", "size": "32MiB"}])
    assert round_trip(gpu, cache, layers(gpu, "one storage")) == [0, 0, 4]
    assert caplog.text.count("refuses strided copies of this KV, so they are made by a kernel") == 1


@pytest.mark.parametrize(("slices", "last_of_short"), [(1, 3), (6, 8), (20, 38)])
def test_a_short_load_passes_between_the_slices_of_a_long_one_which_does_not_starve(gpu, slices, last_of_short):
    """After 16 slices of others, the oldest moves 16 of its own."""
    own, memory = copier(gpu, DMA), host_memory(gpu, 16 * MIB, piece=16 * MIB)
    long, short = torch.zeros(2, 1, 16 * MIB, dtype=torch.uint8)
    passing = []

    def load(tensor, count):
        Copy(own, kvplug.PagedKV(tensor, 1), [0] * count, False, own.fence()).run(memory, [[(0, 16 * MIB)]] * count)

    def before_waiting():
        # Once the long load has queued its first three slices, it is held until the short one has begun.
        if not passing and gpu.copies_to(long)[0] >= 0:
            passing.append(None)
            passing.append(thread.submit(load, short, slices))
            wait_until(lambda: gpu.copies_to(short)[0] >= 0)

    with ThreadPoolExecutor(1) as thread, gpu.before_waiting(before_waiting):
        load(long, 26)
        passing[1].result()
    first, last = gpu.copies_to(short)
    # When the turn changes hands, both loads have been granted a slice, and either may queue its own first.
    assert first == 3
    assert abs(last - last_of_short) <= 1


@pytest.mark.parametrize("to_host", [False, True])
def test_the_next_job_is_queued_before_the_last_has_ended(gpu, open_cache, to_host):
    cache, tensor = open_cache(copy={"kernel_below": 0}, chunk_tokens=1), noise(gpu, 4, 4096)
    model = cache.register("m", revision="", kv=kvplug.PagedKV(tensor, 1))
    if not to_host:
        model.put([b"0", b"1"], [0, 1]).result()
    before, waits, queued_at_ends = gpu.count("cudaMemcpyBatchAsync"), Counter(), []

    def before_waiting():
        # A job waits first for the engine's work, and then for its own copy.
        waits[threading.get_ident()] += 1
        if waits[threading.get_ident()] == 2:
            deadline = time.monotonic() + 20
            while gpu.count("cudaMemcpyBatchAsync") < before + 2 and time.monotonic() < deadline:
                time.sleep(0.001)
            queued_at_ends.append(gpu.count("cudaMemcpyBatchAsync") - before)

    with gpu.before_waiting(before_waiting):
        jobs = [(model.put if to_host else model.get)([key], [block]) for key, block in ((b"0", 2), (b"1", 3))]
        assert [job.result() for job in jobs] == [[True], [True]]
    assert queued_at_ends == [2, 2]


def test_a_store_counts_the_chunks_that_the_store_before_it_is_still_writing(gpu, open_cache, monkeypatch):
    cache, second_has_copied, run = open_cache(chunk_tokens=1), threading.Event(), Copy.run
    model = cache.register("m", revision="", kv=kvplug.PagedKV(noise(gpu, 4, 4096), 1))

    def first_ends_last(copy, *arguments):
        assert copy.blocks != [0] or second_has_copied.wait(20)
        run(copy, *arguments)
        second_has_copied.set()

    monkeypatch.setattr(Copy, "run", first_ends_last)
    stores = [model.store(model.keys(range(tokens)), range(tokens)) for tokens in (1, 3)]
    assert [store.result().tokens for store in stores] == [1, 3]
