"""A request that fails costs its own answer and no other."""

import threading
from collections import Counter

import pytest
from stores import free_port

import kvplug
from kvplug.testing import MockEngine, MockRequest, assert_idle
from kvplug_storage_s3 import requester

KEYS = [bytes([number]) for number in range(100)]
VALUES = [[memoryview(key * 10)] for key in KEYS]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(requester, "_PAUSES_SECONDS", [0] * len(requester._PAUSES_SECONDS))
    monkeypatch.setattr(requester, "RETRY_SECONDS", 3600)


def refuse(mock, keys, verdict, method=None):
    paths = {f"/test/kvplug/{key.hex()}.kv" for key in keys}
    mock.intercept = lambda request: verdict if request.path in paths and method in (None, request.method) else None


def arrive(tier):
    rooms = [[memoryview(bytearray(10))] for _ in KEYS]
    return [
        length == 10 and room == value
        for length, room, value in zip(tier.read(KEYS, rooms), rooms, VALUES, strict=True)
    ]


@pytest.mark.parametrize(
    ("status", "refused"), [(503, KEYS[:16] + KEYS[70:71]), (429, KEYS[40::9]), (500, KEYS[:1]), (403, KEYS[:1])]
)
def test_the_other_answers_are_kept(mock, open_tier, caplog, status, refused):
    tier, expected = open_tier(mock.config()), [key not in refused for key in KEYS]
    assert all(tier.write(KEYS, VALUES))
    refuse(mock, refused, status)
    assert (tier.contains(KEYS), arrive(tier), tier.write(KEYS, VALUES)) == (expected,) * 3
    assert [str(status) in record.message for record in caplog.records] == [True]


def test_a_reply_that_is_cut_off(mock, open_tier):
    tier = open_tier(mock.config())
    tier.write(KEYS, VALUES), refuse(mock, KEYS[50:51], "cut")
    assert arrive(tier) == [key != KEYS[50] for key in KEYS]


def refuse_at_first(mock, verdict, times):
    tries = Counter()

    def intercept(request):
        tries[name := (request.method, request.path)] += 1
        return verdict if tries[name] <= times else None

    mock.intercept = intercept


@pytest.mark.parametrize("status", [503, 500, 429])
def test_every_kind_of_request_is_tried_again(mock, open_tier, status):
    tier = open_tier(mock.config())
    refuse_at_first(mock, status, times=1)
    assert (tier.write(KEYS, VALUES), tier.contains(KEYS), arrive(tier)) == ([True] * 100,) * 3
    tier.clear(b"")
    assert not mock.objects


def test_a_reply_that_is_cut_off_is_asked_for_again(mock, open_tier):
    tier = open_tier(mock.config())
    tier.write(KEYS, VALUES), refuse_at_first(mock, "cut", times=4)
    assert all(arrive(tier))


def test_a_delete_that_is_throttled_to_the_end_fails(mock, open_tier):
    tier = open_tier(mock.config())
    mock.intercept = lambda _: 503
    with pytest.raises(kvplug.UnavailableError, match="503"):
        tier.delete(KEYS)


def test_a_closed_port_fails_each_call_without_a_wait(mock, open_tier, monkeypatch):
    """A retry would take its hour."""
    monkeypatch.setattr(requester, "_PAUSES_SECONDS", [3600])
    tier = open_tier(mock.config(endpoint=f"http://127.0.0.1:{free_port()}", timeout_seconds=3600))
    for call in [
        lambda: tier.contains(KEYS),
        lambda: arrive(tier),
        lambda: tier.write(KEYS, VALUES),
        lambda: tier.delete(KEYS),
    ]:
        with pytest.raises(kvplug.UnavailableError, match="Connection refused") as raised:
            call()
        assert "retries" not in str(raised.value)


def test_a_store_that_hangs_in_mid_call_costs_one_round(mock, open_tier, monkeypatch):
    tier, released = open_tier(mock.config(parallel=4, timeout_seconds=1)), threading.Event()
    mock.objects = {f"/test/kvplug/{key.hex()}.kv": b"" for key in KEYS}
    monkeypatch.setattr(requester, "RETRY_SECONDS", 0)
    mock.intercept = lambda request: None if request.path < "/test/kvplug/20" or released.wait() else 500
    try:
        assert tier.contains(KEYS) == [True] * 0x20 + [False] * (100 - 0x20)
        assert sum(request.method == "HEAD" for request in mock.requests) == 0x20 + 4
    finally:
        released.set()


@pytest.mark.parametrize("status", [503, 403])
def test_a_store_that_answers_nothing_fails_the_call_early(mock, open_tier, status):
    tier = open_tier(mock.config(parallel=4))
    refuse(mock, KEYS, status)
    with pytest.raises(kvplug.KVPlugError, match=str(status)):
        tier.contains(KEYS)
    assert len({request.path for request in mock.requests if request.method == "HEAD"}) <= 16


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_hit_ends_at_the_throttled_chunk(mock, method):
    request, tiers = MockRequest(range(64)), [{"type": "cpu", "size": "1MiB"}, mock.config()]
    with kvplug.Cache({"tiers": tiers, "chunk_tokens": 8, "lookup_seconds": 30}) as cache:
        engine = MockEngine(cache)
        engine.save(request), cache.flush(), cache.clear(tier="cpu")
        refuse(mock, [bytes(list(engine.models[0].chunk_keys(engine.keys(request)))[5])], 503, method)
        assert (engine.load(request), cache.status().tiers[1].healthy) == (40, True)
        refuse(mock, [], None)
        engine.save(request), cache.flush(), cache.clear(tier="cpu")
        assert engine.load(request) == 64
        assert_idle(cache, 30)
