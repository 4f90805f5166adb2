"""The scheduler's part: it decides what is loaded, computed and saved for the requests that ask for segments.

A request goes through these stages:

1. Its exact prefix is matched as any request's, and then its segments are looked up.
2. vLLM allocates blocks up to the end of the last cached segment, and parks the request while workers fill them.
3. The tokens in between, the gaps, are computed as extra rows of the batch.
4. vLLM is told that the load has ended, and goes on as usual. Segments that were not cached are saved once computed.
"""

import heapq
import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import kvplug
from kvplug.segments import Piece, SegmentStore, checked_segments, marked_segments
from kvplug_vllm.facts import Engine
from kvplug_vllm.internals import BlockPool, Request, Scheduled, Table
from kvplug_vllm.messages import Results
from kvplug_vllm.scheduler import SchedulerHalf
from kvplug_vllm.segments.messages import Copy, Row, SegmentPlan, TokenLayout
from kvplug_vllm.segments.probe import Probe
from kvplug_vllm.segments.requests import Load, SegmentRequest
from kvplug_vllm.segments.rows import RowBudget
from kvplug_vllm.segments.support import Settings

log = logging.getLogger("kvplug")

# The most requests that hold segments at once, so that a burst does not hold the whole pool.
_MAX_HOLDING = 8
# Each segment costs a lookup on the scheduler's thread.
_MAX_SEGMENTS = 1024


def given_segments(request: Request) -> Any:
    """Returns the ranges in the request's parameters, unchecked, or None if it gave none."""
    options = request.params.get("kvplug")
    return options.get("segments") if isinstance(options, dict) else None


def reply(approximate_tokens: int, not_used: str | None) -> dict[str, Any]:
    return {"approximate_tokens": approximate_tokens} | ({"segments_not_used": not_used} if not_used else {})


