"""Every token that is asked for is counted once: under the tier that had it, or under why it missed."""

import time

import pytest
import torch

import kvplug
from kvplug.client.model import binding_of
from kvplug.connector import Scheduler
from kvplug.testing import MockEngine, MockGroup, MockRequest, wait_until

REQUEST, OTHER = MockRequest(range(32)), MockRequest([7] * 32)


def counted(cache, action):
    """What `action` adds to the hits and misses."""

    def read():
        counters = cache.status().counters
        counts = {**counters.hit_tokens_by_tier, **counters.missed_tokens}
        assert sum(counters.missed_tokens.values()) == counters.asked_tokens - counters.hit_tokens
        assert sum(counts.values()) == counters.asked_tokens
        return counts

    before = read()
    action()
    return {name: count - before.get(name, 0) for name, count in read().items() if count != before.get(name, 0)}


def loading(cache, engine, request=REQUEST, **span):
    return counted(cache, lambda: engine.load(request, **span))


@pytest.fixture
def below(open_cache, tier):
    """REQUEST is in the mock tier alone."""

    def below(faults=False, size="4MiB", **config):
        cache = open_cache(tiers=[{"type": "cpu", "size": size}, tier.config], faults=faults, **config)
        (engine := MockEngine(cache)).save(REQUEST)
        cache.flush()
        cache.clear(tier="cpu")
        return cache, engine, [bytes(key) for key in engine.models[0].chunk_keys(engine.keys(REQUEST))]

    return below


def test_not_seen_and_tail(cache):
    engine = MockEngine(cache)
    assert loading(cache, engine, MockRequest(range(5))) == {"tail": 5}
    assert loading(cache, engine, MockRequest(range(35))) == {"not_seen": 32, "tail": 3}
    engine.save(MockRequest(range(16)))
    assert loading(cache, engine, MockRequest(range(35))) == {"cpu": 16, "not_seen": 16, "tail": 3}
    assert loading(cache, engine, start=4, end=30) == {"cpu": 12, "not_seen": 8, "tail": 6}
    assert loading(cache, engine, start=20) == {"not_seen": 12}
    assert loading(cache, engine, start=40) == {}


def test_evicted(open_cache):
    engine = MockEngine(cache := open_cache(size=6 * 4096))
    engine.save(REQUEST)
    engine.save(OTHER)
    assert loading(cache, engine, MockRequest(range(48))) == {"cpu": 16, "evicted": 16, "not_seen": 16}
    engine.save(REQUEST)
    cache.clear()
    assert loading(cache, engine) == {"not_seen": 32}


def test_a_rank_or_group_missing(cache):
    first, second = (kvplug.Rank(tp=tp, tp_size=2) for tp in range(2))
    engine = MockEngine(cache, ranks=[first])
    engine.save(REQUEST)
    assert loading(cache, engine) == {"rank_missing": 32}
    MockEngine(cache, ranks=[second]).save(REQUEST, end=8)
    assert loading(cache, engine, MockRequest(range(40))) == {"cpu": 8, "rank_missing": 24, "not_seen": 8}

    hybrid = MockEngine(cache, "hybrid", groups=[MockGroup(), MockGroup("state", recurrent=True)])
    with hybrid.blocks_for(REQUEST) as blocks:
        hybrid.compute(REQUEST, blocks)
        hybrid.models[0].store(hybrid.keys(REQUEST), {**blocks, "state": blocks["state"][:4] + [None] * 4}).result()
    assert loading(cache, hybrid) == {"cpu": 16, "rank_missing": 16}


def test_no_room_to_store(open_cache):
    engine = MockEngine(cache := open_cache(size=3 * 4096))
    engine.save(REQUEST)
    assert loading(cache, engine) == {"cpu": 24, "no_room": 8}


def test_no_room_to_hold(open_cache):
    engine = MockEngine(cache := open_cache(size=8 * 4096))
    engine.save(REQUEST)
    engine.save(OTHER)
    with engine.models[0].lookup(engine.keys(OTHER)):
        assert loading(cache, engine) == {"cpu": 16, "no_room": 16}


def test_no_room_to_bring_up(below):
    cache, engine, _ = below(size=8 * 4096)
    engine.save(OTHER)
    with engine.models[0].lookup(engine.keys(OTHER)):
        assert loading(cache, engine) == {"mock": 16, "no_room": 16}


