"""A mock engine of several processes, adapted to kvplug through `kvplug.connector` as a real one would be."""

import itertools
import random
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from kvplug.client.cache import Cache
from kvplug.connector import Finished, Job, Report, Scheduler
from kvplug.core.layout import Rank
from kvplug.testing.engine import MockEngine, MockGroup, MockRequest
from kvplug.testing.workers import Orders, Span, WorkerProcess


@dataclass
class Served:
    """A request inside the engine."""

    id: int
    request: MockRequest
    new_tokens: int
    state: Literal["waiting", "loading", "running", "ended"] = "waiting"
    computed: int = 0
    reused: int = 0
    """Tokens that its latest load delivered."""
    failed_loads: int = 0
    load: Job | None = None
    blocks: dict[str, list[int]] = field(default_factory=dict)


class MockCluster:
    """The scheduler runs in this process, and each rank in one of its own.

    Workers check every byte that is loaded, and overwrite each block the moment that the connector lets go of it.
    With `synchronous` lookups wait, each step waits for its copies, and the scheduler hears no reports.
    `other_hosts` has the configs of further hosts. The ranks are then divided evenly, in order, among all the hosts.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        private_server: str | None = None,
        groups: Sequence[MockGroup] = (MockGroup(),),
        tp_size: int = 2,
        pp_size: int = 1,
        blocks: int = 256,
        step_tokens: int = 16,
        synchronous: bool = False,
        other_hosts: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self.groups, self._step_tokens, self._synchronous = groups, step_tokens, synchronous
        self.instance = secrets.token_hex(8)
        places = itertools.product(range(pp_size), range(tp_size))
        ranks = [Rank(tp=tp, tp_size=tp_size, pp=pp, pp_size=pp_size) for pp, tp in places]
        configs = [config, *other_hosts]
        self.workers = [
            WorkerProcess(configs[n * len(configs) // len(ranks)], private_server, groups, blocks, rank, self.instance)
            for n, rank in enumerate(ranks)
        ]
        self.cache = Cache(config, private_server=private_server)
        with torch.device("meta"):
            self._layouts = MockEngine(
                self.cache, groups=groups, blocks=blocks, ranks=ranks[:1], instance=self.instance
            )
        for worker in self.workers:
            worker.receive()
        model, servers = self._layouts.models[0], dict(self.on_workers("server")) if other_hosts else None
        self.scheduler = Scheduler(
            model, wait_seconds=1 if synchronous else None, reports=not synchronous, servers=servers
        )
        self.requests: list[Served] = []
        self._free = set(range(blocks))
        self._references: Counter[int] = Counter()
        self._orders = Orders()
        self._ids, self._random = itertools.count(), random.Random(0)

    @property
    def blocks_in_use(self) -> int:
        return len(self._references)

    def submit(self, request: MockRequest, new_tokens: int = 0) -> Served:
        served = Served(next(self._ids), request, new_tokens)
        self.scheduler.begin(served.id, self._layouts.keys(request), len(request.tokens))
        self.requests.append(served)
        return served

    def serve(self, request: MockRequest, new_tokens: int = 0) -> Served:
        served = self.submit(request, new_tokens)
        self.run()
        return served

    def run(self) -> None:
        """Steps until every request and every job has ended."""
        while self.requests or self.scheduler.has_jobs:
            self.step()
            time.sleep(0.001)

    def preempt(self, served: Served) -> None:
        self.scheduler.preempt(served.id, len(served.request.tokens))
        self._free_blocks(served)
        served.state, served.computed = "waiting", 0

    def abort(self, served: Served) -> None:
        self.scheduler.finish(served.id)
        self._free_blocks(served)
        served.state = "ended"
        self.requests.remove(served)

    def step(self) -> None:
        for served in self.requests:
            if served.state == "waiting":
                self._admit(served)
            elif served.state == "running":
                self._advance(served)
        orders, self._orders = replace(self._orders, step=self.scheduler.step(), wait=self._synchronous), Orders()
        reports: list[Report] = self.on_workers("run", orders)
        for finished in (
            self._assume_finished(orders, reports)
            if self._synchronous
            else self.scheduler.update(sum(reports, Report()))
        ):
            self._finish_job(finished)
        for served in list(self.requests):
            if served.computed == len(served.request.tokens) and not served.new_tokens:
                self.abort(served)

    def on_workers(self, method: str, *arguments: object) -> list[Any]:
        """Calls a method of `workers.MockWorker` on every rank."""
        for worker in self.workers:
            worker.send(method, *arguments)
        answers = [worker.receive() for worker in self.workers]
        for failure in (answer for answer in answers if isinstance(answer, AssertionError)):
            raise failure
        return answers

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        self.scheduler.close()
        self.cache.close()

    def __enter__(self) -> "MockCluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _admit(self, served: Served) -> None:
        if (tokens := self.scheduler.match(served.id, 0)) is None:
            return
        counts = {g.name: -(-(len(served.request.tokens) + served.new_tokens) // g.block_size) for g in self.groups}
        if max(counts.values()) > len(self._free):
            return
        taken = self._random.sample(sorted(self._free), max(counts.values()))
        self._free -= set(taken)
        served.blocks = {group: taken[:count] for group, count in counts.items()}
        self._count_references(served.blocks, 1)
        served.state, served.reused = "running", 0
        if job := self.scheduler.claim(served.id, served.blocks, tokens):
            served.state, served.load = "loading", job
            self._count_references(job.blocks, 1)

    def _advance(self, served: Served) -> None:
        if served.computed == len(served.request.tokens):
            token = self._random.randrange(1000)
            served.request = replace(served.request, tokens=[*served.request.tokens, token])
            served.new_tokens -= 1
            self.scheduler.extend(served.id, [token])
        end = min(served.computed + self._step_tokens, len(served.request.tokens))
        self._orders.compute.append(Span(served.request, served.blocks, served.computed, end))
        served.computed = end
        if job := self.scheduler.save(served.id, served.blocks, end):
            self._count_references(job.blocks, 1)

    def _assume_finished(self, orders: Orders, reports: list[Report]) -> list[Finished]:
        """A synchronous engine assumes that every load worked, since its workers would otherwise have raised."""
        ends = [end for report in reports for end in report.ends]
        for job in orders.step.loads:
            if any(job_id == job.id and end != job.end for job_id, end in ends):
                raise AssertionError("a load that was promised failed")
            self.scheduler.loaded(job.request)
        return [Finished(job, job.end) for job in orders.step.jobs]

    def _finish_job(self, finished: Finished) -> None:
        job: Job = finished.job
        for served in self.requests:
            if served.load is job and served.state == "loading":
                served.state, served.computed, served.reused = "running", finished.end, finished.end
                served.failed_loads += not finished.complete
                self._orders.check.append(Span(served.request, served.blocks, 0, finished.end, job.end))
        self._count_references(job.blocks, -1)

    def _free_blocks(self, served: Served) -> None:
        self._count_references(served.blocks, -1)
        served.blocks = {}

    def _count_references(self, blocks: Mapping[str, Iterable[int | None]], change: int) -> None:
        for block in {block for ids in blocks.values() for block in ids if block is not None}:
            self._references[block] += change
            if not self._references[block]:
                del self._references[block]
                self._free.add(block)
                self._orders.overwrite.append(block)
