"""Failures that only the simulated runtime can be told to have, and the rules that it enforces."""

import gc
from ctypes import byref, c_int, c_size_t, c_void_p

import pytest
import torch
from gpu_helpers import DMA, KERNEL, PIECE, copier, engine, host_memory, noise

import kvplug
from kvplug import _native
from kvplug.client.copiers import Copy, selftest
from kvplug.testing import MockRequest, ServerProcess, wait_until

pytestmark = pytest.mark.simulated
REQUEST = MockRequest(range(32))


def pinned(cache):
    return cache.status().tiers[0].details["gpu_pinned_bytes"]


def test_what_was_queued_before_a_failure_does_not_land_later(gpu):
    tensor, own, host = noise(gpu, 8, 4096), copier(gpu, DMA), host_memory(gpu, PIECE)
    copy = Copy(own, kvplug.PagedKV(tensor, 1), [0, 2, 4], False, own.fence())
    gpu.fail("cudaEventRecord")
    with pytest.raises(RuntimeError, match="cudaEventRecord"):
        copy.run(host, [[(0, 3 * 4096)]])
    tensor.fill_(7)  # a new owner
    gpu.cuda.sim_run_all()
    assert (tensor == 7).all(), "wrong bytes"
    assert gpu.cuda.cudaGetLastError() == 0


@pytest.mark.parametrize("error", [36, 801])
def test_a_driver_without_batches_gets_single_copies(gpu, open_cache, error):
    gpu.fail("cudaMemcpyBatchAsync", error)
    mock = engine(gpu, open_cache(copy={"kernel_below": 0}))
    assert mock.save(REQUEST) == mock.load(REQUEST) == 32
    assert gpu.count("cudaMemcpyBatchAsync") == 2


def test_batches_can_be_turned_off(gpu, open_cache):
    mock = engine(gpu, open_cache(copy={"kernel_below": 0, "batched_dma": False}))
    assert (mock.save(REQUEST), mock.load(REQUEST), gpu.count("cudaMemcpyBatchAsync")) == (32, 32, 0)


def test_a_fault_in_the_engines_own_memory_shows_when_it_is_registered(gpu, open_cache):
    engine(gpu, cache := open_cache())
    kv = kvplug.PagedKV([noise(gpu, 4, 64)], 1)
    unmapped = torch.zeros(4, 64, dtype=torch.uint8)
    kv._memory = _native.BlockMemory([(unmapped.data_ptr(), 256, 0, 64, 64)], 4)
    with pytest.raises(kvplug.LayoutError, match=r"cannot copy this KV .* copy\.kernel_below"):
        cache.register("m", revision="", kv=kv)


def test_nothing_stays_pinned_or_allocated_after_a_restart_and_a_close(gpu):
    def counts():
        return [gpu.count(name) for name in ("registrations", "allocations", "host allocations")]

    gc.collect()
    before = counts()
    with ServerProcess({"tiers": [{"type": "cpu", "size": "4MiB"}]}) as server, kvplug.Cache(server.config) as cache:
        mock = engine(gpu, cache, chunk_tokens=8)
        wait_until(lambda: gpu.count("registrations") == before[0] + 1)
        server.stop(9)
        wait_until(lambda: gpu.count("registrations") == before[0])
        server.start()
        wait_until(lambda: mock.save(REQUEST) and gpu.count("registrations") == before[0] + 1)
        assert mock.load(REQUEST) == 32
    assert counts() == before


def test_a_kernel_that_fails_its_self_test_is_not_used(gpu, open_cache):
    gpu.fail("launch_copy_kernel")
    mock = engine(gpu, cache := open_cache(faults=True))
    wait_until(lambda: pinned(cache))
    assert mock.save(REQUEST) == mock.load(REQUEST) == 32


def test_an_error_that_sticks_makes_counted_misses(gpu, open_cache, monkeypatch):
    mock = engine(gpu, cache := open_cache(faults=True))
    mock.save(REQUEST)
    # Someone's kernel touches memory that is not the device's.
    stray, own = torch.zeros(1, 64, dtype=torch.uint8), copier(gpu, KERNEL)
    blocks = _native.BlockMemory([(stray.data_ptr(), 64, 0, 64, 64)], 1)
    fence = own.fence()
    with pytest.raises(RuntimeError, match="700"):
        own._executors[True].run_kernel(
            _native.Plan(blocks, [0], host_memory(gpu, PIECE), [[(0, 64)]], True), fence.cuda_event, 1
        )
    monkeypatch.setattr(type(own), "fence", lambda _: fence)
    assert (mock.load(REQUEST), mock.save(MockRequest([1] * 8)), set(cache.faults)) == (0, 0, {"retrieve", "store"})


def test_a_thread_on_another_device_stays_there(gpu):
    own, tensor, device = copier(gpu, KERNEL), noise(gpu, 1, 64), c_int()
    copy = Copy(own, kvplug.PagedKV(tensor, 1), [0], True, own.fence())
    gpu.cuda.cudaSetDevice(0)
    copy.run(host_memory(gpu, PIECE), [[(0, 64)]])
    gpu.cuda.cudaGetDevice(byref(device))
    assert device.value == 0


def test_the_double_refuses_a_legacy_batch_a_straddling_copy_and_another_device(gpu):
    host, device = host_memory(gpu, 2 * PIECE), _native.DeviceMemory(1, 4096)

    def batch(offset, stream):
        arrays = byref(c_void_p(device.address)), byref(c_void_p(host.address + offset)), byref(c_size_t(64))
        return gpu.cuda.cudaMemcpyBatchAsync(
            *arrays, c_size_t(1), byref(c_int(1)), byref(c_size_t()), c_size_t(1), stream
        )

    assert [batch(0, gpu.stream), batch(0, None), batch(PIECE - 32, gpu.stream)] == [0, 1, 1]
    gpu.cuda.cudaSetDevice(0)
    assert batch(0, gpu.stream) == 400
    with pytest.raises(AssertionError, match="capture was broken"), gpu.capturing():
        gpu.cuda.cudaStreamSynchronize(gpu.stream)


def test_a_pattern_that_is_damaged_fails_the_self_test(gpu):
    own = copier(gpu, DMA)
    own.execute = lambda *_: None
    with pytest.raises(RuntimeError, match="changed"):
        selftest._staged_round_trip(own, gpu.device)
