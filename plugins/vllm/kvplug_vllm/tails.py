"""With `tails` on, the whole blocks after a prompt's last whole chunk are kept too.

A tail is a short prompt of a second model, whose chunks are single blocks. Its positions count from the end of the
chunk before it, and its keys name that chunk. Wherever a chunk has several blocks, every window is as long as a tail,
so a tail needs all its blocks.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import kvplug
from kvplug.connector import Finished, Job, Report, Scheduler, Step
from kvplug_vllm.facts import Engine
from kvplug_vllm.internals import BlockEvents, BlockPool, Scheduled, Table
from kvplug_vllm.messages import Hello, Plan, Results
from kvplug_vllm.scheduler import FORGET_SECONDS, SchedulerHalf, Tracked, blocks_of
from kvplug_vllm.worker import WorkerHalf


@dataclass(slots=True)
class _Lookup:
    start: int
    """Where the tail that is being looked up begins."""
    chunk_tokens: int = 0
    """How many tokens the last match offered in whole chunks, before that tail."""


class SchedulerWithTails(SchedulerHalf):
    def __init__(
        self, engine: Engine, cache: kvplug.Cache, pool: BlockPool, events: BlockEvents | None, hellos: Sequence[Hello]
    ) -> None:
        super().__init__(engine, cache, pool, events, hellos)
        self._tail_model = self.model.for_tails(engine.block_unit)
        self._tails = Scheduler(
            self._tail_model, forget_seconds=FORGET_SECONDS, busy_seconds=self.pace.busy_seconds, servers=self._servers
        )
        self._lookups: dict[str, _Lookup] = {}
        self._prompt_lengths: dict[str, int] = {}  # for the requests whose prompt's tail is not saved yet
        self._earlier_tail_saves: list[int] = []
        self._save_ids = itertools.count()  # numbers cannot clash with vLLM's ids, which are strings

    @property
    def has_work(self) -> bool:
        return super().has_work or self._tails.has_jobs

    def may_load(self, request_id: str) -> bool:
        known = self._requests.get(request_id)
        is_long_enough = known is not None and known.loads and known.request.tokens > self._engine.block_unit
        return is_long_enough or super().may_load(request_id)

    def match(self, request_id: str, computed: int) -> int | None:
        tokens = super().match(request_id, computed)
        if tokens is None or (known := self._requests.get(request_id)) is None or not known.loads:
            return tokens
        lookup = self._look_up_tail(known, computed + tokens)
        lookup.chunk_tokens, more = tokens, self._match_in(self._tails, request_id, computed + tokens - lookup.start)
        return None if more is None else tokens + more

    def claim(self, request_id: str, table: Table, tokens: int) -> None:
        lookup = self._lookups.get(request_id) or _Lookup(0)
        tail = max(tokens - lookup.chunk_tokens, 0)
        self._scheduler.claim(request_id, table, tokens - tail, tail_tokens=tail)
        self._tails.claim(request_id, self._blocks_from(lookup.start, table), tail)

    def plan(self, scheduled: Scheduled) -> Plan:
        plan = super().plan(scheduled)
        # The next turn may leave out some of the answer, such as its reasoning, so the prompt's own tail is kept too.
        for request_id in scheduled.tokens.keys() & self._prompt_lengths.keys():
            known, length = self._requests[request_id], self._prompt_lengths[request_id]
            request = known.request
            if request.computed + scheduled.tokens[request_id] >= length and request.tokens > known.proven_after:
                del self._prompt_lengths[request_id]
                # A prompt's last token is never loaded, so even a whole last chunk can only be loaded as a tail.
                self._save_tail(known, scheduled.table(request_id), length, last_token=length - 1)
        earlier, self._earlier_tail_saves = tuple(self._earlier_tail_saves), []
        plan.tails = Plan(self._tails.step(), earlier)
        return plan

    def update(self, results: Results) -> list[Finished]:
        for item in self._tails.update(results.tails):
            if not item.job.is_load:
                self._pool.release(-item.job.id)
            elif item.complete:
                self._counts["loaded_tokens"] += item.job.end - item.job.start
            elif item.job.request in self._requests:
                self._counts["failed_loads"] += 1
        return super().update(results)

    def finish(self, request_id: str, table: Table) -> str | None:
        known = self._requests.get(request_id)
        if known and known.running and known.request.tokens > known.proven_after:
            confirmed = known.request.confirmed_tokens
            if job := self._save_tail(known, table, confirmed, last_token=confirmed):
                self._earlier_tail_saves.append(job.id)
        self._forget(request_id)
        return super().finish(request_id, table)

    def _track(self, known: Tracked, computed: int) -> None:
        super()._track(known, computed)
        self._prompt_lengths[known.request.id] = known.request.tokens
        # Look this tail up early. If no whole chunk hits, it is the right one, and no second lookup is needed.
        if known.loads:
            self._look_up_tail(known, computed)

    def _loaded_by_tier(self, request_id: str) -> Counter[str]:
        return super()._loaded_by_tier(request_id) + Counter(self._tails.loaded_by_tier(request_id))

    def _record_prefill(self, tokens: int, seconds: float) -> None:
        super()._record_prefill(tokens, seconds)
        if tokens >= self._chunk:
            self._tails.record_prefill(tokens, seconds)

    def _preempt(self, known: Tracked) -> None:
        super()._preempt(known)
        self._forget_lookup(known.request.id)

    def _drop(self, requests: Iterable[Tracked]) -> None:
        dropped = list(requests)
        super()._drop(dropped)
        for known in dropped:
            self._forget(known.request.id)

    def _forget(self, request_id: str) -> None:
        self._prompt_lengths.pop(request_id, None)
        self._forget_lookup(request_id)

    def _forget_lookup(self, request_id: str) -> None:
        self._lookups.pop(request_id, None)
        self._tails.finish(request_id)

    def _look_up_tail(self, known: Tracked, reached: int) -> _Lookup:
        """Looks up the tail in the chunk that contains the token `reached`, unless that lookup has already begun."""
        request, start = known.request, reached - reached % self._chunk
        if (lookup := self._lookups.get(request.id)) is None or lookup.start != start:
            lookup = self._lookups[request.id] = _Lookup(start)
            keys, tokens = self._tail_keys(known, start), max(request.tokens - start, 1)
            self._tails.begin(request.id, keys, tokens, save=False, computed=reached - start)
        return lookup

    def _save_tail(self, known: Tracked, table: Table, computed: int, last_token: int) -> Job | None:
        """Saves the computed blocks of the chunk that contains `last_token`."""
        if not known.saves:
            return None
        computed = self._with_keys(known, computed)
        start, save = min(last_token, computed) // self._chunk * self._chunk, next(self._save_ids)
        self._tails.begin(save, self._tail_keys(known, start), 1, load=False)
        job = self._tails.save(save, self._blocks_from(start, table), computed - start)
        self._tails.finish(save)
        if job:
            self._pool.keep(-job.id, blocks_of(job))  # negative, so as not to clash with the chunks' jobs
        return job

    def _tail_keys(self, known: Tracked, start: int) -> kvplug.Keys:
        whole = self._scheduler.keys(known.request.id)
        assert whole is not None
        if start > whole.tokens:  # with a lookahead, vLLM's own hit can end past the last key
            return self._tail_model.keys([])
        most = self._chunk - self._engine.block_unit + self._engine.lookahead
        return known.recipe.tail_keys(self._tail_model, whole, start, known.request.tokens_from(start)[:most])

    def _blocks_from(self, start: int, table: Table) -> Table:
        sizes = {group.name: group.block_size for group in self._engine.groups}
        return {name: ids[start // sizes[name] :] for name, ids in table.items()}


class WorkerWithTails(WorkerHalf):
    """A worker's half with tails. A request's load may be two jobs, and vLLM is told only when both have ended."""

    def __init__(self, engine: Engine, cache: kvplug.Cache, model: kvplug.Model) -> None:
        super().__init__(engine, cache, model)
        self._tails = WorkerHalf(engine, cache, model.for_tails(engine.block_unit))
        self._open_loads: Counter[str] = Counter()
        self._failed: set[str] = set()

    def begin_step(self, plan: Plan) -> None:
        if plan is not self._begun:
            tails = plan.tails or Plan(Step())
            self._open_loads.update(str(job.request) for job in (*plan.step.loads, *tails.step.loads))
            super().begin_step(plan)
            self._tails.begin_step(tails)

    def end_step(self, plan: Plan) -> None:
        super().end_step(plan)
        self._tails.end_step(plan.tails or Plan(Step()))

    def ended_loads(self) -> tuple[set[str], set[str]]:
        ended = set()
        for requests, failed in super().ended_loads(), self._tails.ended_loads():
            self._open_loads -= Counter(requests)
            self._failed |= failed
            ended |= requests - self._open_loads.keys()
        failed, self._failed = self._failed & ended, self._failed - ended
        return ended, failed

    def results(self) -> Results | None:
        own, tails = super().results(), self._tails.results()
        # Both halves count the same cache's errors, so only one count is passed on.
        return (
            own if tails is None else Results(own.report if own else Report(), own.errors if own else 0, tails.report)
        )

    def drop_memory(self) -> None:
        super().drop_memory()
        self._tails.drop_memory()
