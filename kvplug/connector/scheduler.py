"""The scheduler's half of the connector. It copies nothing, so its model needs only a layout."""

import itertools
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kvplug.client.blocks import Blocks
from kvplug.client.hosts.lookups import Hosts
from kvplug.client.hosts.servers import complete_server_ids
from kvplug.client.model import Model, binding_of
from kvplug.client.results import Hit
from kvplug.connector.jobs import Jobs
from kvplug.connector.line import Line
from kvplug.connector.lookups import RequestLookup
from kvplug.connector.messages import Finished, Job, Report, RequestId, Step
from kvplug.connector.prefill import PrefillRate
from kvplug.core.errors import InputError, checked_int, checked_seconds, checked_str
from kvplug.core.keys import Keys, Tokens, portable
from kvplug.core.layout import Rank
from kvplug.core.terms import Terms

_SAVE_RETRIES = 2


@dataclass
class _Request:
    keys: Keys
    may_save: bool
    lookup: RequestLookup | None
    """None if the request may not load."""
    offer: tuple[int, int] = (0, 0)
    """The tokens [start, end) that the last `match` offered."""
    load: Job | None = None
    loaded_chunks_end: int = 0
    """No save may begin before this token, since a load leaves the blocks before a window unfilled."""
    saved: int = 0
    retries: int = _SAVE_RETRIES
    last_jobs: dict[bool, Job] = field(default_factory=dict)
    loaded_by_tier: Counter[str] = field(default_factory=Counter)
    seen_at: float = field(default_factory=time.monotonic)


