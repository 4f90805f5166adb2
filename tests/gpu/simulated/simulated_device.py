"""Importing this puts the simulated build in the extension's place. Every `PagedKV` then lies on its GPU 1."""

import ctypes
import importlib.util
import sys
import threading
from contextlib import contextmanager
from ctypes import byref, c_long, c_size_t, c_void_p
from types import SimpleNamespace

import torch
from simulated_build import build

assert "kvplug" not in sys.modules
_spec = importlib.util.spec_from_file_location("kvplug._native", build())
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])

import kvplug  # noqa: E402

kvplug._native = sys.modules[_spec.name]

from kvplug.client.copiers import selftest  # noqa: E402
from kvplug.client.copiers.through_torch import regions_as_bytes  # noqa: E402

cuda = ctypes.CDLL(_spec.origin)
cuda.sim_capture.restype = ctypes.c_bool
cuda.sim_count.restype = ctypes.c_long
cuda.sim_share_locked.restype = ctypes.c_double
_kept = []  # for ever, or host memory could come to lie where the device's was


def ok(result):
    assert result == 0, result


class Event:
    def __init__(self, blocking):
        assert blocking, "a thread that waits for it would spin"

    def record(self, stream):
        event = c_void_p()
        ok(cuda.cudaSetDevice(1))
        ok(cuda.cudaEventCreateWithFlags(byref(event), 0))
        ok(cuda.cudaEventRecord(event, stream))
        self.cuda_event = event.value


class Stream(c_void_p):
    @property
    def cuda_stream(self):
        return self.value


def _as_on_the_cpu(kv):
    return SimpleNamespace(device="cpu", block_count=kv.block_count, _runs=kv._runs)


class SimulatedGpu:
    is_real, device, cuda = False, torch.device("cuda:1"), cuda
    home = torch.device("cpu")

    def __init__(self, monkeypatch, seed):
        cuda.sim_reset(seed)
        ok(cuda.cudaSetDevice(1))
        self.stream = Stream()
        ok(cuda.cudaStreamCreateWithPriority(byref(self.stream), 1, 0))
        describe = kvplug.PagedKV._describe

        def on_the_device(kv, tensors, *arguments):
            describe(kv, tensors, *arguments)
            if kv.device.type == "cpu":
                kv.device = self.device
                for tensor in tensors:
                    self._adopt(tensor)

        def to(tensor, target, real=torch.Tensor.to, **options):
            return tensor.clone() if target == self.device else real(tensor, target, **options)

        monkeypatch.setattr(kvplug.PagedKV, "_describe", on_the_device)
        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: self.stream)
        monkeypatch.setattr(torch.cuda, "Event", Event)
        # torch itself knows these tensors as the CPU's.
        monkeypatch.setattr(selftest, "regions_as_bytes", lambda kv: regions_as_bytes(_as_on_the_cpu(kv)))

    def late_copy(self, target, source):
        """The engine queues long work, and then this."""
        self._adopt(target), self._adopt(source)
        cuda.sim_keep_busy(self.stream, 500)
        addresses = c_void_p(target.data_ptr()), c_void_p(source.data_ptr())
        ok(cuda.cudaMemcpyAsync(*addresses, c_size_t(source.nbytes), 3, self.stream))

    def read(self, tensor):
        """As the engine's next kernel would see it."""
        ok(cuda.cudaStreamSynchronize(self.stream))
        return tensor.clone()

    @contextmanager
    def capturing(self):
        cuda.sim_capture(True)
        yield
        assert cuda.sim_capture(False), "the capture was broken"

    def fail(self, call, error=1, after=0):
        cuda.sim_fail(call.encode(), after, error)

    def count(self, name):
        return cuda.sim_count(name.encode())

    def set_costs(self, free_bytes=2**36, seconds_to_pin_a_piece=0):
        cuda.sim_set_costs(c_long(free_bytes), c_long(int(seconds_to_pin_a_piece * 1e9 / 32)))

    def copies_to(self, tensor):
        """The places of the first and the last DMA copy into it, in the order in which all were queued."""
        first, last = c_long(), c_long()
        cuda.sim_copies_to(c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes), byref(first), byref(last))
        return first.value, last.value

    @contextmanager
    def before_waiting(self, hook):
        cuda.sim_before_waiting(kept := ctypes.CFUNCTYPE(None)(hook))
        _kept.append(kept)
        try:
            yield
        finally:
            cuda.sim_before_waiting(None)

    @contextmanager
    def copies_kept_running(self, if_pinned=True):
        """No copy thread waits for its copies, which would run them. One that uses pinned buffers must."""
        over = threading.Event()
        with self.before_waiting(lambda: over.wait(20 * if_pinned)):
            try:
                yield
            finally:
                over.set()

    def _adopt(self, tensor):
        _kept.append(storage := tensor.untyped_storage())
        cuda.sim_adopt(c_void_p(storage.data_ptr()), c_size_t(storage.nbytes()), 1)