class SegmentScheduler:
    """Follows the requests that ask for segments. If this engine cannot use segments, `layout` is the reason why."""

    def __init__(
        self,
        half: SchedulerHalf,
        engine: Engine,
        pool: BlockPool,
        settings: Settings,
        layout: TokenLayout | str,
        hold_seconds: Callable[[], float],
        can_fail_requests: bool,
    ) -> None:
        self._can_fail_requests = can_fail_requests
        self._half, self._pool, self._settings, self._hold_seconds = half, pool, settings, hold_seconds
        self._group, self._ranks = engine.groups[0], half.model.rank.world_size
        self._unusable = layout if isinstance(layout, str) else None
        self._store = None if isinstance(layout, str) else SegmentStore(half.model, *layout)
        self._probe = Probe(pool, settings, self._group.block_size, self._ranks)
        self._asking: dict[str, SegmentRequest] = {}
        self._holding: dict[str, SegmentRequest] = {}
        self._loads: dict[str, Load] = {}  # the loads of parked requests, including aborted ones
        self._load_of_piece: dict[int, Load | None] = {}  # None for a save
        self._reported_ends: dict[int, list[int]] = defaultdict(list)
        self._ids, self._plan = itertools.count(), SegmentPlan()
        self._logged: set[str] = set()
        self._wrong_requests = 0
        self.invalid: dict[str, str] = {}
        """Maps a request with bad ranges to an error message. The scheduler class fails those requests."""

    @property
    def has_work(self) -> bool:
        return bool(self._load_of_piece) or self._probe.is_with_workers

    def has_segments(self, request_id: str) -> bool:
        return request_id in self._asking

    def begin(self, request: Request) -> None:
        given, marker = given_segments(request), self._settings.marker
        if given is not None:
            try:
                segments = checked_segments(given, request.tokens)
            except kvplug.InputError as error:
                asking = self._asking[request.id] = SegmentRequest(request, [])
                asking.not_used = f"kv_transfer_params.kvplug.segments: {error}"
                self._wrong_requests += 1
                if self._wrong_requests.bit_count() == 1:  # `LLM.generate` does not pass the message on
                    log.warning("request %s (%d such so far): %s", request.id, self._wrong_requests, asking.not_used)
                if self._can_fail_requests:
                    self.invalid[request.id] = asking.not_used
                return
        elif marker is None or not (segments := marked_segments(request.tokens_from(0), marker)):
            return
        useful = [segment for segment in segments if len(segment) > self._settings.recomputed]
        longest = sorted(heapq.nlargest(_MAX_SEGMENTS, useful, key=len), key=lambda segment: segment.start)
        self._asking[request.id] = SegmentRequest(request, longest)

    def match(self, request_id: str, computed: int, exact_tokens: int) -> int | None:
        """Returns how many tokens the exact hit, the gaps and the segments cover together, or None if not known yet."""
        if request_id in self.invalid:
            return None
        asking, known = self._asking[request_id], self._half.tracked(request_id)
        asking.offer, prefix = None, computed + exact_tokens
        if reason := asking.not_used or self._why_not(asking):
            self._compute_exactly(asking, reason)
            return exact_tokens
        if not (asking.segments and known and self._store):
            return exact_tokens
        if not self._probe.is_over or (request_id not in self._holding and len(self._holding) >= _MAX_HOLDING):
            return None
        is_current = request_id in self._holding and known is asking.known
        if not is_current or (asking.answer_seconds() or 0) > self._hold_seconds() / 2:
            self._holding[request_id] = asking
            asking.look_up(self._store, known, prefix)
        if asking.answer_seconds() is None:
            return None
        asking.offer = asking.plan(computed, prefix, self._settings.recomputed)
        return asking.offer.end - computed

    def claim(self, request_id: str, table: Table, tokens: int) -> int:
        """Queues the loads of the request's segments. Returns how many of the `tokens` belong to the exact hit."""
        asking = self._asking[request_id]
        load, asking.offer = asking.offer, None
        if not (load and load.pieces and tokens):
            self._release(request_id)
            return tokens
        load.blocks = [block for block in table[self._group.name] if block is not None]
        copies = [self._copy(piece, load.blocks, load) for piece in load.pieces]
        load.pieces, self._loads[request_id] = [copy.piece for copy in copies], load
        self._plan.loads += copies
        return load.prefix - load.computed

    def plan(self, scheduled: Scheduled) -> SegmentPlan | None:
        for request_id in self._asking.keys() & scheduled.tokens.keys() if self._asking else ():
            asking = self._asking[request_id]
            pieces = asking.take_saves(asking.request.computed + scheduled.tokens[request_id])
            if pieces and asking.known is self._half.tracked(request_id):
                blocks = [block for block in scheduled.table(request_id)[self._group.name] if block is not None]
                for piece in pieces:
                    self._plan.saves.append(copy := self._copy(piece, blocks, None))
                    self._pool.keep(("segment", copy.piece.id), copy.blocks)
        if not (self._plan.loads or self._plan.saves or self._plan.check):
            return None
        plan, self._plan = self._plan, SegmentPlan()
        return plan

    def update(self, results: Results) -> None:
        if results.checks:
            self._probe.update(results.checks)
        for piece_id, end in results.pieces:
            self._reported_ends[piece_id].append(end)
            if len(self._reported_ends[piece_id]) == self._ranks:
                ends = self._reported_ends.pop(piece_id)
                if load := self._load_of_piece.pop(piece_id):
                    load.ends[piece_id] = min(ends)
                else:
                    self._pool.release(("segment", piece_id))

    def finish(self, request_id: str) -> dict[str, Any]:
        """Returns what the request's reply says about its segments."""
        if (asking := self._asking.pop(request_id, None)) is None:
            return {}
        self._release(request_id)
        self.invalid.pop(request_id, None)
        return reply(asking.approximate_tokens, asking.not_used)

    # For the scheduler class

    @property
    def is_active(self) -> bool:
        return bool(self._asking or self._loads or self._probe.has_begun)

    def take_exact_loads(self, ended: set[str], failed: set[str]) -> None:
        """Records the exact loads that have ended, and removes from both sets the requests that must stay parked."""
        for request_id in self._loads.keys() & (ended | failed):
            self._loads[request_id].prefix_is_over |= request_id in ended
            self._loads[request_id].prefix_failed |= request_id in failed
            ended.discard(request_id)
            failed.discard(request_id)

    def take_rows(self, budget: RowBudget) -> set[str]:
        """Adds gaps to the step that vLLM is about to schedule.

        Returns the parked requests that then have no gap left.
        """
        is_wanted = not self._probe.is_over and any(
            each.segments and not each.not_used for each in self._asking.values()
        )
        if self._store and (is_wanted or self._probe.has_begun):
            self._plan.check = self._probe.take_rows(budget)
        ready = set()
        for request_id, load in list(self._loads.items()):
            if not load.copies_are_over:
                continue
            if asking := self._asking.get(request_id):
                if load.rows is None:
                    load.rows = self._accept(asking, load)
                budget.take(load.rows)
            if not (asking and load.rows):
                ready.add(request_id)
                del self._loads[request_id]
        return ready

    def _accept(self, asking: SegmentRequest, load: Load) -> deque[Row]:
        """Counts a load whose copies are all over, and returns the rows that compute its gaps."""
        request, loaded = asking.request, load.approximate()
        self._release(request.id)
        if loaded:
            _keep_out_of_exact_caches(self._half, request, loaded[0].start)
        tokens = sum(map(len, loaded))
        asking.approximate_tokens = max(asking.approximate_tokens, tokens)
        request.count_as_cached(own=load.computed, external=load.exact_end - load.computed + tokens)
        self._half.count_segments(request.id, load.approximate_by_tier())
        self._half.count(failed_loads=any(load.ends[piece.id] < piece.end for piece in load.pieces))
        prompt = list(request.tokens_from(0)[: load.end + 1])
        return deque(Row(prompt, load.blocks, gap.start, gap.stop, request.id) for gap in load.gaps())

    def _why_not(self, asking: SegmentRequest) -> str | None:
        request = asking.request
        if reason := self._unusable or self._probe.failure:
            return reason
        if request.adapter or request.has_more_than_text:
            return "segments do not work with a LoRA adapter, media or embeddings"
        if not request.may_load:
            return "vLLM computes the whole prompt of a request like this, such as one with prompt_logprobs"
        return None if self._half.tracked(request.id) else "the request is not cached"

    def _compute_exactly(self, asking: SegmentRequest, reason: str) -> None:
        self._release(asking.request.id)
        if not asking.not_used and reason not in self._logged:
            self._logged.add(reason)
            log.warning("segments are computed exactly: %s", reason)
        asking.not_used = reason

    def _copy(self, piece: Piece, blocks: Sequence[int], load: Load | None) -> Copy:
        piece, size = piece._replace(id=next(self._ids)), self._group.block_size
        self._load_of_piece[piece.id] = load
        return Copy(piece, list(blocks[piece.start // size : -(-piece.end // size)]))

    def _release(self, request_id: str) -> None:
        if asking := self._holding.pop(request_id, None):
            asking.release()


def _keep_out_of_exact_caches(half: SchedulerHalf, request: Request, first_approximate: int) -> None:
    """Keeps the KV from `first_approximate` on out of both caches, since it all depends on approximate KV."""
    request.end_hashes(first_approximate)
    if known := half.tracked(request.id):
        known.exact_tokens = min(known.exact_tokens, first_approximate)
