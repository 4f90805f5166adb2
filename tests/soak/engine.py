"""A mock engine's scheduler. It serves the tenants' requests through `kvplug.connector`, as a real adapter does."""

import itertools
import math
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
from kv import Cutoffs
from prompts import SYSTEM_PROMPT_TOKENS, Prompt, Traffic, pick_tenant, salt_of
from rank import Delivery, Orders, Span, count_blocks
from shape import BURST_REQUESTS, STEP_TOKENS, TENANTS, TIERS

from kvplug.connector import Job, Report, Scheduler

MAX_REQUESTS = 4
STEP_SECONDS = 0.025
# Whatever the pacer says, it serves one short prompt again and again, so that its hits can come back.
HEALTH_CHECK, HEALTH_CHECK_SECONDS = Prompt(tenant=TENANTS - 1, conversation=0, tokens=2 * SYSTEM_PROMPT_TOKENS + 1), 1


@dataclass(eq=False)
class Request:
    id: int
    prompt: Prompt
    cutoffs: Cutoffs
    arrived_at: float
    aborts_at: float
    computed: int
    blocks: np.ndarray | None = None
    """None while it waits."""
    load: Job | None = None
    has_ended: bool = False
    open_jobs: int = 0


class Engine:
    def __init__(self, kind, model, on_ranks, soak_board, board, rng):
        """`on_ranks` calls a method of `rank.Rank` on every rank."""
        self._kind, self._model, self._on_ranks = kind, model, on_ranks
        self._soak, self._board, self._rng = soak_board, board, rng
        self._scheduler, self._traffic, self._orders = Scheduler(model), Traffic(rng), Orders()
        self._requests, self._ids = {}, itertools.count()  # also those that have ended and still have jobs
        self._free = rng.sample(range(count_blocks(kind)), count_blocks(kind))
        self._bursts, self._health_checked_at = soak_board.bursts, 0
        self._last_served_at = Counter()  # by tenant

    def step(self):
        self._take_requests()
        self._schedule()
        if self._requests or self._orders.overwrite:
            orders, self._orders = self._orders, Orders()
            orders.step = self._scheduler.step()
            reports = self._on_ranks("run", orders)
            self._board.checked_tokens += sum(each.span.end - each.span.start for each in orders.check)
            for finished in self._scheduler.update(sum(reports, Report())):
                self._finish_job(finished)
        for request in list(self._requests.values()):
            if not request.has_ended and (request.computed == request.prompt.tokens or time.time() > request.aborts_at):
                self._end(request)
            if request.has_ended and not request.open_jobs:
                self._forget(request)
        self._report()
        time.sleep(STEP_SECONDS)

    def _take_requests(self):
        soak, rng = self._soak, self._rng
        if self._bursts != soak.bursts:
            self._bursts = soak.bursts
            # Their users give up after some seconds, or a burst would last for minutes.
            for prompt in self._traffic.burst(BURST_REQUESTS if self._kind.pp_size > 1 else BURST_REQUESTS // 10):
                self._submit(prompt, patience=rng.uniform(1, 4))
        if soak.is_resting or len(self._requests) >= MAX_REQUESTS:
            return
        if time.time() > self._health_checked_at + HEALTH_CHECK_SECONDS:
            self._health_checked_at = time.time()
            self._submit(HEALTH_CHECK, patience=math.inf)
        if not soak.wants_requests or rng.random() < 0.8:
            return
        prompt = self._traffic.next_prompt()
        if rng.random() < 0.05:
            self._board.prefetched_tokens += self._model.prefetch(self._keys(prompt), seconds=1).tokens
        if rng.random() < 0.05:
            self._board.retained_tokens += self._model.retain(self._keys(prompt), seconds=0.5).tokens
        if self._kind.has_segments and rng.random() < 0.5:
            tenant = pick_tenant(rng)
            segment = salt_of(tenant), int(200 ** rng.random() ** 3), rng.randrange(100_000), self._cutoffs(tenant)
            self._board.checked_segment_tokens += self._on_ranks("use_segment", *segment)[0]
        self._submit(prompt, patience=rng.uniform(0, 0.2) if rng.random() < 0.1 else math.inf)

    def _submit(self, prompt, patience):
        cutoffs, now, board = self._cutoffs(prompt.tenant), time.time(), self._board
        # The engine's own cache may have the system prompt.
        computed = self._rng.choice([0, 0, SYSTEM_PROMPT_TOKENS])
        request = Request(next(self._ids), prompt, cutoffs, now, now + patience, computed)
        self._requests[request.id] = request
        self._scheduler.begin(request.id, self._keys(prompt), prompt.tokens, computed=computed)
        board.requests_by_tenant[prompt.tenant] += 1
        if served_at := self._last_served_at[prompt.tenant]:
            board.asked_after_erasure += served_at < cutoffs.erased
            board.asked_after_expiry += served_at < cutoffs.expired

    def _schedule(self):
        has_room = True
        for request in self._requests.values():
            if request.has_ended or request.load:
                continue
            if request.blocks is not None:
                self._compute(request)
            elif has_room:
                has_room = self._admit(request)

    def _admit(self, request):
        """False if there are no blocks for it."""
        count = -(-request.prompt.tokens // self._kind.groups[0].block_size)
        if count > len(self._free):
            return False
        if (tokens := self._scheduler.match(request.id, request.computed)) is not None:
            request.blocks, self._free = np.array(self._free[:count]), self._free[count:]
            request.load = self._scheduler.claim(request.id, self._tables(request), tokens)
            if request.load:
                request.open_jobs += 1
            else:
                self._orders.compute.append(Span(request.prompt, request.blocks, 0, request.computed))
        return True

    def _compute(self, request):
        end = min(request.computed + STEP_TOKENS, request.prompt.tokens)
        self._orders.compute.append(Span(request.prompt, request.blocks, request.computed, end))
        request.computed = end
        request.open_jobs += bool(self._scheduler.save(request.id, self._tables(request), end))

    def _finish_job(self, finished):
        request = self._requests[finished.job.request]
        request.open_jobs -= 1
        if not finished.job.is_load:
            return
        span = Span(request.prompt, request.blocks, finished.job.start, finished.end)
        self._orders.check.append(Delivery(span, finished.job.end, request.cutoffs))
        self._board.longest_load_tokens = max(self._board.longest_load_tokens, span.end - span.start)
        request.load, request.computed = None, finished.end
        if not request.has_ended:
            # After a short load these blocks are saved again. They then count as new, so they need a new time.
            self._orders.compute.append(Span(request.prompt, request.blocks, 0, finished.end))

    def _end(self, request):
        for tier, tokens in self._scheduler.loaded_by_tier(request.id).items():
            self._board.loaded_tokens_by_tier[TIERS.index(tier)] += tokens
        self._scheduler.finish(request.id)
        request.has_ended = True
        self._board.requests += 1
        if request.computed == request.prompt.tokens:
            self._last_served_at[request.prompt.tenant] = time.time()

    def _forget(self, request):
        del self._requests[request.id]
        if request.blocks is not None:
            self._orders.compute = [span for span in self._orders.compute if span.blocks is not request.blocks]
            self._orders.overwrite += (freed := request.blocks.tolist())
            self._free += freed

    def _report(self):
        board, now, requests = self._board, time.time(), self._requests.values()
        started_before = [now] * TENANTS
        for request in reversed(requests):
            if not request.has_ended:
                started_before[request.prompt.tenant] = request.arrived_at
        board.stores_started_before[:] = started_before
        board.busy_since = next((request.arrived_at for request in requests), 0)
        board.stores_finished_before = board.busy_since or now
        board.peak_waiting = max(board.peak_waiting, sum(request.blocks is None for request in requests))
        board.stepped_at = now

    def _cutoffs(self, tenant):
        return Cutoffs(self._soak.erased_before[tenant], self._soak.expired_before)

    def _keys(self, prompt):
        return self._model.keys(prompt.token_ids(), salt=prompt.salt)

    def _tables(self, request):
        tokens, blocks = request.prompt.tokens, request.blocks.tolist()
        return {group.name: blocks[: -(-tokens // group.block_size)] for group in self._kind.groups}
