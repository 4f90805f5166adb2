"""Checks of the extension, the GPUs and the memory."""

from importlib.util import find_spec
from pathlib import Path

import kvplug
from kvplug.cli.doctor.findings import CheckError
from kvplug.client.copiers import choose_copier
from kvplug.client.copiers.native import CudaCopier
from kvplug.config import Config
from kvplug.core.faults import Faults
from kvplug.core.sizes import format_size
from kvplug.memory import free_memory, memory_limit

_MAX_SHARE_OF_MEMORY = 0.9


def extension() -> str:
    build = f"kvplug {kvplug.__version__}, {'with CUDA' if kvplug.with_cuda else 'CPU-only'}"
    if not find_spec("torch"):
        return f"{build}; there is no torch here to test its copies with"
    import torch

    kv = torch.cat([torch.arange(4096), torch.zeros(4096, dtype=torch.int64)]).view(2, -1)
    with kvplug.Cache({"tiers": [{"type": "cpu", "size": "1MiB"}], "chunk_tokens": 1}) as cache:
        model = cache.register("doctor", revision="", kv=kvplug.PagedKV([kv], block_size=1))
        model.put([b""], [0]).result()
        model.get([b""], [1]).result()
    if not torch.equal(kv[0], kv[1]):
        raise kvplug.KVPlugError("a block did not come back from the pool as it went in")
    return f"{build}; a block went through the pool and back"


def gpus(config: Config) -> str:
    if not find_spec("torch"):
        return "there is no torch here; run this in the engine's environment too"
    import torch

    if not torch.cuda.is_available():
        if has_driver():
            remedy = "Install a CUDA build of torch that the driver supports, and check CUDA_VISIBLE_DEVICES."
            raise CheckError("there is an NVIDIA driver, but torch sees no GPU", remedy, "warning")
        return "there is none"
    if not kvplug.with_cuda:
        remedy = "Reinstall kvplug where nvcc is on PATH, with KVPLUG_CUDA=ON."
        raise CheckError("kvplug was built CPU-only, so copies go through torch, which is slower", remedy, "warning")
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in devices:
        copier = choose_copier(device, config.copy, faults := Faults())
        copier.close()
        if faults.counts() or not isinstance(copier, CudaCopier):
            remedy = "Rebuild kvplug with a CUDA toolkit that the driver supports, and CUDAARCHS for this GPU."
            raise CheckError(f"the extension failed its self-test on {device}, so copies are slower", remedy)
    return f"a pattern went there and back on {', '.join(map(torch.cuda.get_device_name, devices))}"


def has_driver() -> bool:
    return Path("/dev/nvidiactl").exists()


def memory(pool_bytes: int, is_taken: bool) -> str:
    """`is_taken` means that a running server has already allocated the pool."""
    limit, pool = memory_limit(), f"a pool of {format_size(pool_bytes)}"
    if pool_bytes > _MAX_SHARE_OF_MEMORY * limit:
        remedy = "Lower the first tier's size, or raise the container's memory limit."
        raise CheckError(f"{pool} leaves the process too little of its {format_size(limit)}", remedy)
    if not is_taken and pool_bytes > (free := free_memory()):
        remedy = "Lower the first tier's size, or stop what else uses the memory."
        raise CheckError(f"{pool} needs more than the {format_size(free)} that is free now", remedy, "warning")
    return f"{pool}, within a limit of {format_size(limit)}"
