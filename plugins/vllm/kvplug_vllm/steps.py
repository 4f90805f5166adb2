"""The class for vLLM's `--scheduler-cls`. It adds what a connector cannot do.

It computes the gaps between segments as extra rows of a batch, drops a token that came from a failed load by layer, and
lets KV events be published while the engine is idle.
"""

import itertools
import time
from functools import partial
from typing import Any

from kvplug_vllm.connector import KVPlugConnector
from kvplug_vllm.internals import interface
from kvplug_vllm.segments.messages import Row
from kvplug_vllm.segments.rows import RowBudget

with interface():
    from vllm import SamplingParams, outputs
    from vllm.distributed.kv_events import KVEventBatch
    from vllm.v1.core.sched import async_scheduler, scheduler
    from vllm.v1.core.sched.interface import PauseState
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.outputs import KVConnectorOutput


def make_scheduler(vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes the scheduler that vLLM would have chosen, and wraps it. vLLM calls this function as it would a class."""
    overlaps = vllm_config.scheduler_config.async_scheduling
    kind: Any = async_scheduler.AsyncScheduler if overlaps else scheduler.Scheduler
    if vllm_config.diffusion_config:  # kvplug stays off
        from vllm.v1.core.sched import diffusion_scheduler as diffusion

        kind = diffusion.DiffusionAsyncScheduler if overlaps else diffusion.DiffusionScheduler
    created = kind(vllm_config, *args, **kwargs)
    if isinstance(created.connector, KVPlugConnector):
        SchedulerWrapper(created)
    # A MultiConnector keeps its children in `_connectors`.
    for connector in getattr(created.connector, "_connectors", [created.connector]):
        if isinstance(connector, KVPlugConnector):
            connector._publish_events = partial(_publish, created)
    return created


def _publish(created: Any, events: list[Any]) -> None:
    created.kv_event_publisher.publish(KVEventBatch(time.time(), events))


class SchedulerWrapper:
    """Wraps `schedule` and `update_from_output` of one vLLM scheduler."""

    def __init__(self, created: Any) -> None:
        self._scheduler, self._connector = created, created.connector
        self._schedule, self._update = created.schedule, created.update_from_output
        created.schedule, created.update_from_output = self.schedule, self.update_from_output
        self._row_ids = itertools.count()
        self._connector._has_scheduler_class = True

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        inner, segments = self._scheduler, self._connector._segments
        if not (segments and segments.is_active):
            return self._schedule(*args, **kwargs)
        # Each running request keeps room for its next token.
        free_rows = inner.max_num_running_reqs - len(inner.running) - inner.num_waiting_for_streaming_input
        is_paused = inner.pause_state == PauseState.PAUSED_ALL
        budget = RowBudget(0 if is_paused else free_rows, inner.max_num_scheduled_tokens - len(inner.running))
        # A request may run in the step of its last gap, since each layer writes all rows' KV before it attends.
        if ready := segments.take_rows(budget):
            inner._update_from_kv_xfer_finished(KVConnectorOutput(finished_recving=ready))
        limits = inner.max_num_scheduled_tokens, inner.max_num_active_reqs
        inner.max_num_scheduled_tokens -= sum(row.end - row.start for row in budget.taken)
        inner.max_num_active_reqs = min(inner.max_num_active_reqs, inner.max_num_running_reqs - len(budget.taken))
        try:
            output = self._schedule(*args, **kwargs)
        finally:
            inner.max_num_scheduled_tokens, inner.max_num_active_reqs = limits
        for row in budget.taken:
            self._add_row(output, row)
        return output

    def update_from_output(self, output: Any, result: Any) -> Any:
        reported, segments = result.kv_connector_output, self._connector._segments
        if segments and segments.is_active:
            if reported:
                segments.take_exact_loads(reported.finished_recving or set(), reported.failed_recving)
            # vLLM made this for bad grammars, and it is the way to fail one request with a message.
            for request_id, message in segments.invalid.items():
                error = outputs.RequestError(code="validation_error", message=message)
                self._scheduler.grammar_compile_error_reqs[request_id] = error
        if output.kv_connector_metadata.by_layer:
            self._finish_layer_load(reported)
        return self._update(output, result)

    def _add_row(self, output: Any, row: Row) -> None:
        """Adds a row to the step.

        Workers see a new request in the middle of its prompt, which ends in the next step.
        """
        inner, row_id = self._scheduler, f"kvplug-row-{next(self._row_ids)}"
        # vLLM counts the steps that compute, and frees a block only when the last step that used it is over.
        if inner.defer_block_free and not output.total_num_scheduled_tokens:
            inner.sched_step_seq += 1
        if inner.defer_block_free and row.request:
            inner.requests[row.request].last_sched_seq = inner.sched_step_seq
        output.scheduled_new_reqs.append(
            NewRequestData(
                req_id=row_id,
                prompt_token_ids=row.tokens,
                prefill_token_ids=row.tokens,
                block_ids=(row.blocks,),
                num_computed_tokens=row.start,
                sampling_params=SamplingParams(temperature=0, max_tokens=1),
                pooling_params=None,
                lora_request=None,
                mm_features=[],
            )
        )
        output.num_scheduled_tokens[row_id] = row.end - row.start
        output.total_num_scheduled_tokens += row.end - row.start
        inner.finished_req_ids.add(row_id)

    def _finish_layer_load(self, reported: Any) -> None:
        """Caches the blocks of a complete load by layer, or preempts the request after a failed one.

        This must happen before vLLM reads the step's token.
        """
        inner = self._scheduler
        if reported:
            self._connector.update_connector_output(reported)
            reported.kv_connector_worker_meta = None
        load = self._connector._layer_chooser.take()
        request = inner.requests.get(load.request.id)
        if request is None or request.is_finished():
            return
        if request.num_preemptions != load.preemptions:
            request.drop_stale_output |= not load.is_whole
        elif load.is_whole:
            inner.kv_cache_manager.cache_blocks(request, min(request.num_computed_tokens, request.num_tokens))
        else:
            load.request.count_as_cached(own=load.job.start, external=0)
            inner.running.remove(request)
            inner._preempt_request(request, time.monotonic(), drop_stale_output=True)
