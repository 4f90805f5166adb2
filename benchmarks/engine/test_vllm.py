"""`make bench-engines`: real vLLM with kvplug and without, in alternate rounds."""

import time
from collections import defaultdict
from statistics import fmean, median

import pytest
from targets import check
from vllm_process import SMOL, Offline, generate, prompt, transfer
from vllm_standin import StandIn

SETTINGS = {"model": SMOL, "dtype": "float32", "max_model_len": 4096, "enforce_eager": True, "max_num_seqs": 16}


def timed(llm, prompts, tokens):
    began = time.perf_counter()
    answers = generate(llm, prompts, tokens)
    return time.perf_counter() - began, sum(answer.cached for answer in answers)


@pytest.fixture(scope="module")
def engines():
    settings = {**SETTINGS, "kv_cache_memory_bytes": 1 << 29}
    with Offline(settings) as plain, Offline({**settings, "kv_transfer_config": transfer()}) as plugged:
        yield plain, plugged


def test_first_token(engines):
    plain, plugged = engines
    cold, _ = plain.call(timed, [prompt(2060)], 1)
    plugged.call(timed, [prompt(2060)], 1)
    own, ours = [], []
    for _ in range(25):
        own.append(plain.call(timed, [prompt(2060)], 1))
        plugged.forget()
        ours.append(plugged.call(timed, [prompt(2060)], 1))
    assert {cached for _, cached in own + ours} == {2048}
    own, ours = (median(seconds for seconds, _ in rounds) for rounds in (own, ours))
    print(f"\n{ours * 1e3:.0f} ms, {own * 1e3:.0f} ms after vLLM's own hit, and {cold:.1f} s cold")
    check("time against vLLM's own hit", ours / own, at_most=1.1)


def test_throughput_with_nothing_to_reuse(engines):
    ratios = []
    for number in range(21):
        prompts = [prompt(260, seed=1 + 2 * number + each) for each in range(2)]
        order = engines[:: 1 if number % 2 else -1]
        results = {engine: engine.call(timed, prompts, 8) for engine in order}
        assert not any(cached for _, cached in results.values())
        ratios.append(results[engines[0]][0] / results[engines[1]][0])
    print(f"\nThe rounds range from {min(ratios):.3f}x to {max(ratios):.3f}x")
    check("throughput against no connector", median(ratios), at_least=0.97)


def test_hooks_with_256_requests_decoding():
    spent = defaultdict(list)

    def clock(owner, name, label):
        method = getattr(owner, name)

        def clocked(*args):
            began = time.perf_counter()
            result = method(*args)
            spent[label].append(time.perf_counter() - began)
            return result

        setattr(owner, name, clocked)

    settings = {"blocks": 20_000, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
    with StandIn(None, **settings) as plain, StandIn(transfer(), **settings) as plugged:
        for engine in plain, plugged:
            # One request fills a chunk in every step.
            requests = [engine.add(prompt(512 + number, seed=number), 400) for number in range(256)]
            engine.run(lambda: all(request.num_output_tokens for request in requests))  # noqa: B023
        clock(plain.scheduler, "schedule", "own")
        clock(plugged, "run_hooks", "worker")
        for name in (
            "build_connector_meta",
            "update_connector_output",
            "has_pending_push_work",
            "get_kv_connector_stats",
        ):
            clock(plugged.scheduler.connector, name, "scheduler")
        steps = 300
        for _ in range(steps):
            plain.step()
            plugged.step()
        assert len(plugged.scheduler.running) == 256
    own, scheduler, worker = fmean(spent["own"]), sum(spent["scheduler"]) / steps, fmean(spent["worker"])
    print(f"\nscheduler {scheduler * 1e6:.0f} µs, worker {worker * 1e6:.0f} µs, schedule() {own * 1e6:.0f} µs")
    check("time against vLLM's own schedule()", (scheduler + worker) / own, at_most=0.5)
