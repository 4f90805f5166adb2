"""The connector's scheduler. It runs on rank 0, and decides for all ranks.

When blocks can be saved depends on the cache manager. V1 never moves a running request's blocks, but may free them as
soon as the request finishes, whatever a connector asks. So they are saved in the step that fills them.

V2 may move or drop a running request's blocks without notice, but keeps those of a finished request. So workers collect
a request's saves, and start them when it finishes, if its blocks are still where they were planned.
"""

import logging
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

import kvplug
from kvplug import connector
from kvplug_trtllm import internals
from kvplug_trtllm.keys import has_unhashed_media, keys_of
from kvplug_trtllm.messages import Plan
from kvplug_trtllm.worker import Worker, worker_of

log = logging.getLogger("kvplug")

_LOOKUP_SECONDS = 0.05
_FORGET_SECONDS = 600.0


@dataclass
class _Tracked:
    looked_up: int
    """How many tokens the request had at its lookup."""
    offer: tuple[int, int]
    tokens: int = 0
    blocks: list[int] = field(default_factory=list)
    loaded: int = 0
    may_save: bool = True
    saves: bool = False
    """Whether workers have collected saves for the request."""
    seen_at: float = field(default_factory=time.monotonic)


class Scheduler(internals.SchedulerBase):
    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        self._requests: OrderedDict[int, _Tracked] = OrderedDict()  # least recently scheduled first
        self._dropped: list[int] = []
        self._refusals = 0

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        """Loads are synchronous. That leaves the least time in which the server could die after a hit was promised."""
        if self._worker.is_off:
            return 0, False
        number, tokens = request.request_id, request.get_tokens(0)
        self._drop(number)  # cache manager V2 replays a request under its old id
        try:
            keys = keys_of(self._worker.model, self._worker.engine, request, tokens)
        except kvplug.InputError as error:
            self._note_refusal(number, str(error))
            return 0, False
        # After a failed load nothing is loaded: a second try could fail too, and restart the request for ever.
        self._core.begin(number, keys, len(tokens), load=not getattr(request, "py_connector_load_failed", False))
        offered = self._core.match(number, num_computed_tokens) or 0
        self._requests[number] = _Tracked(len(tokens), (num_computed_tokens, offered))
        return offered, False

    def update_state_after_alloc(self, request: Any, block_ids: list[int]) -> None:
        if known := self._requests.get(request.request_id):
            (start, offered), known.offer = known.offer, (0, 0)
            # Cache manager V2 takes only as much of an offer as it has blocks for.
            engine = self._worker.engine
            room = len(block_ids) * engine.block_size
            known.loaded = min(offered, max(room - start, 0))
            self._core.claim(request.request_id, block_ids, known.loaded)
            known.may_save = not has_unhashed_media(request)
            if not (engine.has_manager_v2 or known.looked_up <= room <= known.looked_up + engine.block_size):
                self._note_refusal(request.request_id, f"its blocks cannot have {engine.block_size} tokens each")
                known.may_save = False

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        if self._worker.is_off:
            return Plan(connector.Step())
        now = time.monotonic()
        for entry in (*scheduler_output.new_requests, *scheduler_output.cached_requests):
            if known := self._requests.get(entry.request_id):
                known.seen_at = now
                self._requests.move_to_end(entry.request_id)
                self._advance(known, entry)
        while self._requests and now - next(iter(self._requests.values())).seen_at > _FORGET_SECONDS:
            self._drop(next(iter(self._requests)))
        step, dropped, self._dropped = self._core.step(), tuple(self._dropped), []
        # A load that fails restarts its request or ends the engine, so no save needs to remember its load.
        jobs = tuple(msgspec.structs.replace(job, after=None) for job in step.jobs)
        return Plan(connector.Step(jobs, step.cancelled), dropped)

    def request_finished(self, request: Any, cache_block_ids: list[int]) -> bool:
        known = self._requests.get(request.request_id)
        if known and known.saves and self._is_as_planned(known, request, list(cache_block_ids)):
            known.saves = False  # so that `_drop` does not discard the collected saves
            self._drop(request.request_id)
            return True
        self._drop(request.request_id)
        return False

    def request_reset(self, request: Any) -> None:
        """The request has lost its blocks, and will be looked up again. Only the newest releases say so."""
        self._drop(request.request_id)

    @cached_property
    def _worker(self) -> Worker:
        """The worker in this process.

        It is looked up late, since it gets its KV memory only after the scheduler is made.
        """
        worker = worker_of(self._llm_args)
        worker.on_loaded = lambda request, complete: self._core.loaded(request, complete=complete)
        return worker

    @cached_property
    def _core(self) -> connector.Scheduler:
        config = self._worker.cache.config
        seconds = config.lookup_seconds if "lookup_seconds" in config.given else _LOOKUP_SECONDS
        return connector.Scheduler(self._worker.model, wait_seconds=seconds, reports=False, forget_seconds=86400)

    def _advance(self, known: _Tracked, entry: Any) -> None:
        engine, generated = self._worker.engine, entry.new_tokens[max(known.looked_up - known.tokens, 0) :]
        known.tokens += len(entry.new_tokens)
        known.blocks += entry.new_block_ids
        if generated:
            self._core.extend(entry.request_id, generated)
        # By the time the request generates a token, every token that the engine has reported has its KV.
        computed = min(known.tokens, len(known.blocks) * engine.block_size)
        if not engine.has_manager_v2:
            # In the step that loads a hit, the engine's position does not include the loaded tokens.
            position, known.loaded = entry.computed_position + known.loaded, 0
            left = known.tokens - position
            scheduled = getattr(entry, "num_scheduled_tokens", 0 if engine.chunks_prefill and left > 1 else left)
            computed = min(computed, position + scheduled)
        if known.may_save and self._core.save(entry.request_id, known.blocks, computed):
            known.saves = engine.has_manager_v2

    def _is_as_planned(self, known: _Tracked, request: Any, blocks: list[int]) -> bool:
        if request.get_num_tokens(0) <= known.looked_up:
            return False
        if blocks[: len(known.blocks)] != known.blocks or -1 in blocks:
            self._note_refusal(request.request_id, "the engine moved or released some of its blocks")
            return False
        return True

    def _drop(self, request: int) -> None:
        if known := self._requests.pop(request, None):
            self._core.finish(request)
            if known.saves:
                self._dropped.append(request)

    def _note_refusal(self, request: int, reason: str) -> None:
        self._refusals += 1
        if self._refusals.bit_count() == 1:
            log.warning("request %s is not cached (%d so far): %s", request, self._refusals, reason)
