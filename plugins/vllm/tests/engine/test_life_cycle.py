"""vLLM's real scheduler, with a stand-in for its model."""

import random
import signal
import threading
import time

import pytest
import torch
from vllm.v1.request import RequestStatus
from vllm_process import prompt, transfer
from vllm_releases import only_from
from vllm_standin import StandIn, continuation

from kvplug.client.blocks import BlockTable
from kvplug.client.copiers import Copy
from kvplug.connector import Scheduler
from kvplug.testing import assert_idle, wait_until
from kvplug_vllm.releases import RELEASE

pytestmark = pytest.mark.ci

MODES = {
    "plain": {},
    "overlap": {"overlap": True, "gpu": True},
    "drafts": {"drafts": True},
    "drafts-overlap": {"drafts": True, "overlap": True, "gpu": True},
    "window": {"window": 64},
    "window-drafts-overlap": {"window": 64, "drafts": True, "overlap": True, "gpu": True},
}


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "BHLNC", "LHBNC"])
def test_every_layout_is_restored_and_none_is_taken_for_another(standin, layout):
    assert standin(layout="LBHNC" if layout == "LBNHC" else "LBNHC").ask(prompt(600)) == 0
    assert standin(layout=layout).ask(prompt(600)) == 0
    assert standin(layout=layout, blocks=333).ask(prompt(600)) == 512


@pytest.mark.parametrize("settings", [{"dtype": torch.uint8}, {"kernel_block": 4}], ids=["fp8", "split blocks"])
def test_other_pages(standin, settings):
    assert [standin(**settings).ask(prompt(600)) for _ in range(2)] == [0, 512]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("generated", [214, 215, 230])
def test_the_next_turn_hits_on_generated_tokens(standin, cache, mode, generated):
    engine, first = standin(**MODES[mode]), prompt(299)
    assert engine.ask(first, generated) == 0
    assert engine.ask(first + continuation(first, generated) + prompt(30, seed=1)) == 512
    assert engine.used_blocks == 0
    assert_idle(cache)


def test_a_draft_models_kv_depends_on_the_token_after_the_chunk(standin):
    engine = standin(drafts=True)
    engine.ask(prompt(600))
    assert engine.ask([*prompt(512), 5, 6, 7]) == 256
    assert engine.ask([*prompt(513), 5, 6, 7]) == 512
    assert engine.ask([5, *prompt(600)[1:]]) == 0
    assert standin().ask(prompt(600)) == 0


def test_a_hit_continues_vllms_own(standin):
    standin(window=64).ask(prompt(900))
    engine = standin(window=64)
    engine.ask(prompt(100), params={"kvplug": {"load": False}})
    request = engine.add(prompt(900))
    engine.run()
    assert (engine.cached[request.request_id], engine.count("loaded_tokens")) == (896, 896 - 96)


def test_a_hybrid_hit_needs_every_group(standin, monkeypatch):
    engine, to_store = standin(window=64), BlockTable.to_store
    with monkeypatch.context() as patch:
        lost = lambda table, start, end: to_store(table, start, min(end, 320) if table._layout.window else end)  # noqa: E731
        patch.setattr(BlockTable, "to_store", lost)
        engine.ask(prompt(600))
    assert engine.ask(prompt(600)) == 320


@pytest.mark.parametrize("mode", ["plain", "window"])
def test_a_failed_load_is_computed_and_not_tried_again(standin, cache, monkeypatch, mode):
    engine = standin(**MODES[mode])
    engine.ask(prompt(600))
    with monkeypatch.context() as patch:
        patch.setattr(Copy, "run", lambda *_: 1 / 0)
        assert engine.ask(prompt(600)) == 0
    assert (engine.count("failed_loads"), engine.count("errors"), engine.used_blocks) == (1, 1, 0)
    assert engine.ask(prompt(600)) >= 512
    assert_idle(cache)


def test_blocks_that_are_being_saved_are_not_handed_out(standin, copies):
    engine, go = standin(blocks=60), threading.Event()
    copies.before_store = go.wait
    first = engine.add(prompt(600))
    engine.run(first.is_finished)
    second = engine.add(prompt(600, seed=1))
    for _ in range(50):
        engine.step()
    go.set()
    assert not second.num_computed_tokens
    engine.run()
    assert engine.ask(prompt(600)) == 512


