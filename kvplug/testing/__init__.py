"""For testing kvplug and plugins for it. The mock engine needs torch, and `kvplug.testing.stateful` Hypothesis."""

from kvplug.testing.checks import assert_idle
from kvplug.testing.engine import MARKER, MockEngine, MockGroup, MockRequest

__all__ = ["MARKER", "MockEngine", "MockGroup", "MockRequest", "assert_idle"]
