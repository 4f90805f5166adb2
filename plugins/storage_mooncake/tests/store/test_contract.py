"""The tier's own methods."""

import random
from itertools import pairwise

import pytest
from mooncake_store import MooncakeStore
from stores import free_port

import kvplug
from kvplug.testing import wait_until
from kvplug.testing.conformance import TierSuite

KEY = b"key"


class TestTheContract(TierSuite):
    @pytest.fixture
    def tier(self, settings, open_tier, request):
        return open_tier(settings, timeout_seconds=2 if "stopped_store" in request.fixturenames else 20)

    @pytest.fixture
    def stopped_store(self, store):
        return store.nodes[0].paused()


@pytest.mark.usefixtures("no_copies")
def test_a_value_in_thousands_of_pieces_of_the_pool(settings, open_tier, give_pool):
    pool = give_pool(tier := open_tier(settings, timeout_seconds=20))
    pool[: 2**24] = value = random.Random(0).randbytes(2**24)
    source, target = ([pool[at : at + 4096] for at in range(start, start + 2**24, 4096)] for start in (0, 2**24))
    assert tier.write([KEY], [[piece.toreadonly() for piece in source]]) == [True]
    assert (tier.read([KEY], [target]), pool[2**24 :] == value) == ([2**24], True)


def test_long_and_short_pieces_of_the_pool_in_one_value(settings, open_tier, give_pool):
    pool = give_pool(tier := open_tier(settings))
    pool[: 2**22] = value = random.Random(0).randbytes(2**22)
    source = [pool[start:end] for start, end in pairwise([0, 10, 5000, 2**20, 2**20 + 1, 2**22])]
    target = [pool[2**22 + start : 2**22 + end] for start, end in pairwise([0, 2**21, 2**21 + 7, 2**21 + 9, 2**23])]
    assert (tier.write([KEY], [source]), tier.read([KEY], [target])) == ([True], [2**22])
    assert pool[2**22 : 2**24] == value + bytes(2**23)


@pytest.mark.usefixtures("no_copies")
def test_a_read_touches_no_more_of_the_pool_than_its_buffers(settings, open_tier, give_pool):
    pool = give_pool(tier := open_tier(settings))
    tier.write([b"long", b"short"], [[memoryview(b"L" * 100)], [memoryview(b"S" * 3)]])
    assert tier.read([b"long", b"short", b"absent"], [[pool[1:5]], [pool[6:12]], [pool[12:14]]]) == [4, 3, None]
    assert pool[:200] == b"\0LLLL\0SSS".ljust(200, b"\0")


def test_a_clear_takes_none_of_a_neighbours(settings, open_tier):
    prefix = settings["prefix"]
    tiers = [open_tier(settings, prefix=each) for each in (prefix, f"{prefix}0a", prefix.replace(".", "-"))]
    for tier in tiers:
        tier.write([KEY], [[memoryview(b"value")]])
    tiers[0].clear(b"")
    assert [tier.contains([KEY]) for tier in tiers] == [[False], [True], [True]]


def test_a_full_store_refuses_writes_while_all_is_leased_and_then_evicts(open_tier):
    value = [memoryview(bytes(2**20))]
    with MooncakeStore("--default_kv_lease_ttl=600000", size="16MB") as store:
        tier = open_tier(store.config())

        def fill():
            for number in range(20):
                tier.write([bytes([number])], [value])
                tier.touch([bytes([number])])

        with pytest.raises(kvplug.UnavailableError, match="full of leased values"):
            fill()
        tier.delete([bytes([number]) for number in range(4, 20)])
        for number in range(100, 140):
            wait_until(lambda: was_written(tier, bytes([number]), value))  # noqa: B023
        assert tier.contains([b"\0", b"\3", bytes([100])]) == [True, True, False]


def was_written(tier, key, value):
    try:
        return tier.write([key], [value]) == [True]
    except kvplug.UnavailableError:
        return False


def test_a_second_replica_outlives_a_node_in_a_store_with_a_metadata_server(open_tier, monkeypatch):
    monkeypatch.setenv("MC_TCP_BIND_ADDRESS", "127.0.0.1")  # with a metadata server, it looks for a LAN address
    port = free_port()
    flags = f"--enable_http_metadata_server --http_metadata_server_host=127.0.0.1 --http_metadata_server_port={port}"
    url, keys = f"http://127.0.0.1:{port}/metadata", [bytes([number]) for number in range(16)]
    with MooncakeStore(*flags.split(), "--client_ttl=3", nodes=2, size="16MB", metadata_server=url) as store:
        tier = open_tier(store.config(replicas=2, metadata_server=url))
        assert all(tier.write(keys, [[memoryview(b"value")]] * 16))
        store.nodes[0].kill()
        wait_until(lambda: store.master.data_nodes() == 1, 30)
        assert tier.read(keys, [[memoryview(bytearray(9))] for _ in keys]) == [5] * 16
