"""With `tails` on, a hit reaches as far as one in vLLM's own cache."""

import operator
import random
import signal
import threading
import time

import pytest
from vllm.v1.request import RequestStatus
from vllm_process import Offline, arguments, prompt, transfer
from vllm_standin import continuation

from kvplug.client import transfers
from kvplug.testing import assert_idle

TAILS = {"tails": True}
MODES = {
    "plain": {},
    "overlap": {"overlap": True, "gpu": True},
    "window": {"window": 300},
    "short window": {"window": 64},
    "drafts": {"drafts": True},
    "window-drafts-overlap": {"window": 300, "drafts": True, "overlap": True, "gpu": True},
}
ci = pytest.mark.ci


def own_hit(engine, tokens):
    request = engine.add(tokens, 1, params={"kvplug": {"load": False, "save": False}})
    engine.run()
    return engine.cached[request.request_id]


@ci
@pytest.mark.parametrize("mode", MODES)
def test_each_turn_hits_as_much_as_in_vllms_own_cache(standin, cache, mode):
    engine, chance, tokens = standin(TAILS, **MODES[mode]), random.Random(0), prompt(40)
    ours, theirs = [], [0]
    for turn in range(10):
        ours.append(engine.ask(tokens, count := chance.randrange(1, 150)))
        tokens = tokens + continuation(tokens, count) + prompt(chance.randrange(1, 150), seed=turn + 1)
        theirs.append(own_hit(engine, tokens))
    # Of a windowed model, vLLM's own cache keeps fewer places at which a hit can end.
    assert all(map(operator.ge if "window" in mode else operator.eq, ours, theirs)), (ours, theirs)
    assert sum(hit % 256 > 0 for hit in ours) > 5
    assert cache.status().counters.hit_tokens == engine.count("loaded_tokens") == sum(ours)
    assert (cache.status().counters.lookups, len(cache.status().models), engine.used_blocks) == (10, 1, 0)
    assert_idle(cache)


@ci
@pytest.mark.parametrize(("length", "expected"), [(300, 288), (512, 496), (17, 16), (16, 0)])
def test_a_prompt_hits_although_its_answer_filled_the_chunk(standin, length, expected):
    engine = standin(TAILS)
    assert [engine.ask(prompt(length), 300) for _ in range(2)] == [0, expected]


@ci
def test_a_tail_is_found_only_after_its_own_prefix_and_for_its_own_tenant(standin):
    engine, other = standin(TAILS), prompt(256, seed=1)
    engine.ask(prompt(400))
    engine.ask(other + prompt(1))
    assert engine.ask(other + prompt(400)[256:]) == 256
    assert engine.ask(prompt(400)[256:]) == 0
    assert engine.ask(prompt(330) + prompt(70, seed=2)) == 320
    assert [engine.ask(prompt(100), cache_salt=salt) for salt in "aba"] == [0, 0, 96]


@ci
def test_engines_with_and_without_tails_share_whole_chunks(standin, cache):
    with_tails, without = standin(TAILS), standin()
    assert [engine.ask(prompt(600)) for engine in (without, with_tails, without, with_tails)] == [0, 512, 512, 592]
    assert [model.differs for model in cache.status().models] == ["", ""]


@ci
@pytest.mark.parametrize("own", [100, 530])
def test_a_tail_continues_vllms_own_hit(standin, own):
    standin(TAILS, window=300).ask(prompt(700))
    engine = standin(TAILS, window=300)
    engine.ask(prompt(own), 1, params={"kvplug": {"load": False, "save": False}})
    request = engine.add(prompt(700))
    engine.run()
    assert (engine.cached[request.request_id], engine.count("loaded_tokens")) == (688, 688 - own // 16 * 16)


@ci
@pytest.mark.parametrize("chunk_tokens", [256, 16], ids=["the chunks'", "the tail's"])
def test_a_request_waits_for_both_loads_and_computes_if_one_fails(standin, cache, monkeypatch, chunk_tokens):
    engine, go, run = standin(TAILS), threading.Event(), transfers.Retrieve.run
    engine.ask(prompt(600))

    def fail_late(load):
        return (go.wait(), load.result({}))[1] if load._chunk_tokens == chunk_tokens else run(load)

    monkeypatch.setattr(transfers.Retrieve, "run", fail_late)
    assert engine.scheduler.reset_prefix_cache()
    request = engine.add(prompt(600))
    engine.run(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    for _ in range(50):
        engine.step()
    status = request.status
    go.set()
    engine.run()
    engine.check(request)
    assert status == RequestStatus.WAITING_FOR_REMOTE_KVS
    assert (engine.count("failed_loads"), engine.used_blocks) == (1, 0)
    assert_idle(cache)


@ci
@pytest.mark.parametrize("mode", ["plain", "short window", "window-drafts-overlap"])
def test_a_crowd_with_preemption_aborts_and_a_server_restart(standin, server, cache, copies, mode):
    engine = standin({**TAILS, "chunk_tokens": 64}, blocks=80 if "window" in mode else 50, **MODES[mode])
    chance, requests, aborted = random.Random(2), [], set()
    copies.before_store = copies.before_load = lambda: time.sleep(chance.random() * 0.002)
    for number in range(60):
        shared = prompt(chance.choice([40, 110, 190, 290]), seed=chance.randrange(3))
        requests.append(engine.add(shared + prompt(5, seed=100 + number), chance.randrange(1, 170)))
        for _ in range(chance.randrange(40)):
            if engine.scheduler.has_requests():
                engine.step()
        if chance.random() < 0.2 and not (victim := chance.choice(requests[-6:])).is_finished():
            engine.abort(victim)
            aborted.add(victim)
        if number == 25:
            server.stop(signal.SIGKILL)
            server.start()
    engine.run()
    for request in set(requests) - aborted:
        engine.check(request)
    assert aborted
    assert sum(request.num_preemptions for request in requests)
    assert engine.count("loaded_tokens")
    assert engine.used_blocks == 0
    assert_idle(cache)


@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("llama", {"tensor_parallel_size": 2}),
        # Without the interval, vLLM's own cache keeps this window only at the prompt's end.
        ("gemma3", {"pipeline_parallel_size": 2, "prefix_cache_retention_interval": 32}),
    ],
    ids=["tp2", "window-pp2"],
)
def test_a_fresh_engine_answers_as_after_a_hit_of_its_own(server, cache, model, more):
    settings = arguments(model, kv_transfer_config=transfer({**server.config, **TAILS}), block_size=32, **more)
    with Offline(settings) as engine:
        second_turn = prompt(1100) + engine.ask(prompt(1100), 120).tokens + prompt(20, seed=1)
        expected = engine.ask(second_turn, params={"kvplug": {"load": False, "save": False}})
    with Offline(settings) as engine:
        loaded = engine.ask(second_turn)
    assert loaded.cached == expected.cached == 1216
    assert loaded.equals(expected)
    assert_idle(cache)
