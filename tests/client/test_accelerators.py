"""The choice of a copier, with stand-ins for the GPU that run the same plans on the CPU."""

import mmap
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import kvplug
from kvplug import _native
from kvplug.client import copiers, tracing
from kvplug.client.copiers import selftest
from kvplug.client.copiers.native import CudaCopier
from kvplug.client.copiers.through_torch import TorchCopier
from kvplug.core.faults import Faults
from kvplug.testing import MockEngine, MockRequest

CPU = torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(broken=None, pinnable=True, calls=[], executors=[], faults=Faults())
    events = []

    class Executor:
        def __init__(self, device, most_runs, batches):
            pass

        def run(self, name, ready, copy):
            assert ready == events[-1]
            gpu.calls.append(name)
            gpu.executors.append(self)
            if gpu.broken == f"{name} raises":
                raise RuntimeError("invalid argument")
            if gpu.broken != f"{name} does nothing" and (gpu.broken != "loads do nothing" or len(gpu.calls) % 2):
                copy()

        def run_dma(self, plan, ready, strided, layers=None):
            self.run("strided" if strided else "dma", ready, lambda: plan.run_on_cpu(1, "memcpy"))

        def run_kernel(self, plan, ready, thread_blocks, layers=None):
            self.run("kernel", ready, lambda: plan.run_kernel_on_cpu(thread_blocks))

    def pin(memory, device):
        if not gpu.pinnable:
            raise RuntimeError("out of memory")

    def fence(copier):
        events.append(len(events) + 1)
        return SimpleNamespace(cuda_event=events[-1])

    monkeypatch.setattr(_native, "GpuExecutor", Executor, raising=False)
    monkeypatch.setattr(CudaCopier, "fence", fence)
    monkeypatch.setattr(_native.HostMemory, "pin_next_piece", pin)
    monkeypatch.setattr(selftest, "_staged_round_trip", lambda *_: None)
    monkeypatch.setattr(copiers, "_why_not_native", lambda _: None)
    gpu.choose = lambda: copiers.accelerator_copier(CPU, kvplug.CopyConfig(), gpu.faults)
    return gpu


def test_all_executors_are_tried_both_ways_on_a_stream_each(gpu, caplog):
    assert isinstance(gpu.choose(), CudaCopier)
    assert (gpu.calls, caplog.text) == (["dma"] * 6 + ["strided"] * 2 + ["kernel"] * 2, "")
    assert gpu.executors[0] is not gpu.executors[1]


@pytest.mark.parametrize("broken", ["dma raises", "dma does nothing", "loads do nothing"])
def test_a_failed_self_test_warns_and_falls_back_to_torch(gpu, caplog, broken):
    gpu.broken = broken
    assert isinstance(gpu.choose(), TorchCopier)
    assert "through torch" in caplog.text
    assert sum(gpu.faults.counts().values()) == 1


@pytest.mark.parametrize("broken", ["kernel raises", "kernel does nothing"])
def test_dma_takes_the_place_of_a_kernel_that_fails(gpu, caplog, broken):
    gpu.broken = broken
    assert gpu.choose().kernel_below == 0
    assert "DMA takes its place" in caplog.text


def test_two_mistakes_that_cancel_are_noticed():
    class Shifted(TorchCopier):
        def execute(self, copy, plan, memory, chunks):
            super().execute(copy, plan, memory, [[(offset + 1, length)] for ((offset, length),) in chunks])

    with pytest.raises(RuntimeError, match="reached host memory changed"):
        selftest.round_trip(Shifted(CPU), CPU, selftest.host_memory())


@pytest.mark.parametrize(
    ("fragment", "layers", "fault", "expected"),
    [
        (8192, 1, None, "kernel"),
        (8192, 1, "no pinning", "kernel"),
        (8192, 1, "kernel raises", "dma"),
        (32768, 1, None, "dma"),
        (8192, 32, None, "strided"),
        (8192, 32, "strided does nothing", "kernel"),
        (2**18, 2, None, "dma"),
    ],
)
def test_the_kernel_takes_only_what_dma_cannot_copy_in_large_pieces(gpu, fragment, layers, fault, expected):
    gpu.pinnable, gpu.broken = fault != "no pinning", fault
    copier = gpu.choose()
    kv = kvplug.PagedKV(torch.zeros(layers, 4, fragment, dtype=torch.uint8).unbind(), 1)
    copiers.Copy(copier, kv, [2, 0], True, copier.fence()).run(kvplug.HostMemory(mmap.mmap(-1, 2**20)), [[(0, 2**20)]])
    assert gpu.calls[-1] == expected


def test_copies_through_torch_lie_between_a_wait_for_the_engine_and_one_for_themselves():
    copier, calls = TorchCopier(CPU), []
    copier._runtime = SimpleNamespace(device=nullcontext, stream=nullcontext)
    copier._stream = SimpleNamespace(wait_event=calls.append, synchronize=lambda: calls.append("synchronize"))
    copier._copy = lambda *_: calls.append("copy")
    copier.execute(SimpleNamespace(fence="the fence"), None, None, None)
    assert calls == ["the fence", "copy", "synchronize"]


def test_lookups_and_copies_have_nvtx_ranges(cache, monkeypatch):
    ended = []
    assert tracing._nvtx(), "the other tests run with the real package"
    recording = SimpleNamespace(start_range=lambda name, domain: name, end_range=ended.append)
    monkeypatch.setattr(tracing, "_nvtx", lambda: recording)
    engine = MockEngine(cache)
    engine.save(MockRequest(range(8))), engine.load(MockRequest(range(8)))
    monkeypatch.setattr(tracing, "_nvtx", lambda: None)
    assert (engine.load(MockRequest(range(8))), ended) == (8, ["copy out", "lookup", "copy in"])


def test_another_accelerator_copies_through_torch(caplog):
    assert isinstance(copiers.accelerator_copier(CPU, kvplug.CopyConfig(), Faults()), TorchCopier)
    assert "only CPUs and CUDA" in caplog.text


def test_a_device_that_nothing_can_copy_is_refused(monkeypatch):
    monkeypatch.setattr(TorchCopier, "execute", lambda *_: None)
    with pytest.raises(kvplug.LayoutError, match="cannot copy"):
        copiers.accelerator_copier(CPU, kvplug.CopyConfig(), Faults())


def test_a_cpu_only_build_says_so(monkeypatch):
    monkeypatch.setattr(_native, "with_cuda", False)
    assert "built CPU-only" in copiers._why_not_native(torch.device("cuda:0"))


@pytest.mark.skipif(not _native.with_cuda, reason="built without CUDA")
def test_the_real_runtime_fails_cleanly_on_a_device_that_is_not_there():
    with pytest.raises(RuntimeError, match="cuda"):
        _native.GpuExecutor(999, 1, True)
