"""A primary that dies, hangs or is replaced, outside a cluster."""

import gc
from contextlib import ExitStack, closing, suppress

import glide_sync as glide
import pytest
from relay import Relay
from stores import PASSWORD, Valkey

import kvplug

KEY, VALUE = bytes(56), [memoryview(bytes(4096)), memoryview(b"payload")]


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda server: stack.enter_context(closing(server))


def url(server):
    return f"redis://:{PASSWORD}@127.0.0.1:{server.port}"


def writes(tier):
    with suppress(kvplug.UnavailableError):
        return tier.write([KEY], [VALUE]) == [True]


def open_three_clients(tier):
    run = tier._clients.run
    run(lambda _: run(lambda _: run(lambda _: None)))


def connections(server):
    return int(server.run("info", "stats").split("total_connections_received:")[1].split()[0])


@pytest.mark.parametrize("expire_seconds", [None, 100])
@pytest.mark.parametrize(
    "demotion",
    [
        ["replicaof 127.0.0.1 1"],
        ["replicaof 127.0.0.1 1", "config set replica-serve-stale-data no"],
        ["config set min-replicas-to-write 1"],
    ],
)
def test_the_first_write_after_the_address_has_moved_works(start, open_tier, demotion, expire_seconds):
    old, new = start(Valkey()), start(Valkey())
    address = start(Relay(old.port))
    tier = open_tier({"type": "valkey", "url": url(address), "expire_seconds": expire_seconds})
    open_three_clients(tier)
    address.target_port = new.port
    assert all(old.run(*command.split()) == "OK" for command in demotion)
    assert (tier.write([KEY], [VALUE]), new.run("dbsize")) == ([True], "2")


def test_reads_go_on_until_the_address_moves(start, open_tier):
    old, new = start(Valkey()), start(Valkey())
    address = start(Relay(old.port))
    tier = open_tier({"type": "valkey", "url": url(address)})
    tier.write([KEY], [VALUE]), old.run("replicaof", "127.0.0.1", 1)
    assert (writes(tier), tier.contains([KEY])) == (None, [True])
    address.target_port = new.port
    assert (writes(tier), new.run("dbsize")) == (True, "2")


def test_a_primary_that_hangs_costs_one_call(start, open_tier):
    old, new = start(Valkey()), start(Valkey())
    address = start(Relay(old.port))
    tier = open_tier({"type": "valkey", "url": url(address), "timeout_seconds": 1})
    open_three_clients(tier)
    old.pause()
    address.target_port = new.port
    assert (writes(tier), writes(tier)) == (None, True)


def test_a_node_that_is_first_met_as_a_replica_is_not_taken_for_a_cluster(start, open_tier):
    server = Valkey("--replicaof", "127.0.0.1", 1, start=False)
    tier = open_tier(server.config())
    server.start(), start(server)
    assert not writes(tier)
    with pytest.raises(kvplug.ConfigError, match="is a replica"):
        open_tier(server.config())
    server.run("replicaof", "no", "one")
    assert writes(tier)


def test_of_a_primary_and_its_replicas_it_follows_the_primary(start, open_tier):
    first, second = start(Valkey()), start(Valkey("--replicaof", "127.0.0.1", 1))
    tier = open_tier({"type": "valkey", "url": [url(second), url(first)], "cluster": False, "timeout_seconds": 3600})
    assert (writes(tier), first.run("dbsize")) == (True, "2")
    first.run("replicaof", "127.0.0.1", 1), second.run("replicaof", "no", "one")
    assert (writes(tier), second.run("dbsize")) == (True, "2")
    second.kill(), first.run("replicaof", "no", "one"), first.run("flushall")
    assert (writes(tier), first.run("dbsize")) == (True, "2")


def test_a_closed_port_fails_each_call_without_a_wait(start, open_tier):
    """A call that waited would take its hour."""
    server = start(Valkey())
    tier = open_tier(server.config(timeout_seconds=3600))
    open_three_clients(tier)
    server.kill()
    room = [memoryview(bytearray(4096))] * 2
    for call in [
        lambda: tier.contains([KEY]),
        lambda: tier.read([KEY], [room]),
        lambda: tier.write([KEY], [VALUE]),
        tier.usage,
    ]:
        with pytest.raises(kvplug.UnavailableError, match="Connection refused"):
            call()
    server.start()
    assert writes(tier)


def test_a_server_that_closes_idle_connections_costs_nothing(start, open_tier):
    server = start(Valkey())
    tier = open_tier(server.config())
    for _ in range(3):
        server.run("client", "kill", "type", "normal")
        assert writes(tier)


def test_a_full_store_keeps_its_connections(start, open_tier):
    server = start(Valkey("--maxmemory", 1))
    tier = open_tier(server.config())
    before = connections(server)
    with pytest.raises(kvplug.UnavailableError, match="maxmemory-policy"):
        tier.write([KEY], [VALUE])
    assert (tier.contains([KEY]), connections(server)) == ([False], before + 1)  # the one that asks


def test_no_client_that_failed_to_connect_is_left_for_a_fork_to_connect(start, open_tier):
    def open_clients():
        return {
            id(each) for each in gc.get_objects() if glide.GlideClient in type(each).__mro__ and not each._is_closed
        }

    server, before = start(Valkey("--replicaof", "127.0.0.1", 1)), open_clients()
    with pytest.raises(kvplug.ConfigError):
        open_tier(server.config())
    assert open_clients() <= before
