"""Takes the rounds of one workload."""

import os
import random
from collections import defaultdict
from collections.abc import Sequence

from .client import Client
from .engine import Engine
from .fleet import Fleet
from .results import Round, SideResult
from .sides import KVPlug, Limit, Side
from .workloads import CpuTime, Workload

# Only kvplug has a target for its CPU time, so the other sides get this share of its rounds.
_OTHERS_SHARE_OF_CPU_ROUNDS = 1 / 4


class Measurement:
    def __init__(self, fleet: Fleet, client: Client, workload: Workload) -> None:
        self._fleet, self._client, self._workload = fleet, client, workload
        self.results: dict[str, SideResult] = defaultdict(SideResult)

    def take(self, rounds: int) -> None:
        self._fleet.in_parallel(self._send_earlier_prompts, self._fleet.engines)
        if isinstance(self._workload, CpuTime):
            self._take_cpu_time(rounds)
        else:
            self._take_turns(rounds)
        self._fleet.in_parallel(self._repeat_first_prompt, self._fleet.engines)

    def _take_turns(self, rounds: int) -> None:
        """One side works at a time. Each round has another order, so a drift in speed favours no side."""
        for number in range(rounds):
            engines = self._fleet.engines
            if number >= 2 and self._workload.repeats_its_prompts:
                engines = [engine for engine in engines if engine.side.name != Side.name]
            random.Random(number).shuffle(engines)
            for engine in engines:
                with self._fleet.guard(engine):
                    self._empty_caches(engine)
                    (outcome,) = self._round([engine], number)
                    if isinstance(outcome, BaseException):
                        raise outcome
                    self.results[engine.side.name].rounds.append(outcome)

    def _take_cpu_time(self, rounds: int) -> None:
        """Each side works at the same time as the side with no connector, on the same core.

        The kernel switches between the two every few milliseconds, so a drift in the core's speed affects both alike.
        """
        baseline = next((engine for engine in self._fleet.engines if engine.side.name == Side.name), None)
        if not baseline:
            return
        all_cores, first_number = os.sched_getaffinity(0), 0
        for engine in self._fleet.engines:
            if engine is baseline or baseline not in self._fleet:
                continue
            count = rounds if engine.side.name == KVPlug.name else max(2, int(rounds * _OTHERS_SHARE_OF_CPU_ROUNDS))
            for each in baseline, engine:
                each.processes.run_on({max(all_cores)})
            with self._fleet.guard(engine):
                self._take_pairs(baseline, engine, range(first_number, first_number + count))
            for each in baseline, engine:
                each.processes.run_on(all_cores)
            first_number += count  # the baseline too must never see a prompt twice

    def _take_pairs(self, baseline: Engine, engine: Engine, numbers: range) -> None:
        # Each round's count begins where the last one's ended, so work that a connector puts off is counted too.
        before = engine.processes.cpu_seconds(), baseline.processes.cpu_seconds()
        for number in numbers:
            pair = [engine, baseline] if number % 2 else [baseline, engine]
            outcomes = dict(zip(pair, self._round(pair, number), strict=True))
            ours, theirs = outcomes[engine], outcomes[baseline]
            if isinstance(theirs, BaseException):
                self._fleet.fail(baseline, theirs)
                return
            if isinstance(ours, BaseException):
                raise ours
            after = engine.processes.cpu_seconds(), baseline.processes.cpu_seconds()
            ours.cpu_seconds, ours.baseline_cpu_seconds = after[0] - before[0], after[1] - before[1]
            ours.baseline_answers = theirs.answers
            self.results[engine.side.name].rounds.append(ours)
            before = after

    def _round(self, engines: Sequence[Engine], number: int) -> list[Round | BaseException]:
        before = [(each.tokens(), each.failed_loads(), each.processes.bytes_read_from_disk()) for each in engines]
        outcomes = self._client.run(engines, self._workload, self._workload.prompts(number))
        for engine, outcome, (tokens, failed_loads, bytes_read) in zip(engines, outcomes, before, strict=True):
            if isinstance(outcome, Round):
                engine.processes.wait_until_idle()
                outcome.tokens = engine.tokens() - tokens
                outcome.failed_loads = engine.failed_loads() - failed_loads
                outcome.bytes_read_from_disk = engine.processes.bytes_read_from_disk() - bytes_read
        return outcomes

    def _empty_caches(self, engine: Engine) -> None:
        if self._workload.empties_own_cache and engine.side.name != Limit.name:
            engine.empty_own_cache()
        engine.keep_on_disk_only()

    def _send_earlier_prompts(self, engine: Engine) -> None:
        result, workload = self.results[engine.side.name], self._workload
        result.version = engine.version()
        for prompt in workload.earlier_prompts():
            answer = engine.ask(prompt, workload.answer_tokens, workload.extra_body(engine.side))
            result.cold_answer = result.cold_answer or answer
        engine.processes.wait_until_idle()

    def _repeat_first_prompt(self, engine: Engine) -> None:
        """Wrong KV can leave a short answer's words as they were. Its log-probabilities show it."""
        result, workload = self.results[engine.side.name], self._workload
        if result.cold_answer and engine.side.name != Side.name:
            self._empty_caches(engine)
            before = engine.tokens()
            result.repeated_answer = engine.ask(workload.earlier_prompts()[0], workload.answer_tokens)
            engine.processes.wait_until_idle()
            result.repeated_tokens = engine.tokens() - before
