"""Loads a hit from the pool during the request's first forward pass, each layer just before it is needed.

That saves the step that the request would wait for its load, and hides the copy behind the compute. But the whole batch
waits for the copy, and the pass may run on a load that fails. So none of the request's blocks is cached until the
workers have reported the load. If the load failed, the step's token is dropped.
"""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import kvplug
from kvplug.connector import Finished, Job, Report, Step, Worker
from kvplug_vllm.facts import Engine
from kvplug_vllm.internals import Request
from kvplug_vllm.messages import Plan, Results
from kvplug_vllm.scheduler import SchedulerHalf

_KEPT_TIMES = 32


@dataclass
class LayerLoad:
    """A load by layer that has been offered to vLLM, or is running."""

    request: Request
    preemptions: int
    job: Job | None = None
    is_whole: bool = False


class LayerChooser:
    """Decides in the scheduler which loads go by layer. Only one does at a time."""

    def __init__(self, half: SchedulerHalf, engine: Engine) -> None:
        self._half, self._engine = half, engine
        self._began: dict[int, float] = {}
        self._load_seconds_per_token: deque[float] = deque(maxlen=_KEPT_TIMES)
        self.unproven: LayerLoad | None = None
        """The load by layer that the workers have not reported yet."""

    def choose(self, request_id: str, computed: int, tokens: int) -> bool:
        """Decides whether a hit of `tokens` tokens is loaded by layer, and if so prepares the request."""
        known = self._half.tracked(request_id)
        is_whole_chunks = (computed + tokens) % self._half.model.chunk_tokens == 0
        if self.unproven or not (known and is_whole_chunks and self._half.hits_are_pooled):
            return False
        if not self._is_quicker(tokens, min(known.request.tokens - computed - tokens, self._engine.max_step_tokens)):
            return False
        known.request.hide_hashes(computed)
        self.unproven = LayerLoad(known.request, known.request.preemptions)
        return True

    def plan(self, plan: Plan) -> None:
        """Moves the chosen load from the step's jobs to `plan.by_layer`."""
        unproven = self.unproven
        for job in plan.step.loads:
            self._began[job.id] = time.monotonic()
            if unproven and not unproven.job and job.request == unproven.request.id and unproven.request.is_running:
                unproven.job = plan.by_layer = job
                plan.step = Step(tuple(other for other in plan.step.jobs if other is not job), plan.step.cancelled)
        if unproven and not unproven.job:  # vLLM had no room for the request
            self.take()

    def update(self, finished: Iterable[Finished]) -> None:
        for item in finished:
            job = item.job
            if (began := self._began.pop(job.id, None)) and item.complete:
                self._load_seconds_per_token.append((time.monotonic() - began) / (job.end - job.start))
            if self.unproven and job is self.unproven.job:
                self.unproven.is_whole = item.complete

    def take(self) -> LayerLoad:
        """Ends the load by layer and returns it. Call this once the load's step has been reported."""
        unproven, self.unproven = self.unproven, None
        assert unproven
        unproven.request.show_hashes()
        return unproven

    def _is_quicker(self, loaded: int, computed: int) -> bool:
        """Whether loading by layer is quicker.

        With other requests in the engine, it is only if the copy takes no longer than computing the rest of this
        request.
        """
        pace = self._half.pace
        if pace.requests == 1:
            return True
        if not (self._load_seconds_per_token and pace.has_free_slot):
            return False
        # Both times include waits, so the least of each is the nearest to the truth.
        return loaded * min(self._load_seconds_per_token) <= computed * pace.min_seconds_per_token


class LayerWorker:
    """Runs the load by layer in a worker."""

    def __init__(self, model: kvplug.Model, layers: Iterable[str]) -> None:
        self._worker, self._layers = Worker(model), frozenset(layers)
        self._job: Job | None = None
        self._not_waited_for: set[str] = set()
        self._has_hooks = True
        self._is_loading = False
        self._results: Results | None = None

    def start(self, job: Job, *, calls_hooks: bool) -> None:
        """Starts the load, just before the forward pass.

        A full CUDA graph calls no layer's hook, so without `calls_hooks` this waits for the whole load.
        """
        self._job, self._not_waited_for, self._is_loading = job, set(self._layers), True
        self._worker.start_loads(Step((job,)), by_layer=True)
        if not (calls_hooks and self._has_hooks):
            for layer in self._layers:
                self.wait(layer)

    def wait(self, layer: str) -> None:
        if self._job and layer in self._not_waited_for:
            self._not_waited_for.remove(layer)
            # The load usually ends within the first few layers, and the engine's thread pays for every further call.
            if self._is_loading:
                self._worker.wait_layer(layer)
                self._is_loading = self._worker.is_busy(self._job.request)

    def end_step(self) -> None:
        """Waits for the load, since its report must reach the scheduler together with this step's token."""
        if (job := self._job) is None:
            return
        self._worker.wait(saves=False)
        finished = self._worker.poll()
        # A layer whose hook vLLM did not call may have been read too early.
        if self._not_waited_for:
            finished, self._has_hooks = [Finished(job, job.start)], False
        self._job, self._not_waited_for, self._results = None, set(), Results(Report.of(finished))

    def results(self) -> Results | None:
        results, self._results = self._results, None
        return results
