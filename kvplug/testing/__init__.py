"""Tools for testing kvplug and its plugins. The mock engines need torch, and `stateful` needs Hypothesis."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvplug.testing.checks import assert_idle, wait_until
from kvplug.testing.server import ServerProcess
from kvplug.testing.tier import MockTier

if TYPE_CHECKING:
    from kvplug.testing.cluster import MockCluster
    from kvplug.testing.engine import MARKER, MockEngine, MockGroup, MockRequest

__all__ = [
    "MARKER",
    "MockCluster",
    "MockEngine",
    "MockGroup",
    "MockRequest",
    "MockTier",
    "ServerProcess",
    "assert_idle",
    "wait_until",
]


def __getattr__(name: str) -> Any:
    # Imported late, so that a server can load the mock tier without importing torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'cluster' if name == 'MockCluster' else 'engine'}"), name)
