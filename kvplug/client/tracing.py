"""NVTX ranges, for Nsight Systems. Without the nvtx package they do nothing."""

from collections.abc import Callable
from functools import cache
from types import ModuleType


@cache
def _nvtx() -> ModuleType | None:
    """Not imported with this module: it brings NumPy, which would almost double the time a server takes to start."""
    try:
        import nvtx
    except ImportError:
        return None
    module: ModuleType = nvtx
    return module


def prepare_ranges() -> None:
    """Imports nvtx now, so that no request waits for that."""
    _nvtx()


def begin_range(name: str) -> Callable[..., None]:
    """Begins a range, and returns a function that ends it. Any thread may call that function."""
    if (nvtx := _nvtx()) is None:
        return _nothing
    begun = nvtx.start_range(name, domain="kvplug")
    return lambda *_: nvtx.end_range(begun)


def _nothing(*_: object) -> None:
    pass
