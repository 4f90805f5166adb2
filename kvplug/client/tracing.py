"""NVTX ranges, for Nsight Systems. Without the nvtx package they do nothing."""

from collections.abc import Callable

try:
    import nvtx
except ImportError:
    nvtx = None


def begin_range(name: str) -> Callable[..., None]:
    """Begins a range, and returns a function that ends it. Any thread may call that function."""
    if nvtx is None:
        return _nothing
    begun = nvtx.start_range(name, domain="kvplug")
    return lambda *_: nvtx.end_range(begun)


def _nothing(*_: object) -> None:
    pass