def test_a_hit_counts_for_the_tier_that_it_came_from(below):
    cache, engine, _ = below()
    assert loading(cache, engine, end=16) == {"mock": 16}
    assert loading(cache, engine, MockRequest(range(40))) == {"cpu": 16, "mock": 16, "not_seen": 8}


@pytest.mark.parametrize(
    ("method", "expected"), [("contains", {"deadline": 40}), ("read", {"deadline": 32, "not_seen": 8})]
)
def test_deadline(below, tier, method, expected):
    cache, engine, _ = below(lookup_seconds=0.5)
    tier.misbehave(**{method: "hang"})
    assert loading(cache, engine, MockRequest(range(40))) == expected
    tier.misbehave()


@pytest.mark.parametrize("method", ["contains", "read"])
def test_tier_down(below, tier, method):
    cache, engine, _ = below(faults=True)
    tier.misbehave(**{method: "raise"})
    # Also once the breaker is open.
    assert [loading(cache, engine) for _ in range(5)] == [{"tier_down": 32}] * 5


def test_damaged_with_all_that_follows_it(below, tier):
    cache, engine, keys = below(faults=True)
    tier.file(keys[1]).write_bytes(b"junk")
    assert loading(cache, engine) == {"mock": 8, "damaged": 24}
    assert loading(cache, engine) == {"cpu": 8, "damaged": 24}


def test_what_the_disk_evicts_is_counted_and_remembered(open_cache, tmp_path):
    cache = open_cache(tiers=[{"type": "cpu", "size": "1MiB"}, {"type": "disk", "path": tmp_path, "size": "256KiB"}])
    engine = MockEngine(cache)
    for request in REQUEST, *(MockRequest([number] * 32) for number in range(12)):
        engine.save(request)
        cache.flush()
    cache.clear(tier="cpu")
    wait_until(lambda: loading(cache, engine) == {"evicted": 32})
    assert cache.status().tiers[1].evicted_chunks >= 4


def test_an_engine_without_lookups_counts_through_exists(below):
    cache, engine, _ = below()
    model, keys = engine.models[0], engine.keys(MockRequest(range(40)))
    assert counted(cache, lambda: model.exists(keys)) == {}
    assert counted(cache, lambda: model.exists(keys, as_lookup=True)) == {"mock": 32, "not_seen": 8}


def test_a_request_that_is_looked_up_again_counts_once(cache, monkeypatch):
    monkeypatch.setattr("kvplug.connector.lookups._PARTIAL_ANSWER_SECONDS", 0)
    engine, request = MockEngine(cache), MockRequest(range(36))
    scheduler = Scheduler(engine.models[0])
    scheduler.begin("short", engine.keys(MockRequest(range(6))), 6)
    assert counted(cache, lambda: scheduler.finish("short")) == {"tail": 5}
    scheduler.begin(1, engine.keys(request), 36)
    assert [scheduler.match(1, 0) for _ in range(3)] == [0] * 3
    engine.save(request, end=16)
    assert [scheduler.match(1, 0) for _ in range(3)] == [16] * 3
    assert counted(cache, lambda: scheduler.claim(1, range(9), 16)) == {"cpu": 16, "not_seen": 16, "tail": 3}
    assert counted(cache, lambda: scheduler.finish(1)) == {}
    assert cache.status().counters.lookups == 2
    scheduler.close()


