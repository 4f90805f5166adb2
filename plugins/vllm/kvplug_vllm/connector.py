"""vLLM's connector hooks. Each is passed on to the scheduler's half or the worker's half of the adapter."""

import logging
from collections.abc import Callable
from functools import cached_property, partial, reduce
from typing import Any

import kvplug
from kvplug.connector import Step, inline_config, log_through, warn_if_pool_is_small
from kvplug_vllm import engine, internals, kinds, memory, releases, slices, support
from kvplug_vllm.by_layer import LayerChooser, LayerWorker
from kvplug_vllm.facts import Engine
from kvplug_vllm.messages import COUNTERS, Hello, Plan, Results, Stats, StayingOff
from kvplug_vllm.scheduler import SchedulerHalf
from kvplug_vllm.segments.scheduler import SegmentScheduler, given_segments, reply
from kvplug_vllm.segments.startup import start_segment_scheduler, start_segment_worker
from kvplug_vllm.segments.worker import SegmentWorker
from kvplug_vllm.session import Identity, SharedNames, check_config, open_cache
from kvplug_vllm.tails import SchedulerWithTails, WorkerWithTails
from kvplug_vllm.worker import WorkerHalf

log = logging.getLogger("kvplug")
log_through("vllm")


class KVPlugConnector(internals.Connector):
    """vLLM makes one connector in the scheduler and one in each worker.

    If kvplug stays off for this model, the connector has neither half, and opens no cache.
    """

    requires_kv_delivery = False
    supports_transfer_polling = True

    _cache: kvplug.Cache | None = None
    _scheduler: SchedulerHalf | None = None
    _worker: WorkerHalf | None = None
    _segment_worker: SegmentWorker | None = None
    _layer_worker: LayerWorker | None = None
    # The scheduler class in `steps.py` also uses these.
    _has_scheduler_class = False
    _segments: SegmentScheduler | None = None
    _layer_chooser: LayerChooser | None = None
    _publish_events: Callable[[list[Any]], None] | None = None

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._off_reason = support.why_off(vllm_config, kv_cache_config)
        # Only workers have the model's layers, and so know for certain whether kvplug stays off.
        if role.name == "WORKER" and not self._off_reason:
            support.check_setup(vllm_config)
            kinds.check_groups(vllm_config, kv_cache_config)
        elif self._off_reason and role.name != "WORKER":
            self._stay_off(self._off_reason)

    def shutdown(self) -> None:
        if self._cache:
            self._cache.close()

    # Start-up. vLLM makes a connector only after it has loaded, compiled and warmed up the model, so the class
    # methods that it calls earlier check what they can.

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Checks kvplug's config. vLLM calls this while it reads its arguments."""
        check_config(kv_transfer_config.kv_connector_extra_config)
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        """Checks the config on releases without `kv_cache_access`. vLLM calls this only if full CUDA graphs are on."""
        if not releases.has("kv_cache_access"):
            check_config(extra_config)
        return False

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Called once the weights are loaded. Any layout will do, unless heads must be cut into slices."""
        shards = inline_config(vllm_config.kv_transfer_config.kv_connector_extra_config).tp_shards
        if support.why_off(vllm_config):
            return None
        support.check_setup(vllm_config)
        return slices.LAYOUT if shards and not vllm_config.model_config.use_mla else None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        releases.check_neighbours(self)
        self._tensors = kv_caches

    def on_kv_cache_ready(self) -> None:
        # The other workers would wait for ever for one that stayed off alone.
        if engine.may_span_hosts(self._vllm_config):
            self._off_reason = next(filter(None, internals.from_all_ranks(self._off_reason or "")), None)
        if self._off_reason:
            return
        shared = SharedNames.of(self._engine)
        shards = inline_config(self._engine.extra_config).tp_shards
        kv = memory.read_memory(self._engine, self._vllm_config, self._kv_cache_config, self._tensors, shards)
        rank, layouts = internals.own_rank(), {name: group.layout for name, group in kv.items()}
        kv_bytes = self._engine.kv_bytes(layouts, self._kv_cache_config.num_blocks, rank, in_pool=False)
        self._cache = self._cache or open_cache(self._engine, kv_bytes)
        identity = Identity.of(self._engine, self._cache, shared)
        model = identity.register(self._cache, kv, rank, self._engine.served_name)
        kind = WorkerWithTails if identity.has_tails else WorkerHalf
        self._worker = kind(self._engine, self._cache, model)
        self._segment_worker, token_layout = start_segment_worker(
            self._engine, self._vllm_config, self._kv_cache_config, self._tensors, model
        )
        if support.may_load_by_layer(self._vllm_config, self._engine):
            pages = memory.pages_of(self._engine.groups[0].name, self._kv_cache_config, self._tensors)
            self._layer_worker = LayerWorker(model, pages)
        blocks = min(group.block_count for group in kv.values())
        self._hello = Hello(identity, rank, layouts, blocks, self._cache.server_id, token_layout)

    def get_handshake_metadata(self) -> Hello | StayingOff:
        if not releases.has("on_kv_cache_ready") and not self._worker:
            self.on_kv_cache_ready()
        return StayingOff(self._off_reason) if self._off_reason else self._hello

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Hello | StayingOff]) -> None:
        if self._scheduler or self._off_reason:  # vLLM calls this again when replicas are added
            return
        hellos = []
        for message in metadata.values():
            if isinstance(message, StayingOff):
                self._stay_off(message.reason)
                return
            hellos.append(message)
        kv_bytes = partial(self._engine.kv_bytes, hellos[0].layouts, hellos[0].blocks, hellos[0].rank)
        # The workers have started the server, but this process may be the one that restarts it.
        self._cache = open_cache(self._engine, kv_bytes(in_pool=False))
        if self._engine.is_first_replica:
            warn_if_pool_is_small(self._cache, kv_bytes(in_pool=True))
        self._pool = internals.BlockPool(self._engine, self._manager)
        wants_events = internals.BlockEvents.are_wanted(self._manager)
        events = internals.BlockEvents(self._engine, self._manager) if wants_events else None
        kind = SchedulerWithTails if hellos[0].identity.has_tails else SchedulerHalf
        self._scheduler = kind(self._engine, self._cache, self._pool, events, hellos)
        self._segments = start_segment_scheduler(
            self._scheduler, self._engine, self._pool, self._vllm_config, self._cache, hellos, self._has_scheduler_class
        )
        # The whole batch waits for a load by layer. That could take long if another host's server hangs, or if the KV
        # is cut into slices, which are copied one after another.
        layers_come_soon = not self._scheduler.spans_hosts and len(hellos[0].layouts) == 1
        if (
            self._has_scheduler_class
            and layers_come_soon
            and support.may_load_by_layer(self._vllm_config, self._engine)
        ):
            self._layer_chooser = LayerChooser(self._scheduler, self._engine)
            releases.cache_only_hashed_blocks(self._manager)
        if self._publish_events:
            self._scheduler.publish_events_while_idle(self._publish_events)
        if not self._engine.recomputes_failed_loads:
            log.warning('A failed load will fail its request. Set "kv_load_failure_policy": "recompute".')

    @cached_property
    def _engine(self) -> Engine:
        return engine.read_engine(self._vllm_config, self._kv_cache_config)

    def _stay_off(self, reason: str) -> None:
        self._off_reason = reason
        log.warning("kvplug stays off, and will load and save nothing: %s", reason)

    # The scheduler

    def on_new_request(self, request: Any) -> None:
        if (half := self._half) and self._segments:
            half.begin(wrapped := self._pool.wrap(request))
            self._segments.begin(wrapped)

    def may_load_async(self, request: Any) -> bool:
        request_id = internals.id_of(request)
        return self._half is not None and (self._half.may_load(request_id) or bool(self._segments_of(request_id)))

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        request_id = internals.id_of(request)
        tokens = self._half.match(request_id, num_computed_tokens) if self._half else 0
        if tokens is not None and (segments := self._segments_of(request_id)):
            tokens = segments.match(request_id, num_computed_tokens, tokens)
        elif tokens and self._layer_chooser and self._layer_chooser.choose(request_id, num_computed_tokens, tokens):
            return tokens, False
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if half := self._half:
            request_id, tokens = internals.id_of(request), num_external_tokens
            table = self._pool.table_for_load(request, blocks) if tokens else {}
            if segments := self._segments_of(request_id):
                tokens = segments.claim(request_id, table, tokens)
            half.claim(request_id, table, tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        if not (self._half and self._segments):
            return Plan(Step())
        plan = self._half.plan(scheduled := internals.Scheduled(scheduler_output, self._pool))
        plan.segments = self._segments.plan(scheduled)
        if self._layer_chooser:
            self._layer_chooser.plan(plan)
        return plan

    def update_connector_output(self, connector_output: Any) -> None:
        if self._half and self._segments and (results := internals.worker_metadata(connector_output)):
            finished = self._half.update(results)
            self._segments.update(results)
            if self._layer_chooser:
                self._layer_chooser.update(finished)

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        request_id = internals.id_of(request)
        if self._half and self._segments:
            notes = self._segments.finish(request_id) | self._half.report(request_id)
            if refusal := self._half.finish(request_id, self._pool.table(block_ids)):
                notes["not_cached"] = refusal
        else:
            asks = given_segments(internals.Request(request)) is not None
            notes = reply(0, f"kvplug stays off: {self._off_reason}") if asks else {}
        return False, {"kvplug": notes} if notes else None

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_block_frees(self) -> bool:
        return self._scheduler is not None and self._pool.will_free_blocks

    def has_pending_push_work(self) -> bool:
        return any(part and part.has_work for part in (self._scheduler, self._segments))

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events() if self._scheduler else []

    def reset_cache(self) -> bool:
        if half := self._half:
            half.reset()
        return True

    @property
    def _half(self) -> SchedulerHalf | None:
        """The scheduler's half, or None if kvplug stays off."""
        assert self._scheduler or self._off_reason, "vLLM sent no handshake from its workers"
        return self._scheduler

    def _segments_of(self, request_id: str) -> SegmentScheduler | None:
        """Returns the segment scheduler if this request asks for segments, and otherwise None."""
        return self._segments if self._segments and self._segments.has_segments(request_id) else None

    # A worker. vLLM runs steps to warm up before the cache is ready.

    def bind_connector_metadata(self, connector_metadata: Plan) -> None:
        """Starts the step's loads.

        vLLM calls this in every step, after it has queued the zeroing and copying of blocks and before the forward
        pass. So a load that starts here waits for that work, and overlaps the pass, which uses none of the load's
        blocks. `handle_preemptions` would not do, since some releases call it before the zeroing.
        """
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Starts the step's load by layer, if it has one. vLLM then calls this before the forward pass."""
        if self._layer_worker and (job := self._get_connector_metadata().by_layer):
            self._layer_worker.start(job, calls_hooks=forward_context.attn_metadata is not None)

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._layer_worker:
            self._layer_worker.wait(layer_name)

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since saves start after the forward pass."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.end_step(plan := self._get_connector_metadata())
            if self._layer_worker:
                self._layer_worker.end_step()
            if self._segment_worker:
                self._segment_worker.end_step(plan.segments)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return internals.transfer_results(*(self._worker.ended_loads() if self._worker else (set(), set())))

    def build_connector_worker_meta(self) -> Results | None:
        parts = self._worker, self._layer_worker, self._segment_worker
        found = [results for part in parts if part and (results := part.results())]
        return reduce(Results.aggregate, found) if found else None

    def unregister_kv_caches(self) -> None:
        for part in self._worker, self._segment_worker:
            if part:
                part.drop_memory()

    # Statistics

    def get_kv_connector_stats(self) -> Stats | None:
        counts = self._scheduler and self._scheduler.take_counts()
        return Stats(counts) if counts else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> internals.Metrics:
        return internals.Metrics(COUNTERS, *args, **kwargs)


internals.check_hooks(KVPlugConnector)
