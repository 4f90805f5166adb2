"""Listing, erasing, and reading headers."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from stores import free_port

import kvplug
from kvplug.testing import MockEngine, MockRequest
from kvplug_storage_mooncake import channel, listing

VALUE = [memoryview(random.Random(0).randbytes(2**21))]
ALICE = b"a" * 16


def test_a_listing_and_an_erasure_take_none_of_a_neighbours(settings, open_tier, monkeypatch):
    monkeypatch.setattr(listing, "_READ_BYTES", 100)  # less than a name
    tiers = [open_tier(settings, prefix=settings["prefix"] + more) for more in ("", "0a")]
    keys = [bytes(56), bytes(56) + ALICE, b"\1" * 56 + ALICE]
    for tier in tiers:
        tier.write(keys, [[memoryview(b"value")]] * 3)
    assert tiers[0].clear_tenant(b"", ALICE.hex()) == 2
    assert [sorted(tier.keys()) for tier in tiers] == [keys[:1], keys]
    assert tiers[1].clear(b"") == 3


def test_it_cannot_list_without_the_masters_http_port(settings, open_tier):
    assert type(open_tier(settings, master_http=None)).keys is kvplug.BackingTier.keys
    with pytest.raises(kvplug.UnavailableError, match="master_http"):
        list(open_tier(settings, master_http=f"127.0.0.1:{free_port()}").keys())
    with pytest.raises(kvplug.ConfigError, match="master_http: write it as HOST:PORT"):
        open_tier(settings, master_http="http://host")


def test_threads_read_a_header_without_the_rest_of_its_chunk(settings, open_tier, monkeypatch):
    tier, staged, request = open_tier(settings, timeout_seconds=20), [], channel.Channel.request
    tier.write([b"key"], [VALUE])

    def note_the_size(self, action, names, placement, seconds):
        staged.append(placement.staging_bytes)
        return request(self, action, names, placement, seconds)

    def read(_):
        return tier.read([b"key"], [[header := memoryview(bytearray(4096))]]) == [4096] and header == VALUE[0][:4096]

    monkeypatch.setattr(channel.Channel, "request", note_the_size)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(read, range(100)))
    assert max(staged) == 4096


@pytest.mark.parametrize("more", [{}, {"master_http": None}], ids=["listing", "not listing"])
def test_a_tenant_is_erased_after_a_restart(settings, open_cache, more):
    settings = {name: value for name, value in (settings | more).items() if value is not None}
    requests = [MockRequest(range(64), salt=salt) for salt in ("alice", "bob", None)]
    engine = MockEngine(first := open_cache(settings))
    for request in requests:
        engine.save(request)
    first.flush()
    (cache := open_cache(settings)).clear(tenant="alice")
    engine = MockEngine(cache)
    assert [engine.load(request) for request in requests] == [0, 64, 64]
