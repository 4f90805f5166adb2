"""The connector's worker, which runs on each rank."""

import logging
import secrets
import socket
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

import kvplug
from kvplug import connector
from kvplug_trtllm import internals
from kvplug_trtllm.engine import Engine
from kvplug_trtllm.messages import Plan

log = logging.getLogger("kvplug")

_registered: "weakref.WeakValueDictionary[int, Worker]" = weakref.WeakValueDictionary()


def worker_of(llm_args: Any) -> "Worker":
    """The worker in this process. The engine gives a scheduler no other way to learn the KV's layout."""
    if (worker := _registered.get(id(llm_args))) is None:
        raise kvplug.ConfigError("kvplug_trtllm.Scheduler needs kvplug_trtllm.Worker as the connector_worker_class")
    return worker


class Worker(internals.WorkerBase):
    cache: kvplug.Cache
    model: kvplug.Model

    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        _show_log()
        self.engine = Engine(llm_args)
        self.is_off = False
        """If kvplug is off, the worker has no cache and no model, and the scheduler gives it no jobs."""
        self.on_loaded: Callable[[int | str, bool], None] = lambda *_: None
        # The engine reads this before it has a cache manager, and refuses to start if it is set and the manager is V1.
        # The engine also cannot restart a request on several ranks.
        self.reports_failed_loads = (
            internals.TAKES_FAILED_LOADS and self.engine.asks_for_manager_v2 and self.engine.ranks == 1
        )
        self._failed_loads: set[int | str] = set()
        self._config = kvplug.load_config()
        self._planned: list[connector.Job] = []
        self._computed: dict[int | str, list[connector.Job]] = {}
        self._saving: list[int] = []

    def register_kv_caches(self, kv_cache_tensor: torch.Tensor) -> None:
        if self._stays_off():
            return
        self.engine.check_single_pool(tuple(kv_cache_tensor.shape))
        self._register([kv_cache_tensor], "one pool")

    def register_kv_cache_layout(self, layout: Any) -> None:
        if self._stays_off():
            return
        self.engine.check_groups(layout.groups)
        self.engine.block_size, self.engine.has_manager_v2 = layout.tokens_per_block, True
        regions = [*layout.groups[0].regions, *getattr(layout.groups[0], "replicated_regions", ())]
        contents = [[(buffer.layer_id, buffer.role) for buffer in region.buffers] for region in regions]
        # View the KV as 16-bit values unless it has 8 bits, since a codec needs to know the width.
        is_wide = "8" not in self.engine.settings["kv_cache_config.dtype"]
        self._register(
            [r.as_tensor(torch.int16 if is_wide and not (r.size | r.stride) % 2 else torch.uint8) for r in regions],
            str(contents),
        )

    def start_load_kv(self, stream: Any) -> None:
        self._check_failures_were_taken()
        plan: Plan | None = self.get_connector_meta()
        self.bind_connector_meta(None)  # the engine may call this again with no new plan
        self._planned = plan.step.saves if plan else []
        if plan is None:
            return
        for request in plan.dropped:
            self._computed.pop(request, None)
        if loads := [job for job in plan.step.loads if job.id not in plan.step.cancelled]:
            lost = set().union(*internals.on_all_ranks(lambda: self._load(loads, stream)))
            for job in loads:
                self.on_loaded(job.request, job.request not in lost)

    def take_failed_load_requests(self) -> set[int | str]:
        """The engine calls this after each `start_load_kv`.

        It frees these requests' blocks, and computes them again.
        """
        failed, self._failed_loads = self._failed_loads, set()
        return failed

    def take_failed_async_load_requests(self) -> set[int]:
        """No load is asynchronous."""
        return set()

    def drop_bound_saves(self, request_ids: Iterable[int]) -> int:
        """The engine will not compute these requests in this pass. Returns the number of saves dropped."""
        dropped, before = set(request_ids), len(self._planned)
        self._planned = [job for job in self._planned if job.request not in dropped]
        return before - len(self._planned)

    def wait_for_save(self, stream: Any) -> None:
        """The engine does not get here if the forward pass fails."""
        self._check_failures_were_taken()
        planned, self._planned = self._planned, []
        if self.engine.has_manager_v2:
            for job in planned:
                self._computed.setdefault(job.request, []).append(job)
        elif planned:
            with self._on(stream):
                self._core.start_saves(connector.Step(tuple(planned)))
            self._core.wait()
            self._core.poll()

    def get_finished(
        self, finished_gen_req_ids: Sequence[int], started_loading_req_ids: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        for request in finished_gen_req_ids:
            self._core.start_saves(connector.Step(tuple(self._computed.pop(request, ()))))
            self._saving.append(request)
        if not self._saving:
            return [], []
        if self.engine.reuses_parts:  # some releases then free the blocks all the same
            self._core.wait()
        saved = [request for request in self._saving if not self._core.is_busy(request)]
        self._saving = [request for request in self._saving if request not in saved]
        self._core.poll()
        return saved, []

    def wait_for_layer_load(self, layer_idx: int, stream: Any) -> None:
        """Nothing happens layer by layer: these hooks do not run when a CUDA graph is replayed."""

    def save_kv_layer(self, layer_idx: int, stream: Any) -> None:
        """See `wait_for_layer_load`."""

    def shutdown(self) -> None:
        if hasattr(self, "cache"):
            self.cache.close()

    def _stays_off(self) -> bool:
        """Whether kvplug must stay off.

        Call it as late as possible, since the engine changes its arguments while it starts.
        """
        reasons = [reason for reason in internals.on_all_ranks(self.engine.why_off) if reason]
        if reasons:
            self.is_off, _registered[id(self._llm_args)] = True, self
            if internals.own_rank() == 0:
                log.warning("kvplug stays off, and will load and save nothing: %s", reasons[0])
        return self.is_off

    def _register(self, tensors: list[torch.Tensor], contents: str) -> None:
        engine = self.engine
        hosts, runs = zip(*internals.on_all_ranks(lambda: (socket.gethostname(), secrets.token_hex(16))), strict=True)
        if len(set(hosts)) > 1:
            raise kvplug.ConfigError("kvplug cannot serve one engine across several hosts: its ranks must share a pool")

        def register() -> None:
            kv = kvplug.PagedKV(tensors, engine.block_size, replicated=engine.is_latent, format=contents)
            rank_bytes = kv.layout.block_bytes * kv.block_count
            name = f"trtllm {runs[0]}"
            self.cache = kvplug.Cache(self._config, private_server=name, engine_kv_bytes=rank_bytes * engine.ranks)
            if internals.own_rank() == 0:
                connector.warn_if_pool_is_small(self.cache, rank_bytes * (1 if engine.is_latent else engine.ranks))
            model_name = self._config.model_name or engine.name
            revision = connector.revision_of(self._config, [engine.weights], runs[0])
            self.model = self.cache.register(
                model_name,
                revision=revision,
                kv=kv,
                engine="trtllm",
                settings={**engine.settings, "tensorrt_llm": internals.VERSION},
                rank=kvplug.Rank(tp=internals.own_rank(), tp_size=engine.ranks),
                instance=runs[0],
            )
            if internals.own_rank() == 0:
                connector.log_start(self.cache, [self.model], revision)
                connector.warn_if_not_shared(self.cache, model_name, revision)
                if self._config.tp_shards:
                    log.warning("`tp_shards` is ignored: TensorRT-LLM shares KV only at equal tensor-parallel sizes")

        internals.on_all_ranks(register)
        self._core, self._is_on_gpu = connector.Worker(self.model), tensors[0].is_cuda
        _registered[id(self._llm_args)] = self

    def _load(self, loads: list[connector.Job], stream: Any) -> list[int | str]:
        """Runs the loads, and returns the requests whose loads failed on this rank."""
        with self._on(stream):
            self._core.start_loads(connector.Step(tuple(loads)))
        self._core.wait(saves=False)
        lost = [item.job.request for item in self._core.poll() if item.job.is_load and not item.complete]
        if self.reports_failed_loads:
            self._failed_loads.update(lost)
        elif lost:
            # Raise here, and not in the forward pass: after an error there, the engine would go on with junk in its
            # prefix cache.
            raise _lost_loads(lost)
        return lost

    def _check_failures_were_taken(self) -> None:
        """Raises if the engine has not asked for the failed loads. It would otherwise answer from junk."""
        if self._failed_loads:
            raise _lost_loads(self._failed_loads)

    def _on(self, stream: Any) -> AbstractContextManager[object]:
        return torch.cuda.stream(stream) if self._is_on_gpu else nullcontext()


def _show_log() -> None:
    """TensorRT-LLM sets up only its own logger, and without a handler Python would drop kvplug's start-up line."""
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(asctime)s] [kvplug] %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(log.level or logging.INFO)
        log.propagate = False


def _lost_loads(requests: Iterable[int | str]) -> kvplug.UnavailableError:
    return kvplug.UnavailableError(
        f"kvplug promised KV to requests {list(requests)} and lost it, and TensorRT-LLM cannot be told to compute it"
    )