def test_a_request_is_aborted_in_every_state(standin, cache, copies):
    engine = standin()
    engine.ask(prompt(600))
    copies.before_load = copies.before_store = lambda: time.sleep(0.005)
    states = [RequestStatus.WAITING, RequestStatus.WAITING_FOR_REMOTE_KVS, RequestStatus.RUNNING]
    for seed, state in enumerate(states):
        assert engine.scheduler.reset_prefix_cache()
        request = engine.add(prompt(600) + prompt(600, seed))
        engine.run(lambda: request.status == state)  # noqa: B023
        assert request.status == state
        engine.abort(request)
        engine.run()
        assert engine.used_blocks == 0
        assert_idle(cache)
        assert engine.ask(prompt(600) + prompt(600, seed)) >= 512


@pytest.mark.parametrize("mode", MODES)
def test_a_crowd_with_preemption_aborts_and_a_server_restart(standin, server, cache, copies, mode):
    # Before 0.34, vLLM's own cache can give a draft model a block whose last slot was computed for another next token.
    own_cache = {"enable_prefix_caching": RELEASE >= 34 or "drafts" not in mode}
    engine = standin({"chunk_tokens": 64}, blocks=70 if "window" in mode else 50, **own_cache, **MODES[mode])
    chance = random.Random(1)
    copies.before_store = lambda: time.sleep(chance.random() * 0.004)
    requests, aborted = [], set()
    for number in range(60):
        shared = prompt(chance.randrange(70, 300), seed=chance.randrange(4))
        requests.append(engine.add(shared + prompt(20, seed=100 + number), chance.randrange(1, 170)))
        for _ in range(chance.randrange(40)):
            if engine.scheduler.has_requests():
                engine.step()
        if chance.random() < 0.2 and (unfinished := [each for each in requests if not each.is_finished()]):
            engine.abort(victim := chance.choice(unfinished))
            aborted.add(victim)
        if number == 25:
            server.stop(signal.SIGKILL)
        if number == 28:
            server.start()
    engine.run()
    for request in set(requests) - aborted:
        engine.check(request)
    assert aborted
    assert sum(request.num_preemptions for request in requests)
    assert engine.count("loaded_tokens")
    assert engine.used_blocks == 0
    wait_until(lambda: engine.ask(prompt(300)))
    assert_idle(cache)


def test_a_reset_moves_only_that_engine_to_new_keys(standin):
    engine, twin, other = standin(), standin(), standin()
    engine.ask(prompt(600))
    for each in engine, twin:
        assert each.scheduler.reset_prefix_cache(reset_connector=True)
        assert [each.ask(prompt(600)), each.ask(prompt(600))] == [0, 512]
    assert other.ask(prompt(600)) == 512


def test_a_reset_reaches_requests_that_are_waiting_or_running(standin):
    standin().ask(prompt(600))
    engine = standin()
    running = engine.add(prompt(200, seed=1), 400)
    engine.run(lambda: running.num_output_tokens)
    waiting = engine.add(prompt(600))
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.run()
    assert engine.cached[waiting.request_id] == 0
    # vLLM refused to empty its own cache, so nothing was saved until it has.
    assert [engine.ask(prompt(600)) for _ in range(2)] == [0, 512]
    # Its KV came from the weights before the reset and after.
    assert engine.ask(list(running.all_token_ids)) == standin().ask(list(running.all_token_ids)) == 0


def test_a_reset_that_preempts_lets_the_request_load_its_own_kv(standin, cache):
    engine = standin()
    request = engine.add(prompt(500), 100)
    engine.run(lambda: request.num_output_tokens > 50 and not engine.scheduler.connector.has_pending_push_work())
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    engine.run()
    engine.check(request)
    assert engine.cached[request.request_id] == 512


