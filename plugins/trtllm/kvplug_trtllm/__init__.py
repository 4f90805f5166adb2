"""Prefix reuse for TensorRT-LLM: a KV connector's `Scheduler` and `Worker`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvplug_trtllm.scheduler import Scheduler
    from kvplug_trtllm.worker import Worker

__all__ = ["Scheduler", "Worker"]


def __getattr__(name: str) -> Any:
    # Imported late, so that kvplug's command line needs no TensorRT-LLM.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{name.lower()}"), name)
