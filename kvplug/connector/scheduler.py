"""The scheduler's half. It copies nothing, so its model needs only a layout."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvplug.client.blocks import Blocks
from kvplug.client.model import Model
from kvplug.connector.lookups import Lookup
from kvplug.connector.messages import Finished, Job, Report, RequestId, Step
from kvplug.core.errors import InputError, checked_int, checked_seconds
from kvplug.core.keys import Keys, Tokens, as_list
from kvplug.core.ranges import Ranges, to_ranges


@dataclass
class _Request:
    keys: Keys
    may_load: bool
    may_save: bool
    loadable: int
    """The furthest that a load may reach."""
    lookup: Lookup | None = None
    offer: tuple[int, int] = (0, 0)
    load: Job | None = None
    saved: int = 0
    """Where the next save begins."""
    seen_at: float = field(default_factory=time.monotonic)


@dataclass
class _Running:
    job: Job
    is_load: bool
    ends: list[int] = field(default_factory=list)


class Scheduler:
    """Used from one thread. A request that it does not know, or has forgotten, is simply not cached.

    By default nothing here blocks, and workers' reports come back through `update`.
    `wait_seconds` is for an engine that cannot put a lookup off or be told of a failed load: `match` then waits that
    long for backing tiers, and offers only what is leased. `reports=False` is for one whose workers cannot report.
    A request that is not mentioned for `forget_seconds` is dropped, since some engines lose track of aborted ones.
    """

    def __init__(
        self, model: Model, *, wait_seconds: float | None = None, reports: bool = True, forget_seconds: float = 600
    ) -> None:
        self._model = model
        self._wait_seconds = None if wait_seconds is None else checked_seconds("wait_seconds", wait_seconds)
        self._reports = reports
        self._forget_seconds = checked_seconds("forget_seconds", forget_seconds)
        self._block_sizes = {group: layout.block_size for group, layout in model.layouts.items()}
        self._requests: OrderedDict[RequestId, _Request] = OrderedDict()  # longest unmentioned first
        self._running: dict[int, _Running] = {}
        self._job_ids = itertools.count(1)
        self._loads: list[Job] = []
        self._saves: list[Job] = []
        self._cancelled: list[int] = []

    @property
    def has_jobs(self) -> bool:
        """While true, an idle engine must keep stepping, so that reports arrive."""
        return bool(self._running or self._loads or self._saves or self._cancelled)

    def begin(self, request: RequestId, keys: Keys, tokens: int, *, load: bool = True, save: bool = True) -> None:
        """A request with a prompt of `tokens` tokens has arrived. Its lookup starts now."""
        loadable = self._loadable(self._model._checked(keys), tokens)
        self.finish(request)
        state = self._requests[request] = _Request(keys, load, save, loadable)
        if load and self._wait_seconds is None:
            self._look_up(state, 0)

    def extend(self, request: RequestId, more: Tokens) -> None:
        """Add generated tokens, or the engine's keys for them, so that they can be saved."""
        if state := self._state(request):
            state.keys = state.keys.extend(more)

    def match(self, request: RequestId, computed: int) -> int | None:
        """How many tokens can be loaded after the `computed` that the engine has. None: not known yet, ask again."""
        state = self._state(request)
        if state is None or state.load:
            return 0
        state.offer = (0, 0)
        if (
            not state.may_load
            or computed >= state.loadable
            or any(computed % size for size in self._block_sizes.values())
        ):
            return 0
        if state.lookup is None or not state.lookup.answers(computed):
            self._look_up(state, computed)
        assert state.lookup
        hit = state.lookup.poll() if self._wait_seconds is None else state.lookup.wait()
        if hit is None:
            return None
        if hit.end <= computed or (self._wait_seconds is not None and not hit.claim()):
            return 0
        state.offer = (computed, hit.end)
        return hit.end - computed

    def claim(self, request: RequestId, blocks: Blocks, tokens: int) -> Job | None:
        """The engine has allocated `blocks`, and takes `tokens` of the last match: all, some whole chunks, or 0."""
        state = self._state(request)
        if state is None and tokens:
            raise InputError(f"request {request!r} is not known, so it was offered nothing")
        if state is None or (state.load and not tokens):
            return None
        (start, offered), end = state.offer, state.offer[0] + checked_int("tokens", tokens, 0)
        if tokens and (end > offered or end % self._model.chunk_tokens):
            raise InputError(f"tokens {start} to {end} are not whole chunks of the offer, which ends at {offered}")
        if not tokens:
            self._let_go(state)
            return None
        state.load, state.offer = self._job(request, state, blocks, start, end, is_load=True), (0, 0)
        assert state.lookup
        state.lookup.wait()._claim(wait=False)
        return state.load

    def loaded(self, request: RequestId) -> None:
        """Without reports: the engine has seen the request's load complete on every rank."""
        if (state := self._state(request)) and state.load:
            self._end_load(state, Finished(state.load, True, state.load.end))

    def save(self, request: RequestId, blocks: Blocks, computed: int) -> Job | None:
        """Save the chunks that are new once this step has taken the request to `computed` tokens.

        The engine must keep the job's blocks, through preemption and finish, until the job has finished.
        """
        state = self._state(request)
        # Until its load is known to be whole, the request's KV may rest on junk.
        if state is None or not state.may_save or state.load:
            return None
        end = min(computed - computed % self._model.chunk_tokens, state.keys.tokens)
        if end <= state.saved:
            return None
        job, state.saved = self._job(request, state, blocks, state.saved, end, is_load=False), end
        return job

    def preempt(self, request: RequestId, tokens: int) -> None:
        """The request, now of `tokens` tokens, lost its blocks, and will be matched again. Its saves go on."""
        if state := self._state(request):
            self._let_go(state)
            state.loadable, state.saved = self._loadable(state.keys, tokens), 0

    def finish(self, request: RequestId) -> bool:
        """The request has ended or was aborted. True if jobs that are still to be reported use its blocks."""
        if state := self._requests.pop(request, None):
            self._let_go(state)
        return any(running.job.request == request for running in self._running.values())

    def step(self) -> Step:
        """What the workers must start; once for each step of the engine."""
        while self._requests:
            request, state = next(iter(self._requests.items()))
            if time.monotonic() - state.seen_at < self._forget_seconds:
                break
            self.finish(request)
        step = Step(tuple(self._loads), tuple(self._saves), tuple(self._cancelled))
        self._loads, self._saves, self._cancelled = [], [], []
        return step

    def update(self, report: Report) -> list[Finished]:
        """The jobs that every rank has now finished, each once. After an incomplete load, compute the rest."""
        finished = []
        for job_id, end in report.ends:
            if (running := self._running.get(job_id)) is None:
                continue
            running.ends.append(end)
            if len(running.ends) == self._model.rank.world_size:
                del self._running[job_id]
                finished.append(Finished(running.job, running.is_load, self._common_end(running)))
                if (state := self._requests.get(running.job.request)) and state.load is running.job:
                    self._end_load(state, finished[-1])
        return finished

    def close(self) -> None:
        for request in list(self._requests):
            self.finish(request)

    def _state(self, request: RequestId) -> _Request | None:
        if state := self._requests.get(request):
            state.seen_at = time.monotonic()
            self._requests.move_to_end(request)
        return state

    def _loadable(self, keys: Keys, tokens: int) -> int:
        """The last token must be computed, for its logits."""
        most = checked_int("tokens", tokens, 1) - 1
        return min(most - most % keys.chunk_tokens, keys.tokens)

    def _look_up(self, state: _Request, start: int) -> None:
        # The old hold goes last, so that nothing is evicted in between.
        old, state.lookup = state.lookup, Lookup(self._model, state.keys, start, state.loadable, self._wait_seconds)
        if old:
            old.release()

    def _let_go(self, state: _Request) -> None:
        """A load that has begun has a lease of its own."""
        if state.lookup:
            state.lookup.release()
        if state.load:
            self._cancelled.append(state.load.id)
        state.lookup, state.load, state.offer = None, None, (0, 0)

    def _end_load(self, state: _Request, load: Finished) -> None:
        state.load = None
        self._let_go(state)
        if load.complete:
            # Blocks before a window were not filled, so nothing before this may be saved.
            state.saved = load.end
        else:
            state.may_load = False

    def _common_end(self, running: _Running) -> int:
        # A rank that stopped short of the end has not loaded the window or state of an earlier point, nor have others.
        if running.is_load and min(running.ends) < running.job.end and not self._can_end_early:
            return running.job.start
        return min(running.ends)

    @property
    def _can_end_early(self) -> bool:
        """Other pipeline stages may have groups that this model does not know."""
        return self._model.rank.pp_size == 1 and all(group.kind == "full" for group in self._model.layouts.values())

    def _job(self, request: RequestId, state: _Request, blocks: Blocks, start: int, end: int, is_load: bool) -> Job:
        by_group: Mapping[str, Any] = (
            blocks if isinstance(blocks, Mapping) else dict.fromkeys(self._block_sizes, blocks)
        )
        ranges = {group: self._ranges(group, ids, start, end) for group, ids in by_group.items()}
        digests = b"".join(state.keys.digests[: end // self._model.chunk_tokens])
        job = Job(next(self._job_ids), request, start, end, digests, ranges)
        (self._loads if is_load else self._saves).append(job)
        if self._reports:
            self._running[job.id] = _Running(job, is_load)
        return job

    def _ranges(self, group: str, blocks: Iterable[int | None], start: int, end: int) -> Ranges:
        """Only the job's own blocks travel, so a long prompt's steps stay small."""
        ids = as_list("blocks", blocks)
        if (size := self._block_sizes.get(group)) is None:  # a group of another pipeline stage
            return to_ranges(ids)
        first = (start - start % self._model.chunk_tokens) // size
        return [(None, first)] * bool(first) + to_ranges(ids[first : end // size])
