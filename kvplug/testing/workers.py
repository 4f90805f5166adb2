"""The worker processes of `MockCluster`."""

import multiprocessing
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch

from kvplug.client.cache import Cache
from kvplug.client.copiers import Copy
from kvplug.client.exports import Export
from kvplug.connector import Report, Step, Worker
from kvplug.core.layout import Rank
from kvplug.testing.engine import MockEngine, MockGroup, MockRequest

# Workers are forked from one process that has imported torch, which saves each of them seconds.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__])


@dataclass(frozen=True)
class Span:
    request: MockRequest
    blocks: Mapping[str, Sequence[int]]
    start: int
    end: int
    attempted_end: int | None = None


@dataclass(frozen=True)
class Orders:
    """One step, in the order in which a worker carries it out."""

    check: list[Span] = field(default_factory=list)
    overwrite: list[int] = field(default_factory=list)
    step: Step = field(default_factory=Step)
    compute: list[Span] = field(default_factory=list)
    wait: bool = False


class MockWorker:
    def __init__(self, cache: Cache, groups: Sequence[MockGroup], blocks: int, rank: Rank, instance: str) -> None:
        self._cache, self._rank = cache, rank
        self._engine = MockEngine(cache, groups=groups, blocks=blocks, ranks=[rank], instance=instance)
        self._worker = Worker(self._engine.models[0])
        self._exports: dict[str, Export] = {}
        self._may_copy, self._copying = threading.Event(), threading.Event()
        self._may_copy.set()
        run = Copy.run

        def gated(*arguments: Any) -> None:
            self._copying.set()
            self._may_copy.wait()
            run(*arguments)

        Copy.run = gated  # type: ignore[assignment, method-assign]

    def run(self, orders: Orders) -> Report:
        for span in orders.check:
            self._engine.check(span.request, span.blocks, self._rank, span.start, span.end, span.attempted_end)
        self._engine.overwrite(orders.overwrite)
        self._worker.start_loads(orders.step)
        for span in orders.compute:
            self._engine.compute(span.request, span.blocks, span.start, span.end)
        self._worker.start_saves(orders.step)
        if orders.wait:
            self._worker.wait()
        return Report.of(self._worker.poll()) + self._worker.answers()

    def server(self) -> tuple[Rank, str]:
        return self._rank, self._cache.server_id

    def pause_copies(self) -> None:
        """Makes copies stop after they have taken their leases, just before they move any bytes."""
        self._copying.clear()
        self._may_copy.clear()

    def wait_for_a_copy(self) -> bool:
        return self._copying.wait(30)

    def resume_copies(self) -> None:
        self._may_copy.set()

    def export(self, name: str, request: MockRequest, blocks: Mapping[str, Sequence[int]]) -> None:
        self._engine.compute(request, blocks)
        self._exports[name] = self._engine.models[0].export(name, blocks)

    def release(self, name: str) -> bool:
        """Whether the blocks are free now."""
        return self._exports[name].release().done()

    def overwrite(self, blocks: Sequence[int]) -> None:
        self._engine.overwrite(blocks)


class WorkerProcess:
    def __init__(self, *arguments: Any) -> None:
        self._pipe, theirs = _PROCESSES.Pipe()
        self.process = _PROCESSES.Process(target=_work, args=(theirs, *arguments), daemon=True)
        self.process.start()
        theirs.close()

    def send(self, method: str, *arguments: object) -> None:
        self._pipe.send((method, arguments))

    def receive(self) -> Any:
        """A failed check comes back as its AssertionError."""
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.close()
        self.process.join()


def _work(pipe: Connection, config: Any, private_server: str | None, *arguments: Any) -> None:
    torch.set_num_threads(1)
    with Cache(config, private_server=private_server) as cache:
        worker = MockWorker(cache, *arguments)
        pipe.send(None)
        while True:
            try:
                method, values = pipe.recv()
            except (EOFError, ConnectionError):
                return worker.resume_copies()
            try:
                pipe.send(getattr(worker, method)(*values))
            except AssertionError as error:
                pipe.send(error)
