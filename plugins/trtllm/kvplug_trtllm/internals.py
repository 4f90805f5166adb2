"""Every import from TensorRT-LLM, which moved its connector's classes between releases."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import tensorrt_llm

import kvplug

T = TypeVar("T")

VERSION: str = tensorrt_llm.__version__


def _connector_module() -> Any:
    for place in ("connectors.kv_cache_connector", "kv_cache_connector"):
        name = f"tensorrt_llm._torch.pyexecutor.{place}"
        try:
            return import_module(name)
        except ModuleNotFoundError as error:
            if not name.startswith(error.name or name):
                raise
    raise kvplug.PluginError(f"TensorRT-LLM {VERSION} has no KV connector where kvplug-trtllm looks for one")


_connector = _connector_module()
SchedulerBase: Any = _connector.KvCacheConnectorScheduler
WorkerBase: Any = _connector.KvCacheConnectorWorker
TAKES_FAILED_LOADS = hasattr(WorkerBase, "take_failed_load_requests")


def own_rank() -> int:
    return int(_connector.mpi_rank())


def on_all_ranks(work: Callable[[], T]) -> list[T]:
    """Runs `work` on every rank, and returns all the results.

    If it fails on one rank, all ranks raise. Otherwise the others would wait for ever in their next collective.
    """
    try:
        outcome: T | kvplug.KVPlugError = work()
    except kvplug.KVPlugError as error:
        outcome = error
    outcomes: list[T] = _connector.mpi_allgather(outcome)
    for each in outcomes:
        if isinstance(each, kvplug.KVPlugError):
            raise each
    return outcomes