class Scheduler:
    """Follows an engine's requests, and turns them into the loads and saves that its workers run.

    For each request the engine calls `begin`, `match`, `claim`, `save` and `finish`, in that order. In every step it
    sends the result of `step` to all workers, and passes their reports to `update`. Use it from one thread. By default
    no call blocks. A request that the scheduler does not know is not an error, and is simply not cached.

    - `wait_seconds` is for an engine that can neither ask about a lookup again later nor be told of a failed load.
      `match` then waits up to that long for backing tiers, and offers only chunks that are leased in the pool.
    - `reports=False` is for an engine whose workers cannot report. It calls `loaded` in place of `update`.
    - `forget_seconds` is how long a request is kept after the last call about it, since some engines lose track of
      aborted requests.
    - `busy_seconds` returns how long a request would wait for the engine even if its KV were there. See
      `record_prefill`.
    - `windows_at_prompt_end` names the groups that are read only at a prompt's end, each with the number of tokens that
      are read. A load fills none of their earlier blocks.
    - `servers` has each rank's `Cache.server_id`. If any differs from the scheduler's, lookups go through the workers.
    """

    def __init__(
        self,
        model: Model,
        *,
        wait_seconds: float | None = None,
        reports: bool = True,
        forget_seconds: float = 600,
        busy_seconds: Callable[[], float] | None = None,
        windows_at_prompt_end: Mapping[str, int] | None = None,
        servers: Mapping[Rank, str] | None = None,
    ) -> None:
        self._session, self._hosts = binding_of(model).session, None
        ids = complete_server_ids([self._session.service.id, *(servers or {}).values()])
        if servers and len(set(ids.values())) > 1:
            if wait_seconds is not None or not reports:
                raise InputError("an engine on several hosts must take reports, and cannot wait for a lookup")
            self._hosts = Hosts(self._session, {rank: ids[server] for rank, server in servers.items()})
            self._session = self._session.looking_up_through(self._hosts)
        self._wait_seconds = None if wait_seconds is None else checked_seconds("wait_seconds", wait_seconds)
        self._reports = reports
        self._windows_at_prompt_end = {
            group: checked_int("a window", tokens, 1) for group, tokens in (windows_at_prompt_end or {}).items()
        }
        self._forget_seconds = checked_seconds("forget_seconds", forget_seconds)
        self._block_unit = math.lcm(*(group.block_size for group in model.layouts.values()))
        self._jobs = Jobs(model, tracked=reports)
        self._requests: OrderedDict[RequestId, _Request] = OrderedDict()  # the least recently used first
        self._leased_offers: list[_Request] = []
        self._open_loads: dict[int, dict[str, int]] = {}  # job id -> its tokens by tier
        self._prefill, service = PrefillRate(), self._session.service
        # A rate that is never given a prefill makes the line skip no tier.
        rate = self._prefill if service.config.skip_slow_tiers else PrefillRate()
        # A server that starts later, or restarts, may have another `hold_seconds`.
        self._line = Line(rate, busy_seconds or (lambda: 0), lambda: service.config.hold_seconds)

    @property
    def has_jobs(self) -> bool:
        """Whether workers have jobs to run or report. While they do, even an idle engine must keep stepping."""
        return self._jobs.any_open or bool(self._hosts and self._hosts.has_work)

    @property
    def spans_hosts(self) -> bool:
        """Whether the ranks use several servers, so that lookups go through the workers."""
        return self._hosts is not None

    @property
    def hits_are_pooled(self) -> bool:
        """False if workers may have to read a hit from a tier themselves, as with GPUDirect Storage."""
        return self._session.service.hits_are_all_pooled

    def begin(
        self, request: RequestId, keys: Keys, tokens: int, *, load: bool = True, save: bool = True, computed: int = 0
    ) -> None:
        """Start the lookup of a request that has arrived with a prompt of `tokens` tokens.

        `load` and `save` say whether the request may do each. `computed` is how many tokens the engine's own cache has
        so far. Those are neither fetched nor held.
        """
        lookup = self._new_lookup(self._session.checked_keys(keys), tokens)
        lookup.computed = checked_int("computed", computed, 0) // self._block_unit * self._block_unit
        self.finish(request)
        self._requests[request] = _Request(keys, save, lookup if load else None)
        # A prompt that is too short to load anything is still looked up, so that it is counted.
        if load and (self._wait_seconds is None or not lookup.end):
            self._line.arrive(lookup)

    def record_prefill(self, tokens: int, seconds: float) -> None:
        """Record that the engine computed `tokens` of one prompt in `seconds`.

        From then on, a tier that is much slower than computing is skipped, and `status` shows the time that loads save.
        """
        tokens, seconds = checked_int("tokens", tokens, 0), checked_seconds("seconds", seconds)
        # A few tokens take a whole step, and so say nothing about the rate.
        if tokens >= self._session.chunk_tokens:
            self._prefill.add(tokens, seconds)

    def extend(self, request: RequestId, more: Tokens) -> None:
        """Add generated tokens, or the engine's keys for them, so that they can be saved."""
        if state := self._state(request):
            state.keys = state.keys.extend(more)

    def keys(self, request: RequestId) -> Keys | None:
        """Return the request's keys so far, or None if the request is not known."""
        return state.keys if (state := self._state(request)) else None

    def match(self, request: RequestId, computed: int) -> int | None:
        """Return how many tokens can be loaded after the `computed` tokens that the engine has.

        None means that the answer is not known yet, and the engine should ask again. The prompt's last token is never
        offered.
        """
        state, computed = self._state(request), checked_int("computed", computed, 0)
        if state is None or state.load:
            return 0
        state.offer = (0, 0)
        if state.lookup is None:
            return 0
        if computed >= state.lookup.end or computed % self._block_unit:
            if state.lookup.is_holding or state.lookup.hit is None:
                self._line.leave(state.lookup)
            return 0
        waits, state.lookup.computed = self._wait_seconds is not None, computed
        if (hit := _waited_for(state.lookup) if waits else self._line.answer(state.lookup)) is None:
            return None
        if hit.end <= computed or (waits and not hit.claim()):
            return 0
        if waits:
            self._leased_offers.append(state)
        state.offer = (computed, hit.end)
        return hit.end - computed

    def wait_for_lookup(self, request: RequestId, seconds: float) -> None:
        """Wait at most `seconds` for the request's lookup, so that the first `match` may already have the answer.

        Call it only when the engine has nothing else to do. It does not wait once `match` has told the engine to ask
        again.
        """
        seconds = checked_seconds("seconds", seconds)
        # Other hosts' answers come only with the engine's steps.
        if (state := self._state(request)) and state.lookup and not (state.lookup.is_awaited or self._hosts):
            self._line.wait_for(state.lookup, seconds)

    def claim(self, request: RequestId, blocks: Blocks, tokens: int, *, tail_tokens: int = 0) -> Job | None:
        """Queue the load of `tokens` of the last match into `blocks`, which the engine has allocated.

        The engine may take all of the match or part of it. With 0 tokens the hit is released, and there is no job.
        `tail_tokens` is how many tokens after these are loaded by the scheduler of a model made with `for_tails`. They
        count as a hit here.
        """
        state, tokens = self._state(request), checked_int("tokens", tokens, 0)
        tail_tokens = checked_int("tail_tokens", tail_tokens, 0)
        start, offered = state.offer if state else (0, 0)
        if start + tokens > offered:
            raise InputError(f"request {request!r} was offered {offered - start} tokens, not {tokens}")
        if state is None or state.load:
            return None
        if not tokens:
            self._release_hit(state, tail_tokens)
            return None
        end = start + tokens
        if self._jobs.loads_can_end_anywhere:
            end += -end % self._block_unit
        assert state.lookup
        starts = state.lookup.group_starts
        state.load = self._jobs.add(
            request, state.keys, blocks, start, end, is_load=True, tail_tokens=tail_tokens, group_starts=starts
        )
        state.last_jobs[True] = state.load
        sources, size = state.lookup.sources, self._session.chunk_tokens
        self._open_loads[state.load.id] = sources.tokens_by_tier(start, start + tokens, size)
        state.offer = (0, 0)
        state.loaded_chunks_end = end + -end % self._session.chunk_tokens
        self._line.claim(state.lookup)
        state.lookup.count(tail_tokens)
        return state.load

    def loaded(self, request: RequestId, *, complete: bool = True) -> None:
        """With `reports=False`, say that every rank has run the request's load, so that its lease can end."""
        if (state := self._state(request)) and state.load:
            self._end_load(state.load, complete)
            state.load = None
            self._release_hit(state)

    def count_load(self, request: RequestId, tokens_by_tier: Mapping[str, int]) -> None:
        """Count tokens that the request has loaded without a job, such as its segments."""
        if state := self._requests.get(request):
            state.loaded_by_tier.update(tokens_by_tier)
        self._session.count_load(dict(tokens_by_tier), self._prefill.min_seconds(sum(tokens_by_tier.values())))

    def loaded_by_tier(self, request: RequestId) -> dict[str, int]:
        """Return the request's loaded tokens by the tier that they came from. Only complete loads count."""
        return dict(state.loaded_by_tier) if (state := self._state(request)) else {}

    def save(self, request: RequestId, blocks: Blocks, computed: int) -> Job | None:
        """Queue a save of the whole chunks that are new, given that the request has `computed` tokens after this step.

        Returns None if there is nothing to save. Otherwise the engine must keep the job's blocks until the job has
        finished, even if the request is preempted or ends.
        """
        state, computed = self._state(request), checked_int("computed", computed, 0)
        # Until all ranks have reported the load complete, later KV may have been computed from wrong bytes.
        if state is None or not state.may_save or (state.load and self._reports):
            return None
        start = max(state.saved, state.loaded_chunks_end)
        end = min(computed - computed % self._session.chunk_tokens, state.keys.tokens)
        if end <= start:
            return None
        job = self._jobs.add(request, state.keys, blocks, start, end, is_load=False, after=state.load)
        state.saved, state.last_jobs[False] = end, job
        return job

    def preempt(self, request: RequestId, tokens: int) -> None:
        """Say that the request, which now has `tokens` tokens, has lost its blocks.

        The engine will `match` it again. Saves that were queued go on.
        """
        if state := self._state(request):
            lookup = self._new_lookup(state.keys, tokens)
            self._release_hit(state)
            state.lookup, state.saved, state.loaded_chunks_end = state.lookup and lookup, 0, 0

    def finish(self, request: RequestId) -> list[Job]:
        """Forget a request that has ended or was aborted. Returns its jobs that may still be using its blocks."""
        if state := self._requests.pop(request, None):
            self._release_hit(state)
        return self._jobs.of(request) if self._reports or state is None else list(state.last_jobs.values())

    def retain(self, keys: Keys, name: str, seconds: float) -> None:
        """Like `Model.retain`, but only for chunks that are in the pool now, and without waiting.

        Call it once the saves have finished. If this tenant already has a retention called `name`, the chunks are added
        to that retention, which is never shortened.
        """
        keys, seconds = self._session.checked_keys(keys), checked_seconds("seconds", seconds)
        self._session.start_retaining(keys, portable(checked_str("name", name)), seconds)

    def stop_retaining(self, tenant: str, name: str) -> None:
        """End the retention called `name`. `tenant` is the label in `Keys.tenant`."""
        self._session.stop_retaining(tenant, portable(checked_str("name", name)))

    def step(self) -> Step:
        """Return the jobs that the workers must start. Call it once in each step of the engine."""
        # Release the offers that were not claimed. A lease never expires, and an engine that has waited for an offer
        # takes it in the same step or not at all.
        for state in self._leased_offers:
            if state.lookup and not state.load:
                self._line.leave(state.lookup)
                state.offer = (0, 0)
        self._leased_offers.clear()
        since = time.monotonic() - self._forget_seconds
        for request in list(itertools.takewhile(lambda known: self._requests[known].seen_at <= since, self._requests)):
            self.finish(request)
        self._line.advance()
        self._line.renew_holds()
        step = self._jobs.take()
        return Step(step.jobs, step.cancelled, *self._hosts.take()) if self._hosts else step

    def update(self, report: Report) -> list[Finished]:
        """Take the workers' report, and return the jobs that every rank has now finished.

        Each job is returned once. After an incomplete load, the engine must compute the remaining tokens.
        """
        if self._hosts:
            self._hosts.update(report.answers)
        finished = self._jobs.update(report)
        for item in finished:
            if item.job.is_load:
                self._end_load(item.job, item.complete)
            if (state := self._requests.get(item.job.request)) is None:
                continue
            if state.load is item.job:
                state.load = None
                self._release_hit(state)
                if not item.complete:
                    state.lookup, state.loaded_chunks_end = None, 0
            elif not (item.job.is_load or item.complete) and state.retries:
                # Save the missing chunks again, since a gap would make all later chunks useless.
                state.saved, state.retries = min(state.saved, item.end), state.retries - 1
        return finished

    def close(self) -> None:
        for request in list(self._requests):
            self.finish(request)

    def _state(self, request: RequestId) -> _Request | None:
        if state := self._requests.get(request):
            state.seen_at = time.monotonic()
            self._requests.move_to_end(request)
        return state

    def _new_lookup(self, keys: Keys, tokens: int) -> RequestLookup:
        """Makes the lookup for all but the prompt's last token, which the engine must compute for its logits."""
        tokens = checked_int("tokens", tokens, 1)
        starts = {group: max(tokens - window, 0) for group, window in self._windows_at_prompt_end.items()}
        return RequestLookup(self._session, keys, tokens - 1, self._wait_seconds, starts)

    def _end_load(self, job: Job, is_complete: bool) -> None:
        if (tokens_by_tier := self._open_loads.pop(job.id, None)) and is_complete:
            self.count_load(job.request, tokens_by_tier)

    def _release_hit(self, state: _Request, tail_tokens: int = 0) -> None:
        """Releases the request's hit and cancels its load. A load that has begun is safe: it has its own lease."""
        if state.lookup:
            self._line.leave(state.lookup)
            state.lookup.count(tail_tokens)
        if state.load:
            self._jobs.cancel(state.load)
            if not self._reports:
                self._end_load(state.load, is_complete=False)
        state.load, state.offer = None, (0, 0)


def _waited_for(lookup: RequestLookup) -> Hit | None:
    """Waits for the request's hit. This replaces the line for an engine that cannot put a request off."""
    if lookup.hit is None or lookup.has_wrong_start() or lookup.is_outdated() or lookup.may_have_grown():
        lookup.begin(Terms(), lambda _: None)
    lookup.collect(wait=True)
    return lookup.hit
