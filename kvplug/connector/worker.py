"""A worker's half of the connector."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvplug.client.binding import ForeignKeys
from kvplug.client.hosts.relay import Relay
from kvplug.client.interrupts import SafeFuture, resolved
from kvplug.client.layer_loads import LayerFuture
from kvplug.client.model import Model, binding_of
from kvplug.client.results import Stored
from kvplug.connector.messages import Finished, Job, JoinedDigests, Report, RequestId, Step
from kvplug.core.layout import Layout, Rank

_REMEMBERED_LOADS = 4096


@dataclass
class _Running:
    job: Job
    future: SafeFuture[Any] | None = None

    @property
    def is_over(self) -> bool:
        return self.future is None or self.future.done()

    def wait_layer(self, name: int | str) -> bool:
        if isinstance(self.future, LayerFuture):
            return self.future.wait_layer(name)
        if self.future:
            self.future.wait()
        return self.finished().complete

    def finished(self) -> Finished:
        if self.future is None or self.future.cancelled():
            return Finished(self.job, self.job.start)
        return Finished(self.job, self.future.result().end)


class Worker:
    """Runs the scheduler's jobs on one rank.

    In every step the engine calls `start_loads` and `start_saves` with the scheduler's `Step`, and reports the result
    of `poll`. Use it from one thread. Only `wait` and `wait_layer` block. A job that cannot run raises nothing, and
    finishes with no tokens.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        """When the engine's memory moves, replace this with `model.bind(kv)`."""
        self._running: dict[int, _Running] = {}
        self._whole_loads: deque[int] = deque(maxlen=_REMEMBERED_LOADS)
        self._latest_loads: list[_Running] = []
        self._first_tp_on_host = 0
        self._relay: Relay | None = None

    def start_loads(self, step: Step, *, by_layer: bool = False) -> None:
        """Start the step's loads. Call it once their blocks are allocated, and any zeroing of the blocks is queued.

        With `by_layer`, the loads overtake other loads, and run one after another. See `wait_layer`.
        """

        def retrieve(job: Job) -> SafeFuture[Any]:
            binding = binding_of(self.model)
            binding.session.check_start(job.start)
            end = self._load_end(job)
            return binding.load(
                _keys_of(job),
                self._blocks(job),
                job.start,
                end,
                tail_tokens=job.tail_tokens,
                group_starts=job.group_starts,
                # For a load that is cut short, `wait_layer` must return False for every layer.
                by_layer=by_layer and end == job.end,
            )

        if step.hosts:
            self._join_host(step.hosts)
        if self._relay:
            self._relay.start(step.host_calls)
        self._latest_loads = [self._start(job, retrieve) for job in step.loads]
        for job_id in step.cancelled:
            if (running := self._running.get(job_id)) and running.future:
                running.future.cancel()

    def wait_layer(self, name: int | str) -> bool:
        """Wait for one layer of every load that the latest `start_loads` began. Returns False if one was incomplete.

        See `LayerFuture.wait_layer`. If the loads were started without `by_layer`, this waits until they have ended.
        """
        arrived = [running.wait_layer(name) for running in self._latest_loads]
        return all(arrived)

    def start_saves(self, step: Step) -> None:
        """Start the step's saves. Call it once the step's forward pass is queued on the current stream."""

        def store(job: Job) -> SafeFuture[Any] | None:
            if job.id in step.cancelled or (job.after is not None and not self._was_whole(job.after)):
                return None
            own = [group for group, layout in self.model.layouts.items() if self._is_writer(layout)]
            if not own:
                return resolved(Stored(job.start, job.end))
            blocks = {group: ids for group, ids in self._blocks(job).items() if group in own}
            return binding_of(self.model).store(_keys_of(job), blocks, job.start, job.end, own)

        for job in step.saves:
            self._start(job, store)

    def poll(self) -> list[Finished]:
        """Return the jobs that have ended since the last call. Send `Report.of` that list to the scheduler."""
        over = [job_id for job_id, running in self._running.items() if running.is_over]
        finished = [self._running.pop(job_id).finished() for job_id in over]
        self._whole_loads.extend(item.job.id for item in finished if item.job.is_load and item.complete)
        return finished

    def answers(self) -> Report:
        """Return what this host's server has answered.

        If the scheduler was given `servers`, add this to every step's report.
        """
        return Report(answers=self._relay.take_answers() if self._relay else ())

    def is_busy(self, request: RequestId) -> bool:
        """Whether a copy may still touch the request's blocks."""
        return any(running.job.request == request and not running.is_over for running in self._running.values())

    def wait(self, *, loads: bool = True, saves: bool = True) -> None:
        """Wait for the running loads, saves or both, in an engine that copies synchronously.

        `poll` then says how the jobs went.
        """
        chosen = [running for running in self._running.values() if (loads if running.job.is_load else saves)]
        engine_waits = binding_of(self.model).session.owner.engine_waits
        try:
            if saves:
                engine_waits.set()
            for running in chosen:
                if running.future:
                    running.future.wait()
        finally:
            engine_waits.clear()

    def _join_host(self, hosts: Sequence[Sequence[Rank]]) -> None:
        own = self.model.rank
        host, ranks = next((host, ranks) for host, ranks in enumerate(hosts) if own in ranks)
        self._first_tp_on_host = min(rank.tp for rank in ranks if (rank.pp, rank.cp) == (own.pp, own.cp))
        if own == ranks[0]:
            with (session := binding_of(self.model).session).faults.contained("registering for the host"):
                self._relay = Relay(session, host, len(ranks))

    def _is_writer(self, layout: Layout) -> bool:
        """Whether this rank stores the group. Of a host's ranks that have the same bytes, only the first does."""
        rank = self.model.rank
        return rank.tp == self._first_tp_on_host or rank.tp % layout.ranks_with_same_bytes(rank.tp_size) == 0

    def _start(self, job: Job, begin: Callable[[Job], SafeFuture[Any] | None]) -> _Running:
        running = self._running[job.id] = _Running(job)
        with binding_of(self.model).session.faults.contained("starting a job"):
            running.future = begin(job)
        return running

    def _load_end(self, job: Job) -> int:
        return max(job.start, job.end - job.end % binding_of(self.model).session.load_unit)

    def _was_whole(self, load: int) -> bool:
        if running := self._running.get(load):
            return running.is_over and running.finished().complete
        return load in self._whole_loads

    def _blocks(self, job: Job) -> dict[str, list[int | None]]:
        """Returns the job's blocks for this rank's groups. A pipeline stage may lack some of the engine's groups."""
        blocks, sources = job.blocks, {name: each.engine_group(name) for name, each in self.model.layouts.items()}
        return {name: blocks[source] for name, source in sources.items() if source in blocks}


def _keys_of(job: Job) -> ForeignKeys:
    return ForeignKeys(JoinedDigests(job.joined_digests), job.tenant)
