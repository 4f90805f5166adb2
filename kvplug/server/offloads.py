"""Requests to offload, on their way to an engine's workers and back."""

import itertools
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvplug.core.layout import Rank
from kvplug.server.protocol import Offload, Offloaded, OffloadPush, RankOffloaded


@dataclass
class _Job:
    request: Offload
    deadline: float
    awaited: set[int]
    cached_tokens: Callable[[], int]
    """Asks the index how much is cached. A rank cannot know what became of replicated chunks that another wrote."""
    ranks: dict[Rank, RankOffloaded] = field(default_factory=dict)
    future: "Future[Offloaded]" = field(default_factory=Future)

    @property
    def missing_ranks(self) -> int:
        return max((rank.world_size for rank in self.ranks), default=1) - len(self.ranks)

    def result(self) -> Offloaded:
        refusals = [f"{answer.rank}: {answer.refusal}" for answer in self.ranks.values() if answer.refusal]
        if self.missing_ranks > 0:
            who = f"{self.missing_ranks} of the ranks" if self.ranks else "the workers"
            what = "did not answer in time for" if self.awaited else "do not hold"
            engine = f"{self.request.model!r}, instance {self.request.instance!r},"
            refusals.append(f"{who} of {engine} {what} export {self.request.export!r}")
        return Offloaded(self.cached_tokens(), refusals)


class Offloads:
    """The open offload requests.

    The server knows nothing of exports: it asks every client of the engine, and each worker checks its own exports.
    """

    def __init__(self, push: Callable[[int, OffloadPush], None]) -> None:
        self._push = push
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count(1)

    @property
    def any_open(self) -> bool:
        return bool(self._jobs)

    def begin(
        self, request: Offload, clients: Collection[int], cached_tokens: Callable[[], int]
    ) -> "Future[Offloaded]":
        number = next(self._numbers)
        job = self._jobs[number] = _Job(request, time.monotonic() + request.seconds, set(clients), cached_tokens)
        for client in clients:
            self._push(client, OffloadPush(number, request))
        self.conclude()
        return job.future

    def answered(self, number: int, client: int, ranks: list[RankOffloaded]) -> None:
        if (job := self._jobs.get(number)) and client in job.awaited:
            job.awaited.remove(client)
            job.ranks.update({answer.rank: answer for answer in ranks})
        self.conclude()

    def client_left(self, client: int) -> None:
        for number in list(self._jobs):
            self.answered(number, client, [])

    def conclude(self) -> None:
        for number, job in list(self._jobs.items()) if self._jobs else ():
            if not job.awaited or job.missing_ranks <= 0 or time.monotonic() >= job.deadline:
                del self._jobs[number]
                if job.future.set_running_or_notify_cancel():
                    job.future.set_result(job.result())
