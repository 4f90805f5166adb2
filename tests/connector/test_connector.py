"""The scheduler's rules, in one process."""

import pickle
import time

import msgspec
import pytest

import kvplug
from kvplug.connector import Report, Scheduler, Step, Worker
from kvplug.testing import MockEngine, MockGroup, MockRequest, wait_until

REQUEST = MockRequest(range(41))
BLOCKS = list(range(11))


def begun(cache, stored=True, scheduler=(), request=(), **options):
    engine = MockEngine(cache, **options)
    if stored:
        engine.save(REQUEST)
    scheduler = Scheduler(engine.models[0], **dict(scheduler))
    scheduler.begin("r", engine.keys(REQUEST), 41, **dict(request))
    return engine, scheduler


def run(engine, step):
    reports = []
    for worker in map(Worker, engine.models):
        worker.start_loads(step)
        worker.start_saves(step)
        worker.wait()
        reports.append(Report.of(worker.poll()))
    return reports


def test_a_load_follows_the_engines_own_hit_and_finishes_when_all_ranks_have(cache):
    engine, scheduler = begun(cache, tp_size=2)
    assert [scheduler.match("r", computed) for computed in (0, 40, 13, 12, 12)] == [40, 0, 0, 28, 28]
    assert cache.status().counters.lookups == 1
    job = scheduler.claim("r", BLOCKS, 20)
    assert (cache.status().holds, cache.status().leases) == (0, 1)
    assert scheduler.claim("r", BLOCKS, 0) is scheduler.save("r", BLOCKS, 41) is None
    step = scheduler.step()
    assert pickle.loads(pickle.dumps(step)) == msgspec.msgpack.decode(msgspec.msgpack.encode(step), type=Step) == step

    first, second = run(engine, step)
    assert scheduler.update(first) == []
    (finished,) = scheduler.update(second)
    assert (finished.job, finished.complete, scheduler.update(second), scheduler.has_jobs) == (job, True, [], False)
    engine.check(REQUEST, {"kv": BLOCKS}, engine.models[1].rank, 12, 32)
    assert scheduler.save("r", BLOCKS, 41).blocks == {"kv": [None] * 8 + [8, 9]}
    assert scheduler.finish("r")


def test_a_tail_is_found_once_the_engine_turns_out_to_have_the_head(cache):
    engine = MockEngine(cache)
    engine.save(REQUEST, start=16)
    _, scheduler = begun(cache, stored=False)
    assert [scheduler.match("r", computed) for computed in (0, 16, 0)] == [0, 24, 0]
    assert not scheduler.finish("r")


def test_a_request_that_waited_long_is_looked_up_again(open_cache):
    cache = open_cache(hold_seconds=0.05)
    _, scheduler = begun(cache)
    wait_until(lambda: not cache.status().holds)
    cache.clear()
    assert scheduler.match("r", 0) == 0


def test_an_engine_may_decline_an_offer_but_not_exceed_it(cache):
    _, scheduler = begun(cache)
    assert scheduler.match("r", 8) == 32
    for blocks, tokens, cause in (
        (BLOCKS, 40, "offered 32"),
        ([0], 32, "too few"),
        ({"x": BLOCKS}, 8, "groups"),
        (BLOCKS, None, "integer"),
    ):
        with pytest.raises(kvplug.InputError, match=cause):
            scheduler.claim("r", blocks, tokens)
    assert scheduler.claim("r", BLOCKS, 0) is None
    assert (cache.status().holds, scheduler.step()) == (0, Step())


def test_requests_can_opt_out_and_unknown_ones_are_not_cached(cache):
    _, scheduler = begun(cache, request={"load": False, "save": False})
    for request in ("r", "unknown"):
        assert (
            scheduler.match(request, 0),
            scheduler.claim(request, BLOCKS, 0),
            scheduler.save(request, BLOCKS, 41),
        ) == (0, None, None)
        scheduler.preempt(request, 41)
        assert not scheduler.finish(request)
    assert cache.status().counters.lookups == 0


