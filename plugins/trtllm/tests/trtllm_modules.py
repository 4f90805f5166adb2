"""A stand-in for the `tensorrt_llm` package, as four of its generations lay it out."""

import sys
import types
from abc import ABC, abstractmethod

PLACES = {"G1": "kv_cache_connector", **dict.fromkeys(("G2", "G3", "G4"), "connectors.kv_cache_connector")}
"""G3 adds cache manager V2, and G4 takes reports of failed loads."""


def _abstract(names):
    return {name: abstractmethod(lambda *_: None) for name in names.split()}


class _Base(ABC):  # noqa: B024
    def __init__(self, llm_args):
        self._llm_args = llm_args


class _Worker(_Base):
    _metadata = None

    def bind_connector_meta(self, metadata):
        self._metadata = metadata

    def get_connector_meta(self):
        return self._metadata

    def register_forward_pass_callable(self):
        return None


class Ranks:
    """MPI, over pipes between rank 0 and each of the others."""

    def __init__(self, rank=0, pipes=()):
        self.rank, self._pipes = rank, pipes

    def allgather(self, value):
        if self.rank:
            self._pipes[0].send(value)
            return self._pipes[0].recv()
        values = [value, *(pipe.recv() for pipe in self._pipes)]
        for pipe in self._pipes:
            pipe.send(values)
        return values


def install(generation, ranks):
    """Returns the connector's module."""
    uninstall()
    parts = f"tensorrt_llm._torch.pyexecutor.{PLACES[generation]}".split(".")
    for depth in range(len(parts)):
        name = ".".join(parts[: depth + 1])
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = []
    sys.modules["tensorrt_llm"].__version__ = generation
    scheduler = _abstract("get_num_new_matched_tokens update_state_after_alloc build_connector_meta request_finished")
    if generation != "G1":
        scheduler["wait_for_initialization"] = lambda self: None
    worker = _abstract("register_kv_caches start_load_kv wait_for_layer_load save_kv_layer wait_for_save get_finished")
    if generation == "G4":
        worker |= {"reports_failed_loads": False, "take_failed_load_requests": lambda self: set()}
    module.KvCacheConnectorScheduler = type("KvCacheConnectorScheduler", (_Base,), scheduler)
    module.KvCacheConnectorWorker = type("KvCacheConnectorWorker", (_Worker,), worker)
    module.mpi_rank, module.mpi_allgather = lambda: ranks.rank, ranks.allgather
    return module


def uninstall():
    for name in [name for name in sys.modules if name.startswith(("tensorrt_llm", "kvplug_trtllm"))]:
        del sys.modules[name]
