"""The ways of moving bytes between an engine's blocks and host memory, and the choice among them."""

import logging
from typing import TYPE_CHECKING

from kvplug import _native
from kvplug.client.copiers.base import Copier, Copy
from kvplug.client.copiers.native import CpuCopier, CudaCopier
from kvplug.config import CopyConfig
from kvplug.core.errors import LayoutError
from kvplug.core.faults import Faults

if TYPE_CHECKING:
    import torch

__all__ = ["Copier", "Copy", "choose_copier"]

log = logging.getLogger("kvplug")


def choose_copier(device: "torch.device", config: CopyConfig, faults: Faults) -> Copier:
    if device.type == "cpu":
        return CpuCopier(config.threads)
    return accelerator_copier(device, config, faults)


def accelerator_copier(device: "torch.device", config: CopyConfig, faults: Faults) -> Copier:
    """Returns the extension's copier if it passes a self-test on this device, and otherwise one that uses torch."""
    from kvplug.client.copiers import selftest
    from kvplug.client.copiers.through_torch import TorchCopier

    if reason := _why_not_native(device):
        log.warning("copies on %s go through torch, which is slower: %s", device, reason)
    else:
        with faults.contained(f"the self-test of the CUDA executors on {device}"):
            return selftest.tested_cuda_copier(CudaCopier(device, config), device, faults)
        log.warning("copies on %s go through torch, which is slower: the extension failed its self-test", device)

    with faults.contained(f"the self-test of copies through torch on {device}"):
        copier = TorchCopier(device)
        selftest.round_trip(copier, device, selftest.host_memory())
        return copier
    raise LayoutError(f"kvplug cannot copy KV on {device}; the log says why")


def _why_not_native(device: "torch.device") -> str | None:
    if device.type != "cuda":
        return "the extension serves only CPUs and CUDA"
    if not _native.with_cuda:
        return "kvplug was built CPU-only; reinstall it where nvcc is on PATH"
    return None