@pytest.mark.parametrize(
    ("groups", "expected"), [([MockGroup()], 16), ([MockGroup(), MockGroup("s", recurrent=True)], 0)]
)
def test_ranks_that_disagree_settle_on_what_all_can_use(cache, groups, expected):
    _, scheduler = begun(cache, tp_size=2, groups=groups)
    job = scheduler.claim("r", BLOCKS, scheduler.match("r", 0))
    (finished,) = scheduler.update(Report(((job.id, 40),)) + Report(((job.id, 16),)))
    assert (finished.end, finished.complete) == (expected, False)


def test_a_waiting_scheduler_offers_only_what_is_leased_and_forgets_lost_requests(cache):
    _, scheduler = begun(cache, scheduler={"wait_seconds": 1, "reports": False, "forget_seconds": 0.2})
    assert scheduler.match("r", 0) == 40
    assert (cache.status().holds, cache.status().leases) == (0, 1)
    scheduler.claim("r", BLOCKS, 40)
    time.sleep(0.2)
    scheduler.step()
    assert (cache.status().leases, scheduler.has_jobs) == (0, False)


def test_a_job_that_cannot_run_still_finishes(open_cache):
    engine, scheduler = begun(open_cache(faults=True), stored=False)
    scheduler.save("r", [9999] * 11, 41)
    (report,) = run(engine, scheduler.step())
    assert [finished.end for finished in scheduler.update(report)] == [0]


def test_a_queued_load_is_cancelled_and_a_running_one_keeps_its_blocks(cache, pause_copies):
    engine, scheduler = begun(cache)
    worker, gate = Worker(engine.models[0]), pause_copies()
    scheduler.begin("queued", engine.keys(REQUEST), 41)
    for request, blocks in (("r", BLOCKS), ("queued", range(20, 31))):
        scheduler.claim(request, blocks, scheduler.match(request, 0))
    worker.start_loads(scheduler.step())
    assert gate.reached.wait(10)
    assert [job.request for request in ("r", "queued") for job in scheduler.finish(request)] == ["r", "queued"]
    worker.start_loads(scheduler.step())
    assert [worker.is_busy("r"), worker.is_busy("queued")] == [True, False]
    assert [(finished.job.request, finished.end) for finished in worker.poll()] == [("queued", 0)]
    gate.resume.set()


def test_an_engine_may_take_any_part_of_an_offer(cache):
    engine, scheduler = begun(cache)
    assert scheduler.match("r", 0) == 40
    scheduler.claim("r", BLOCKS, 17)
    (finished,) = scheduler.update(*run(engine, scheduler.step()))
    assert (finished.end, finished.complete) == (20, True)
    engine.check(REQUEST, {"kv": BLOCKS}, kvplug.Rank(), 0, 20)
    assert scheduler.save("r", BLOCKS, 41).start == 24


def test_after_a_failed_load_the_request_loads_nothing_and_saves_everything(cache):
    _, scheduler = begun(cache)
    job = scheduler.claim("r", BLOCKS, scheduler.match("r", 0))
    scheduler.update(Report(((job.id, 8),)))
    assert scheduler.save("r", BLOCKS, 41).start == 0
    scheduler.preempt("r", 41)
    assert scheduler.match("r", 0) == 0


def test_a_failed_save_is_offered_again_but_not_for_ever(cache):
    _, scheduler = begun(cache, stored=False)
    starts = []
    for computed in range(8, 41, 8):
        job = scheduler.save("r", BLOCKS, computed)
        scheduler.update(Report(((job.id, job.start),)))
        starts.append(job.start)
    assert starts == [0, 0, 0, 24, 32]


