"""An engine with a queue and a few slots, whose ranks are in this process. It checks every byte that it loads."""

import time
from contextlib import ExitStack

from kvplug.connector import Report, Scheduler, Worker


class QueueingEngine:
    def __init__(self, engine, slots=2, skips=True, **scheduler):
        """With `skips`, it asks about later requests while an earlier one has no answer, as vLLM does."""
        self.engine, self.scheduler = engine, Scheduler(engine.models[0], **scheduler)
        self._workers, self._slots, self._skips = [Worker(model) for model in engine.models], slots, skips

    def burst(self, requests, order=list, seconds=60):
        """The tokens that each request loaded. `order` gives the engine's own order of their numbers."""
        for number, request in enumerate(requests):
            self.scheduler.begin(number, self.engine.keys(request), len(request.tokens))
        waiting, loaded, deadline = order(range(len(requests))), {}, time.monotonic() + seconds
        while waiting:
            assert time.monotonic() < deadline, f"requests {waiting} never got an answer"
            with ExitStack() as step:
                admitted = self._admit(waiting, requests, step)
                loaded |= dict.fromkeys(admitted, 0) | self._load(admitted, requests)
                for number in admitted:
                    waiting.remove(number)
                    self.scheduler.finish(number)
            time.sleep(0 if admitted else 0.001)
        return [loaded[number] for number in range(len(requests))]

    def _admit(self, waiting, requests, step):
        admitted = {}
        for number in waiting:
            if (tokens := self.scheduler.match(number, 0)) is not None:
                admitted[number] = step.enter_context(self.engine.blocks_for(requests[number]))
                self.scheduler.claim(number, admitted[number], tokens)
            if len(admitted) == self._slots or (tokens is None and not self._skips):
                break
        return admitted

    def _load(self, admitted, requests):
        step, report, loaded = self.scheduler.step(), Report(), {}
        for worker in self._workers:
            worker.start_loads(step)
            worker.wait()
            report += Report.of(worker.poll())
        for finished in self.scheduler.update(report):
            number = finished.job.request
            loaded[number] = finished.end
            self.engine.check(requests[number], admitted[number], self.engine.models[-1].rank, 0, finished.end)
        return loaded
