"""With more work than a tier or the pool can take, what does get done is of use."""

import time
from unittest import mock

import pytest

import kvplug
from kvplug.client.paths import PoolPath
from kvplug.connector import Scheduler, Worker
from kvplug.testing import MockEngine, MockGroup, MockRequest, MockTier, assert_idle, wait_until

CHUNK = 4096
KINDS = {
    "full": [MockGroup()],
    "windowed": [MockGroup(), MockGroup("w", window=12)],
    "recurrent": [MockGroup(), MockGroup("s", recurrent=True)],
}


@pytest.fixture
def open_over(open_cache, tier):
    def open_over(chunks, below=(tier,), **config):
        return open_cache(tiers=[{"type": "cpu", "size": chunks * CHUNK}, *(each.config for each in below)], **config)

    yield open_over
    tier.misbehave()


def prompt(chunks, salt=0):
    return MockRequest(range(8 * chunks), salt=str(salt))


def details(cache):
    return cache.status().tiers[1].details


def hit_tokens(engine, request, **options):
    with engine.models[0].lookup(engine.keys(request), **options) as hit:
        return hit.tokens


# Probes


@pytest.mark.parametrize("groups", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(("stored", "most_probes"), [(0, 32), (3, 64), (10, 256)])
def test_probes_stop_soon_after_the_first_gap(open_over, tier, groups, stored, most_probes):
    writer = MockEngine(first := open_over(512), groups=groups, tp_size=8)
    if stored:
        writer.save(prompt(stored))
    first.flush()
    before = len(tier.calls("contains"))
    engine = MockEngine(cache := open_over(512), groups=groups, tp_size=8)
    assert hit_tokens(engine, prompt(512)) == 8 * stored
    assert len(tier.calls("contains")) - before <= most_probes * (1 if len(groups) == 1 or not stored else 3)
    assert cache.status().counters.missed_tokens["not_seen"] == 8 * (512 - stored)


@pytest.mark.parametrize("group", [MockGroup(window=12), MockGroup(recurrent=True)])
def test_without_full_attention_a_hit_may_follow_a_gap(open_over, group):
    MockEngine(first := open_over(512), groups=[group]).save(prompt(60), start=8 * 58)
    first.flush()
    assert hit_tokens(MockEngine(open_over(512), groups=[group]), prompt(120)) == 8 * 60


def test_a_later_tier_fills_the_gap_at_which_an_earlier_one_stopped(open_over, tier, tmp_path):
    second = MockTier(tmp_path / "second")
    MockEngine(cache := open_over(128)).save(prompt(100), start=8 * 40)
    cache.flush()
    MockEngine(cache := open_over(128, [second])).save(prompt(40))
    cache.flush()
    assert MockEngine(open_over(128, [tier, second])).load(prompt(100)) == 800


# Deadlines and the breaker


@pytest.mark.parametrize("method", ["contains", "read"])
def test_no_request_is_the_trial_of_a_tier_that_is_down(open_over, tier, method):
    MockEngine(first := open_over(64)).save(prompt(1))
    first.flush()
    engine = MockEngine(cache := open_over(64, faults=True, backing={"call_seconds": 0.05}, lookup_seconds=600))
    tier.misbehave(**{method: "hang"})
    assert hit_tokens(engine, prompt(1)) == 0
    wait_until(lambda: details(cache)["stuck_calls"] == 2)  # the second is a trial that no request has started
    assert (hit_tokens(engine, prompt(1)), cache.status().counters.missed_tokens["tier_down"]) == (0, 16)
    tier.misbehave()
    wait_until(lambda: cache.status().tiers[1].healthy)
    assert engine.load(prompt(1)) == 8


def test_lookups_that_cannot_end_in_time_are_not_begun(open_over, tier):
    writer, requests = MockEngine(first := open_over(512)), [prompt(1, salt) for salt in range(100)]
    for request in requests:
        writer.save(request)
    first.flush()
    engine = MockEngine(cache := open_over(512, backing={"threads": 1}, lookup_seconds=2))
    tier.misbehave(read=0.25)
    assert hit_tokens(engine, requests.pop()) == 8
    futures = [engine.models[0].lookup_async(engine.keys(request)) for request in requests]
    hits = sum(future.result().release() or bool(future.result().tokens) for future in futures)
    assert_idle(cache)
    assert 0 < hits >= len(tier.calls("read")) - 2
    assert cache.status().counters.missed_tokens["deadline"] == 8 * (99 - hits)


def test_a_chunk_that_a_tier_did_not_deliver_is_asked_for_again_later(open_over, tier, monkeypatch):
    monkeypatch.setattr("kvplug.core.backing.tier_state._DISTRUST_VANISHED_SECONDS", 0.05)
    MockEngine(first := open_over(64)).save(prompt(1))
    first.flush()
    engine = MockEngine(open_over(64))
    with monkeypatch.context() as patch:
        patch.setattr(MockTier, "read", lambda _, keys, into: [None] * len(keys))
        assert engine.load(prompt(1)) == 0
    wait_until(lambda: engine.load(prompt(1)) == 8)


# Shares of the pool


def test_an_engine_that_holds_all_it_can_leaves_another_its_part(open_cache):
    cache = open_cache(400 * CHUNK)
    greedy, modest = MockEngine(cache, "greedy"), MockEngine(cache, "modest")
    for salt in range(10):
        greedy.save(prompt(30, salt))
    modest.save(prompt(90))
    hits = [greedy.models[0].lookup(greedy.keys(prompt(30, salt))) for salt in range(10)]
    assert [hit.tokens for hit in hits if hit.claim()] == [240] * 10
    with modest.models[0].lookup(modest.keys(prompt(90))) as hit:
        assert hit.tokens == 720
        hits.pop().release()
        assert hit_tokens(greedy, prompt(30, 9)) == 0
    for hit in hits:
        hit.release()


# Writes


def usable_share(tier, reader, requests):
    """Of the full attention in the tier."""
    ours = {
        bytes(key)
        for model in reader.models
        for each in requests
        for key in model.chunk_keys(reader.keys(each), group="kv")
    }
    return sum(hit_tokens(reader, each) for each in requests) // 8 * len(reader.models) / len(ours & tier.stored())


@pytest.mark.parametrize("groups", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("limits", [{}, {"write_queue": 100}], ids=["evicted", "queue full"])
def test_a_slow_tier_gets_only_what_is_usable_and_each_chunk_is_counted_once(open_over, tier, groups, limits):
    engine = MockEngine(cache := open_over(192, backing={**limits, "call_seconds": 600}), groups=groups, tp_size=8)
    tier.misbehave(write="hang")  # with a mere delay, the tier would keep up with the stores on a busy machine
    for request in (requests := [prompt(4, salt) for salt in range(20)]):
        engine.save(request, end=16)
        engine.save(request, start=16)
    tier.misbehave()
    cache.flush()
    written, dropped = cache.status().tiers[1].stored_chunks, details(cache)["dropped_writes"]
    assert (written, dropped) == (len(tier.stored()), 20 * 4 * 8 * len(groups) - written)
    assert dropped
    assert usable_share(tier, MockEngine(open_over(512), groups=groups, tp_size=8), requests) == 1


@pytest.mark.parametrize("fault", ["raise", "hang"])
def test_a_backlog_waits_out_a_stall(open_over, tier, fault):
    engine = MockEngine(cache := open_over(512, faults=True, backing={"call_seconds": 0.2}), tp_size=8)
    tier.misbehave(write=fault)
    for salt in range(10):
        engine.save(prompt(5, salt))
    wait_until(lambda: not cache.status().tiers[1].healthy)
    time.sleep(0.3)
    tier.misbehave()
    wait_until(lambda: cache.status().tiers[1].stored_chunks == 400)
    assert (len(tier.stored()), details(cache)["dropped_writes"]) == (400, 0)


def test_a_row_whose_other_ranks_never_come_is_written_in_the_end(open_over, tier, monkeypatch):
    monkeypatch.setattr("kvplug.core.backing.writer.RANK_WAIT_SECONDS", 0.05)
    engine = MockEngine(open_over(64), tp_size=2)
    engine.models[0].store(engine.keys(prompt(2)), range(4)).result()
    wait_until(lambda: len(tier.stored()) == 2)


def test_a_head_that_was_dropped_follows_its_next_tail_to_the_tier(open_over, tier, monkeypatch):
    engine = MockEngine(cache := open_over(64))
    with monkeypatch.context() as patch:
        patch.setattr(MockTier, "write", lambda _, keys, values: [False] * len(keys))
        engine.save(prompt(2))
        cache.flush()
    monkeypatch.setattr("kvplug.core.backing.backlog._OFFER_AGAIN_SECONDS", 0)
    engine.save(prompt(4), start=16)
    cache.flush()
    assert MockEngine(open_over(64)).load(prompt(4)) == 32


@pytest.mark.parametrize("groups", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("step", [40, 4], ids=["at once", "in steps"])
@pytest.mark.parametrize("ranks", [1, 8])
def test_a_prompt_longer_than_the_pool_reaches_the_tier_whole(open_over, tier, groups, step, ranks):
    engine = MockEngine(cache := open_over(16 * ranks), groups=groups, tp_size=ranks)
    for start in range(0, 40, step):
        assert engine.save(prompt(40), start=8 * start, end=8 * (start + step)) == 8 * step
    cache.flush()
    assert MockEngine(open_over(1024), groups=groups, tp_size=ranks).load(prompt(40)) == 320
    assert cache.status().tiers[0].used_bytes == cache.status().tiers[0].chunks * CHUNK


def test_it_does_so_through_a_server(start_server, tier, open_over):
    with kvplug.Cache(start_server(64 * CHUNK, below=[tier]).config) as cache:
        assert MockEngine(cache, tp_size=4).save(prompt(60)) == 480
        assert_idle(cache)
    assert MockEngine(open_over(1024), tp_size=4).load(prompt(60)) == 480


@pytest.mark.parametrize("fault", ["raise", "hang"])
def test_a_long_prompt_over_a_failing_tier_keeps_its_head_and_says_so(open_over, tier, fault):
    engine = MockEngine(open_over(16, faults=True, backing={"call_seconds": 0.1}))
    tier.misbehave(write=fault)
    assert engine.save(prompt(40)) == hit_tokens(engine, prompt(40), seconds=0) == 128


def test_once_a_long_prompt_has_run_out_of_time_its_later_stores_skip_the_tier(open_over, tier, monkeypatch):
    engine = MockEngine(cache := open_over(16))
    with monkeypatch.context() as patch:
        patch.setattr("kvplug.client.paths._PASSING_SECONDS", 0)
        assert engine.save(prompt(60), end=240) == 128
    assert engine.save(prompt(60), start=240) == 0
    cache.flush()
    assert len(tier.stored()) == 16
    assert engine.save(prompt(60), end=240) + engine.save(prompt(60), start=240) == 480


def test_an_engine_that_stands_still_for_a_long_store_does_not_wait_for_the_tier(open_over, tier):
    engine, request = MockEngine(open_over(16, backing={"call_seconds": 60})), prompt(40)
    scheduler, worker = Scheduler(engine.models[0]), Worker(engine.models[0])
    tier.misbehave(write="hang")
    with (
        engine.blocks_for(request) as blocks,
        mock.patch("kvplug.core.backing.tiers.BackingTiers.wait_for_backlog") as wait,
    ):
        engine.compute(request, blocks)
        scheduler.begin(1, engine.keys(request), 320, load=False)
        scheduler.save(1, blocks, 320)
        store = PoolPath.store
        with mock.patch.object(
            PoolPath, "store", lambda path, chosen: chosen.engine_waits.wait(60) and store(path, chosen)
        ):
            worker.start_saves(scheduler.step())
            worker.wait()
    assert ([item.end for item in worker.poll()], wait.called) == ([128], False)


def test_a_shared_head_that_was_dropped_in_a_stall_bars_no_tail_once_it_is_back(open_over, tier):
    def chat(number):
        return MockRequest([*range(16), *[1000 + number] * 17])

    engine = MockEngine(cache := open_over(8 * 16), tp_size=8)
    engine.save(chat(0))
    cache.flush()
    tier.misbehave(write="hang")
    for request in prompt(4, "x"), prompt(4, "y"), chat(1), *(prompt(4, number) for number in range(6)):
        engine.save(request)
    tier.misbehave()
    cache.flush()
    engine.save(chat(2), start=engine.load(chat(2)))
    cache.flush()
    assert MockEngine(open_over(1024), tp_size=8).load(chat(2)) == 32