def test_a_miss_at_arrival_is_looked_up_again_after_a_wait(cache, monkeypatch):
    monkeypatch.setattr("kvplug.connector.lookups._PARTIAL_ANSWER_SECONDS", 0)
    engine, scheduler = begun(cache, stored=False)
    engine.save(REQUEST)
    assert scheduler.match("r", 0) == 40
    scheduler.close()


def test_an_engine_whose_steps_outlast_every_answer_still_gets_one(open_cache, tier):
    tier.misbehave(contains=0.02)
    engine = MockEngine(cache := open_cache(tiers=[tier.config], hold_seconds=0.01))
    engine.save(REQUEST, end=8)
    _, scheduler = begun(cache, stored=False)
    wait_until(lambda: time.sleep(0.05) or scheduler.match("r", 0) == 8)


@pytest.mark.parametrize("load_fails", [False, True])
def test_a_synchronous_engine_saves_in_the_step_of_its_load_unless_that_failed(cache, load_fails):
    engine = MockEngine(cache)
    engine.save(REQUEST, end=16)
    _, scheduler = begun(cache, stored=False, scheduler={"wait_seconds": 1, "reports": False})
    jobs = [scheduler.claim("r", BLOCKS, scheduler.match("r", 0)), scheduler.save("r", BLOCKS, 41)]
    step, worker = scheduler.step(), Worker(engine.models[0])
    assert cache.status().leases == 1
    if load_fails:
        scheduler.loaded("r")
        cache.clear()
    worker.start_loads(step)
    worker.wait()
    engine.compute(REQUEST, {"kv": BLOCKS}, 16)
    worker.start_saves(step)
    assert scheduler.finish("r") == jobs
    worker.wait()
    assert engine.load(REQUEST, start=16) == (0 if load_fails else 24)


def test_a_leased_offer_that_is_not_taken_ends_with_the_step(cache):
    _, scheduler = begun(cache, scheduler={"wait_seconds": 1, "reports": False})
    assert scheduler.match("r", 0) == 40
    scheduler.step()
    assert cache.status().leases == 0


def test_a_request_with_nothing_to_load_waits_for_no_tier(open_cache, tier):
    tier.misbehave(contains="hang")
    _, scheduler = begun(open_cache(tiers=[tier.config]), stored=False)
    assert [scheduler.match("r", 0), scheduler.match("r", 40)] == [None, 0]
    scheduler.close()
    tier.misbehave()


def test_a_short_load_is_useless_with_pipeline_stages_since_another_stage_may_have_a_window(cache):
    _, scheduler = begun(cache, pp_size=2)
    job = scheduler.claim("r", BLOCKS, scheduler.match("r", 0))
    (finished,) = scheduler.update(Report(((job.id, 40), (job.id, 16))))
    assert finished.end == 0


@pytest.mark.parametrize("load_fails", [False, True])
def test_a_worker_remembers_a_failed_load_that_it_has_already_reported(cache, load_fails):
    engine = MockEngine(cache)
    engine.save(REQUEST, end=16)
    _, scheduler = begun(cache, stored=False, scheduler={"wait_seconds": 1, "reports": False})
    scheduler.claim("r", BLOCKS, scheduler.match("r", 0)), scheduler.save("r", BLOCKS, 41)
    step, worker = scheduler.step(), Worker(engine.models[0])
    if load_fails:
        scheduler.loaded("r")
        cache.clear()
    worker.start_loads(step), worker.wait()
    assert [load.complete for load in worker.poll()] == [not load_fails]
    engine.compute(REQUEST, {"kv": BLOCKS}, 16)
    worker.start_saves(step), worker.wait(), scheduler.finish("r")
    assert engine.load(REQUEST, start=16) == (0 if load_fails else 24)


def test_the_last_token_is_never_loaded_since_the_engine_needs_its_logits(cache):
    engine, scheduler = begun(cache)
    scheduler.begin("r", engine.keys(MockRequest(range(40))), 40)
    assert scheduler.match("r", 0) == 32
    scheduler.finish("r")
