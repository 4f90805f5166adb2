import zlib
from contextlib import ExitStack

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true")


def pytest_configure(config):
    if config.option.simulated:
        import simulated_device  # noqa: F401
    import kvplug

    if not (config.option.simulated or (torch.cuda.is_available() and kvplug.with_cuda)):
        found = (
            f"torch {torch.__version__} sees {torch.cuda.device_count()}, and kvplug.with_cuda is {kvplug.with_cuda}"
        )
        raise pytest.UsageError(f"these tests need a GPU, a torch that can use it, and kvplug built with nvcc: {found}")


def pytest_collection_modifyitems(config, items):
    other = "real" if config.option.simulated else "simulated"
    items[:] = [item for item in items if not item.get_closest_marker(other)]
    # All else rests on the first.
    items.sort(key=lambda item: "shares_streams" not in item.name)


@pytest.fixture
def gpu(request, monkeypatch):
    if not request.config.option.simulated:
        from real_device import RealGpu

        yield RealGpu()
        return
    from simulated_device import SimulatedGpu

    gpu = SimulatedGpu(monkeypatch, seed=zlib.crc32(request.node.name.encode()))
    yield gpu
    contexts = gpu.count("contexts")
    gpu.cuda.sim_reset(0)  # drops the copies that a failed test left queued, which would land in freed memory
    assert contexts == 0b10 or "another_device" in request.node.name, "a context was made on GPU 0"


@pytest.fixture
def open_cache(gpu):
    """Each must end up idle, and with no fault unless some are expected."""
    import kvplug
    from kvplug.testing import assert_idle

    def check(cache, faults):
        assert_idle(cache)
        assert faults or not cache.status().faults

    with ExitStack() as stack:

        def open_cache(faults=False, **config):
            cache = stack.enter_context(
                kvplug.Cache({"tiers": [{"type": "cpu", "size": "4MiB"}], "chunk_tokens": 8, **config})
            )
            stack.callback(check, cache, faults)
            return cache

        yield open_cache
