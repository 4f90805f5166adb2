"""The half of the adapter that runs in each of vLLM's workers."""

import kvplug
from kvplug.connector import Finished, Report, Step, Worker
from kvplug_vllm.facts import Engine
from kvplug_vllm.messages import Plan, Results


class WorkerHalf:
    def __init__(self, engine: Engine, cache: kvplug.Cache, model: kvplug.Model) -> None:
        self._cache, self._worker = cache, Worker(model)
        self._finished: list[Finished] = []
        self._reported_errors = 0
        self._memory_was_dropped = False
        self._delays_saves = engine.delays_saves
        self._delayed_saves: list[Step] = []
        self._begun: Plan | None = None

    def begin_step(self, plan: Plan) -> None:
        """Starts the step's loads and the previous step's saves. A second call for the same step does nothing."""
        if plan is not self._begun:
            self._begun = plan
            self._worker.start_loads(plan.step)
            self._start_delayed_saves()

    def end_step(self, plan: Plan) -> None:
        """Starts the step's saves, or keeps them for the next step.

        Call it once the forward pass and the drafter are queued. The scheduler keeps a save's blocks until the save has
        ended.
        """
        lost = plan.earlier_saves if self._memory_was_dropped else ()
        self._delayed_saves.append(Step(plan.step.jobs, lost))
        self._memory_was_dropped = False
        if not self._delays_saves:
            self._start_delayed_saves()

    def ended_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended since the last call, and those of them whose loads failed."""
        finished = self._worker.poll()
        self._finished += finished
        loads = [item for item in finished if item.job.is_load]
        return {str(item.job.request) for item in loads}, {str(item.job.request) for item in loads if not item.complete}

    def results(self) -> Results | None:
        report = Report.of(self._finished) + self._worker.answers()
        if not (report.ends or report.answers):
            return None
        errors = sum(self._cache.faults.values())
        results = Results(report, errors - self._reported_errors)
        self._finished, self._reported_errors = [], errors
        return results

    def drop_memory(self) -> None:
        """Finishes all copies before vLLM unmaps the blocks. The blocks come back, empty, at the same addresses."""
        self._start_delayed_saves()
        self._worker.wait()
        self._memory_was_dropped = True

    def _start_delayed_saves(self) -> None:
        steps, self._delayed_saves = self._delayed_saves, []
        for step in steps:
            self._worker.start_saves(step)
