"""The half of the adapter that runs in vLLM's scheduler."""

import logging
import secrets
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import kvplug
from kvplug.connector import Finished, Job, Scheduler, log_start, warn_if_not_shared
from kvplug_vllm.adapters import NAMING_SECONDS, LoraNames
from kvplug_vllm.events import Announcer
from kvplug_vllm.facts import Engine
from kvplug_vllm.internals import BlockEvents, BlockPool, Request, Scheduled, Table
from kvplug_vllm.keys import KeyRecipe, Options
from kvplug_vllm.messages import Hello, Plan, Results
from kvplug_vllm.pace import Pace
from kvplug_vllm.retaining import Retainer

log = logging.getLogger("kvplug")

FORGET_SECONDS = 86400  # vLLM reports the end of every request, so none needs forgetting
# Told to ask again, an idle vLLM takes an empty step and sleeps for 1 ms. The pool usually answers sooner than that.
_IDLE_WAIT_SECONDS = 0.002
_SET_APART = (
    "its connector was reset, so it uses keys of its own until it restarts; if the weights stay the same, reset, sleep "
    "and pause with reset_connector=False"
)


@dataclass(slots=True)
class Tracked:
    """What the adapter knows about one request that it caches."""

    request: Request
    recipe: KeyRecipe
    keyed: int
    """How many of the request's tokens have been added to its keys."""
    adapter: int | None
    loads: bool
    saves: bool
    next_save: int
    """The end of the next chunk. Until the request reaches it, there is nothing to save."""
    announcer: Announcer | None
    reports: bool = False
    """Whether the request has asked for its reply to say what was loaded."""
    running: bool = False
    proven_after: int = 0
    """Saves wait until the request has more tokens than this, which shows that another connector's load worked."""
    exact_tokens: int = sys.maxsize
    """The position of the first approximate token, if segments were loaded. Nothing from there on is saved."""