@only_from(33, "a connector is not told of sleep")
@pytest.mark.parametrize("sleeps", [False, True])
@pytest.mark.parametrize("gpu", [False, True])
def test_sleep_waits_for_saves_and_drops_those_not_begun(standin, copies, sleeps, gpu):
    engine, first = standin(drafts=True, gpu=gpu), prompt(299)
    copies.before_store = lambda: time.sleep(0.3)
    request = engine.add(first, 214)  # its last token completes the second chunk's key
    engine.run(request.is_finished)
    assert engine.used_blocks
    assert engine.scheduler.reset_prefix_cache()
    if sleeps:
        engine.worker.unregister_kv_caches()
        for tensor in engine.tensors.values():
            tensor.zero_()
        engine.worker.restore_kv_caches()
    engine.run()
    assert engine.ask([*request.all_token_ids, 1]) == (256 if sleeps else 512)


@only_from(33, "a connector is not told of sleep")
def test_a_save_that_waits_for_the_next_step_is_made_before_sleep(standin):
    engine = standin(gpu=True)
    request = engine.add(prompt(257), 1)
    engine.run(lambda: request.num_computed_tokens)  # its first 256 tokens
    engine.abort(request)
    engine.worker.unregister_kv_caches()
    for tensor in engine.tensors.values():
        tensor.zero_()
    engine.run()
    assert engine.ask(prompt(257)) == 256


@pytest.mark.parametrize(
    ("gpu", "own_process", "delayed"), [(True, "1", True), (True, "0", False), (False, "1", False)]
)
def test_on_a_gpu_saves_start_with_the_next_step(standin, cache, monkeypatch, gpu, own_process, delayed):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", own_process)
    engine = standin(gpu=gpu)
    request = engine.add(prompt(256), 1)
    engine.run(request.is_finished)
    engine.worker._cache.flush()
    assert cache.status().tiers[0].chunks == (0 if delayed else 1)
    engine.run()  # the request has ended, but the engine keeps stepping
    assert (cache.status().tiers[0].chunks, engine.used_blocks) == (1, 0)


def test_a_load_runs_once_and_beside_the_forward_pass(standin, copies):
    engine, loads, seen = standin(gpu=True), [], []
    engine.ask(prompt(300))
    copies.before_load = lambda: loads.append("load")

    def in_forward(plan):
        engine.worker._cache.flush()
        if plan.step.loads:
            seen.append(len(loads))

    engine.in_forward = in_forward
    assert (engine.ask(prompt(300)), len(loads), seen) == (256, 1, [1])


@only_from(35, "two children with a handshake are refused")
def test_inside_multiconnector_the_first_that_has_a_prefix_loads_it(server, cache, closing):
    children = [transfer({**server.config, "revision": name}) for name in ("a", "b")]
    both = transfer({"connectors": children}, kv_connector="MultiConnector")
    closing(StandIn(children[1])).ask(prompt(600))
    assert closing(StandIn(both)).ask(prompt(600)) == 512
    assert closing(StandIn(children[0])).ask(prompt(600)) == 512
    assert closing(StandIn(both)).ask(prompt(600)) == 512
    assert_idle(cache)


def test_nothing_is_saved_until_another_connectors_load_is_known_to_have_worked(standin, monkeypatch):
    """vLLM hears of a failed synchronous load only after the forward pass, whose KV then rests on junk."""
    engine, generated_at_saves, save = standin(), [], Scheduler.save
    build = engine.scheduler.connector.build_connector_meta

    def build_with_a_load(output):
        output.has_sync_kv_loads = True
        return build(output)

    def noted_save(*arguments):
        generated_at_saves.append(request.num_output_tokens)
        return save(*arguments)

    monkeypatch.setattr(engine.scheduler.connector, "build_connector_meta", build_with_a_load)
    monkeypatch.setattr(Scheduler, "save", noted_save)
    request = engine.add(prompt(600), 4)
    engine.run()
    assert min(generated_at_saves) > 0
    assert engine.ask(prompt(600)) == 512


def test_roles(standin):
    consumer, producer = (standin(connector={"kv_role": role}) for role in ("kv_consumer", "kv_producer"))
    assert [engine.ask(prompt(600)) for engine in (consumer, producer, producer, consumer)] == [0, 0, 0, 512]