def test_a_request_that_declines_while_its_lookup_runs_leaves_no_count_open(open_cache, tier):
    engine = MockEngine(cache := open_cache(tiers=[tier.config]))
    scheduler, keys = Scheduler(engine.models[0]), engine.keys(REQUEST)
    for request in range(200):
        scheduler.begin(request, keys, 33)
        time.sleep(request * 1e-5)
        scheduler.claim(request, [], 0)
    counters = cache.status().counters
    assert counters.asked_tokens == 32 * counters.lookups > 0


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_request_that_ends_before_its_lookup_leaves_no_count_open(open_cache, tier, is_cancelled):
    """A cancel may come too late to stop the lookup. The service would then keep its keys until the engine leaves."""
    engine = MockEngine(cache := open_cache(tiers=[{"type": "cpu", "size": "4MiB"}, tier.config]))
    session, keys = binding_of(engine.models[0]).session, engine.keys(REQUEST)
    if is_cancelled:  # a cancelled lookup is not counted, but the one before it is
        session.lookup(keys, 0, None, seconds=0, pooled=False, request=1).result()
    tier.misbehave(contains="hang")
    pending = session.lookup(keys, 0, None, seconds=30, pooled=False, request=1)
    session.count_request(1, 0)
    if is_cancelled:
        pending.cancel()
    tier.misbehave()
    wait_until(lambda: cache.status().counters.asked_tokens == 32, 5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"instance": "twin"}, ""),
        ({"revision": "2"}, "revision is '2' here and '1' there"),
        ({"tp_size": 2}, "tp_size is 2 here and 1 there"),
        ({"chunk_tokens": 16}, "chunk_tokens is 16 here and 8 there"),
        ({"settings": {"models": [{"rope": 2, "token": "secret"}]}}, "settings.models.0.rope differs"),
        ({"groups": [MockGroup(dtype=torch.float16)]}, "in group 'kv', dtype is 'float16' here and 'bfloat16' there"),
    ],
)
@pytest.mark.parametrize("has_left", [False, True])
def test_status_names_what_keeps_two_engines_apart(cache, change, named, has_left):
    common = {"settings": {"models": [{"rope": 1, "token": "secret"}]}}
    first = MockEngine(cache, **common)
    MockEngine(cache, "unrelated", revision="3")
    if has_left:
        first.close()
    MockEngine(cache, **{**common, **change})
    assert [model.differs for model in cache.status().models[-2:]] == ["", named]


def test_an_engine_follows_its_own_chunks_through_the_tiers(start_server, tier, monkeypatch):
    server = start_server(size=4 * 4096, below=[tier])
    with kvplug.Cache(server.config) as cache:
        engine, stranger = MockEngine(cache), MockEngine(cache, "stranger")
        model = engine.models[0]
        keys = [bytes(key) for key in model.chunk_keys(engine.keys(REQUEST))]
        assert not model.changes().result().is_whole
        for each in engine, stranger:
            each.save(REQUEST)
            cache.flush()
        cache.clear(model="stranger")
        cache.clear(model="mock", tier="mock")
        changes = model.changes().result()
        assert (changes.pool, changes.is_whole) == ("cpu", True)
        stored, *written, removed, cleared = changes.events
        assert (stored, removed) == (kvplug.ChunksStored("cpu", keys), kvplug.ChunksRemoved("cpu", keys[::-1]))
        assert {(event.tier, key) for event in written for key in event.keys} == {("mock", key) for key in keys}
        assert cleared == kvplug.ChunksCleared("mock", keys[0][:8])

        server.stop()
        assert not model.changes().result().is_whole
        server.start()
        wait_until(lambda: engine.save(REQUEST))
        assert [model.changes().result().is_whole for _ in range(2)] == [False, True]


def test_a_follower_that_does_not_ask_is_dropped(cache, monkeypatch):
    monkeypatch.setattr("kvplug.core.observe.changes._MAX_UNTAKEN_KEYS", 6)
    engine = MockEngine(cache)
    engine.models[0].changes()
    engine.save(REQUEST)
    engine.save(OTHER)
    assert engine.models[0].changes().result() == kvplug.Changes([], "cpu", is_whole=False)


QUICK, OTHER_QUICK, CONTENT, OTHER_CONTENT = "a" * 32, "b" * 32, "content-" + "a" * 32, "content-" + "b" * 32


@pytest.mark.parametrize(
    ("first", "second", "advice"),
    [
        (("/models/a", QUICK), ("llama", QUICK), "set model_name in both"),
        (("llama", CONTENT), ("lama", CONTENT), "set model_name in both"),
        (("a", QUICK), ("b", OTHER_QUICK), 'set model_name and fingerprint = "content" in both'),
        (("llama", QUICK), ("llama", CONTENT), 'set fingerprint = "content" in both'),
        (("llama", CONTENT), ("llama", OTHER_CONTENT), "configs or code differ"),
        (("/models/a", CONTENT), ("/models/b", OTHER_CONTENT), ""),
        (("llama", QUICK), ("lama", OTHER_QUICK), ""),
    ],
)
def test_status_says_how_two_engines_could_share(cache, first, second, advice):
    for name, revision in first, second:
        settings = {} if name.startswith("l") else {"path": name}
        kv = kvplug.PagedKV(torch.zeros(4, 8), 4)
        cache.register(name, revision=revision, kv=kv, engine="some", settings=settings)
    differs = cache.status().models[-1].differs
    assert differs.endswith(advice) if advice else not differs