class SchedulerHalf:
    def __init__(
        self, engine: Engine, cache: kvplug.Cache, pool: BlockPool, events: BlockEvents | None, hellos: Sequence[Hello]
    ) -> None:
        first = self._first = _first_on_this_host(hellos, cache)
        self._servers = {hello.rank: hello.server for hello in hellos}
        self._engine, self._cache, self._pool = engine, cache, pool
        self.model = first.identity.register(cache, first.layouts, first.rank, engine.served_name)
        if engine.is_first_replica:
            local_ranks = sum(hello.server == first.server for hello in hellos)
            log_start(cache, [self.model], first.identity.revision, local_ranks=local_ranks)
        warn_if_not_shared(cache, first.identity.name, first.identity.revision)
        self.pace = Pace(engine)
        self._scheduler = Scheduler(
            self.model,
            forget_seconds=FORGET_SECONDS,
            busy_seconds=self.pace.busy_seconds,
            windows_at_prompt_end={each.name: each.window or 1 for each in engine.groups if each.is_at_prompt_end},
            servers=self._servers,
        )
        self._announcer = Announcer(self.model, events, loads=engine.loads) if events else None
        self._announced_resets = 0
        self._retainer = Retainer(self._scheduler)
        self._chunk = self.model.chunk_tokens
        self._requests: dict[str, Tracked] = {}
        self._refusals: dict[str, str] = {}
        self._tags: dict[str, str] = {}
        self._lora_names = LoraNames()
        # Requests that wait for their LoRA's name, each with the future of that name and a deadline.
        self._unnamed: dict[str, tuple[Request, Future[str], float]] = {}
        self._stale_at: int | None = None
        """While vLLM's count of resets equals this, its own cache may have KV of earlier weights."""
        self._earlier_saves: list[int] = []
        self._counts: Counter[str] = Counter()
        self._counted_errors = self._refused = 0

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_jobs or bool(self._announcer and self._announcer.is_busy)

    @property
    def spans_hosts(self) -> bool:
        return self._scheduler.spans_hosts

    @property
    def hits_are_pooled(self) -> bool:
        return self._scheduler.hits_are_pooled

    def tracked(self, request_id: str) -> Tracked | None:
        return self._requests.get(request_id)

    def count(self, **counts: int) -> None:
        self._counts.update(counts)

    def count_segments(self, request_id: str, tokens_by_tier: Mapping[str, int]) -> None:
        tokens = sum(tokens_by_tier.values())
        self.count(loaded_tokens=tokens, approximate_tokens=tokens)
        self._scheduler.count_load(request_id, tokens_by_tier)

    def report(self, request_id: str) -> dict[str, Any]:
        """Returns what the reply should say about the request's loads, if the request asked.

        Call it before `finish`.
        """
        if not ((known := self._requests.get(request_id)) and known.reports):
            return {}
        by_tier = self._loaded_by_tier(request_id)
        return {"loaded_tokens": by_tier.total(), "loaded_tokens_by_tier": dict(by_tier)}

    def _loaded_by_tier(self, request_id: str) -> Counter[str]:
        return Counter(self._scheduler.loaded_by_tier(request_id))

    def begin(self, request: Request) -> None:
        self.pace.arrive(request)
        if hints := request.hints:
            self._retainer.arrive(request.id, request.salt, hints)
        if request.adapter:
            name = self._lora_names.name(request.adapter, self._pool.resets)
            self._unnamed[request.id] = request, name, time.monotonic() + NAMING_SECONDS
            self._look_up_named_requests()
        else:
            self._look_up(request, self._tags)

    def _look_up_named_requests(self) -> None:
        """Starts the lookups of requests whose LoRA has been named. Names come in the order of asking."""
        while self._unnamed:
            request, name, deadline = next(iter(self._unnamed.values()))
            if not name.done() and time.monotonic() < deadline:
                return
            del self._unnamed[request.id]
            error = name.exception() if name.done() else TimeoutError(f"no answer within {NAMING_SECONDS} s")
            if error is None:
                self._look_up(request, {**self._tags, "lora": name.result()})
                continue
            # Running requests with this LoRA may get the new weights too.
            adapter = request.adapter
            self._drop(known for known in self._requests.values() if adapter and known.adapter == adapter.id)
            is_ours = isinstance(error, kvplug.InputError)
            self._refuse(request, error if is_ours else kvplug.InputError(f"cannot read its LoRA's files: {error}"))

    def _look_up(self, request: Request, tags: Mapping[str, str]) -> None:
        adapter = request.adapter
        try:
            prompt = request.prompt(self._engine)
            options, recipe = Options.of(prompt), KeyRecipe.of(prompt, tags, self._engine.lookahead)
            keys = recipe.keys(self.model, prompt.tokens)
        except kvplug.InputError as error:
            return self._refuse(request, error)
        loads, saves = self._engine.loads and options.load and request.may_load, self._engine.saves and options.save
        saves = saves and self._pool.resets != self._stale_at
        # A MultiConnector would wait for our lookup even though NIXL has the whole prompt.
        loads = loads and not request.is_prefilled_elsewhere
        # vLLM's hashes leave tags out, so a router would offer this KV to requests with other tags.
        if announcer := None if options.tags else self._announcer:
            announcer.learn(request, keys.digests, saves=saves)
        computed = self._pool.cached_tokens(request) if loads else 0
        self._scheduler.begin(request.id, keys, request.tokens, load=loads, save=saves, computed=computed)
        known = Tracked(request, recipe, request.tokens, adapter and adapter.id, loads, saves, self._chunk, announcer)
        known.reports = options.report
        if options.retain_seconds is not None:
            self._retainer.ask(request.id, keys, options.retain_seconds)
        return self._track(known, computed)

    def _track(self, known: Tracked, computed: int) -> None:
        self._requests[known.request.id] = known

    def may_load(self, request_id: str) -> bool:
        known = self._requests.get(request_id)
        return request_id in self._unnamed or (known is not None and known.loads and known.request.tokens > self._chunk)

    def match(self, request_id: str, computed: int) -> int | None:
        self._look_up_named_requests()
        if request_id in self._unnamed:
            if not (request := self._unnamed[request_id][0]).is_prefilled_elsewhere:
                return None
            del self._unnamed[request_id]
            self._refuse(request, kvplug.InputError("its LoRA's files were still being read when its KV came"))
        if (known := self._requests.get(request_id)) and known.running:
            # A reset has preempted the request. vLLM reports that only after it has scheduled the request again.
            self._preempt(known)
        return self._match_in(self._scheduler, request_id, computed)

    def _match_in(self, scheduler: Scheduler, request_id: str, computed: int) -> int | None:
        if self.pace.requests == 1 and self._engine.steps_alone:
            scheduler.wait_for_lookup(request_id, _IDLE_WAIT_SECONDS)
        return scheduler.match(request_id, computed)

    def claim(self, request_id: str, table: Table, tokens: int) -> None:
        self._scheduler.claim(request_id, table, tokens)

    def plan(self, scheduled: Scheduled) -> Plan:
        requests = self._requests
        self._look_up_named_requests()
        self._record_prefills()
        for request_id in scheduled.preempted:
            self.pace.preempt(request_id)
            if (known := requests.get(request_id)) and known.running:
                self._preempt(known)
        for request_id in scheduled.admitted:
            self.pace.admit(request_id)
            if known := requests.get(request_id):
                known.running, known.proven_after = True, known.request.tokens if scheduled.has_sync_loads else 0
        if self._engine.has_state:
            for request_id in scheduled.with_states & requests.keys():
                known = requests[request_id]
                self._save(known, *scheduled.up_to_state(known.request))
        else:
            for request_id, count in scheduled.tokens.items():
                if (known := requests.get(request_id)) and known.request.computed + count >= known.next_save:
                    self._save(known, scheduled.table(request_id), known.request.computed + count)
        earlier, self._earlier_saves = tuple(self._earlier_saves), []
        return Plan(self._scheduler.step(), earlier)

    def update(self, results: Results) -> list[Finished]:
        self._counts["errors"] += results.errors
        finished = self._scheduler.update(results.report)
        for item in finished:
            job = item.job
            if self._announcer:
                self._announcer.linger()
            if not job.is_load:
                self._pool.release(job.id)
                self._counts["saved_tokens"] += item.end - job.start
            elif item.complete:
                self._counts["loaded_tokens"] += job.end - job.start
            elif job.request in self._requests:
                self._counts["failed_loads"] += 1
        self._retainer.jobs_finished(item.job.id for item in finished)
        return finished

    def finish(self, request_id: str, table: Table) -> str | None:
        """Ends a request. Returns the reason why it was not cached, or None."""
        self._record_prefills()
        self.pace.finish(request_id)
        self._unnamed.pop(request_id, None)
        if (known := self._requests.pop(request_id, None)) and known.running:
            request = known.request
            # With drafts or overlapping steps, the last tokens were not known when their KV was scheduled.
            last = (
                self._pool.up_to_last_state(request, table)
                if self._engine.has_state
                else (table, request.confirmed_tokens)
            )
            if job := self._save(known, *last):
                self._earlier_saves.append(job.id)
        keys = self._scheduler.keys(request_id)
        self._retainer.finish(request_id, keys, self._scheduler.finish(request_id))
        return self._refusals.pop(request_id, None)

    def reset(self) -> None:
        """Switches to keys that no engine has used, since the weights may have changed. Other engines keep their KV."""
        if not self._tags:
            log.warning("this engine no longer shares KV with others: %s", _SET_APART)
            # This registration only makes `kvplug status` show the reason. It ends with the cache.
            with suppress(kvplug.UnavailableError):
                first = self._first
                first.identity.register(self._cache, first.layouts, first.rank, self._engine.served_name, _SET_APART)
        self._tags = {"reset": secrets.token_hex(16)}
        self._stale_at = self._pool.resets if self._pool.refused_reset else None
        if self._announcer:
            self._announcer.set_apart()
        waiting = [known.request for known in self._requests.values() if not known.request.computed]
        waiting += [request for request, _, _ in self._unnamed.values()]
        self._drop(self._requests.values())
        for request in waiting:
            self.begin(request)

    def take_events(self) -> list[Any]:
        if self._announcer is None:
            return []
        if self._announced_resets != self._pool.resets:  # vLLM has told routers that everything is gone
            self._announced_resets = self._pool.resets
            self._announcer.repeat()
        return self._announcer.take()

    def publish_events_while_idle(self, publish: Callable[[list[Any]], None]) -> None:
        if self._announcer:
            self._announcer.publish_while_idle(publish)

    def take_counts(self) -> dict[str, int]:
        errors = sum(self._cache.faults.values())
        self._counts["errors"] += errors - self._counted_errors
        counts, self._counts, self._counted_errors = self._counts, Counter(), errors
        return {name: count for name, count in counts.items() if count}

    def _record_prefills(self) -> None:
        for tokens, seconds in self.pace.take_prefills():
            self._record_prefill(tokens, seconds)

    def _record_prefill(self, tokens: int, seconds: float) -> None:
        self._scheduler.record_prefill(tokens, seconds)

    def _save(self, known: Tracked, table: Table, computed: int) -> Job | None:
        request = known.request
        if request.tokens <= known.proven_after:
            return None
        computed = self._with_keys(known, computed)
        known.next_save = computed // self._chunk * self._chunk + self._chunk
        if job := self._scheduler.save(request.id, table, computed):
            self._pool.keep(job.id, blocks_of(job))
            if known.announcer:
                known.announcer.learn(request, job.digests, job.start // self._chunk)
        return job

    def _with_keys(self, known: Tracked, computed: int) -> int:
        """Extends the request's keys, and returns how many of the `computed` tokens may be saved.

        Drafts, and tokens that a step in flight has yet to sample, are not known yet and so have no keys.
        """
        return max(min(computed, self._extend(known) - self._engine.lookahead, known.exact_tokens), 0)

    def _extend(self, known: Tracked) -> int:
        if known.keyed < known.request.tokens:
            self._scheduler.extend(known.request.id, known.request.tokens_from(known.keyed))
            known.keyed = known.request.tokens
        return known.keyed

    def _preempt(self, known: Tracked) -> None:
        known.running, known.next_save = False, self._chunk
        self._scheduler.preempt(known.request.id, self._extend(known))

    def _drop(self, requests: Iterable[Tracked]) -> None:
        for known in list(requests):
            del self._requests[known.request.id]
            self._scheduler.finish(known.request.id)

    def _refuse(self, request: Request, error: BaseException) -> None:
        self._refusals[request.id] = str(error)
        self._counts["uncached_requests"] += 1
        self._refused += 1
        if self._refused.bit_count() == 1:
            log.warning("request %s is not cached (%d so far): %s", request.id, self._refused, error)


def blocks_of(job: Job) -> list[int]:
    return [block for ids in job.blocks.values() for block in ids if block is not None]


def _first_on_this_host(hellos: Sequence[Hello], cache: kvplug.Cache) -> Hello:
    """Picks the rank that the scheduler registers as. Raises ConfigError unless all ranks serve the same model."""
    first = min(hellos, key=lambda hello: (hello.server != cache.server_id, hello.rank.pp, hello.rank.tp))
    for hello in hellos:
        for name, value in vars(hello.identity).items():
            if value != (expected := getattr(first.identity, name)):
                advice = ". Give every host the same config, and set `model_name` if the model's path differs"
                raise kvplug.ConfigError(
                    f"vLLM's workers disagree on the model's {name}: {expected!r} and {value!r}"
                    + (advice if hello.server != first.server else "")
                )
    return first
