"""A cluster of two primaries without replicas, while it is reconfigured or loses a node."""

from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
from stores import PASSWORD, Valkey, free_port

import kvplug
from kvplug.testing import wait_until

KEYS = [bytes([number]) * 56 for number in range(12)]
VALUES = [[memoryview(key * 80)[:4096], memoryview(key)] for key in KEYS]
ACL = "on >word ~* +@all -@dangerous +info +cluster|slots"


@pytest.fixture(scope="module")
def nodes():
    with ExitStack() as stack:
        bus_ports = [free_port(), free_port()]
        flags = "--cluster-enabled yes --cluster-require-full-coverage no --cluster-node-timeout 600000 --cluster-port"
        one, other = (stack.enter_context(closing(Valkey(*flags.split(), port))) for port in bus_ports)
        one.run("cluster", "addslotsrange", 0, 8191), other.run("cluster", "addslotsrange", 8192, 16383)
        one.run("cluster", "meet", "127.0.0.1", other.port, bus_ports[1])
        wait_until_whole([one, other])
        yield one, other


def wait_until_whole(nodes):
    words = ("cluster_state:ok", "cluster_slots_ok:16384")
    wait_until(lambda: all(word in node.run("cluster", "info") for node in nodes for word in words), 60)


@pytest.fixture
def tier(nodes, prefix, open_tier):
    tier = open_tier(nodes[0].config(prefix=prefix))
    assert all(tier.write(KEYS, VALUES))
    return tier


@contextmanager
def setting(nodes, name, value):
    before = [node.run("config", "get", name).split()[1] for node in nodes]
    assert all(node.run("config", "set", name, value) == "OK" for node in nodes)
    try:
        yield
    finally:
        for node, old_value in zip(nodes, before, strict=True):
            node.run("config", "set", name, old_value)


def arrive(tier):
    """For each key, whether it is read whole."""
    rooms = [[memoryview(bytearray(4096)), memoryview(bytearray(56))] for _ in KEYS]
    lengths = tier.read(KEYS, rooms)
    return [length == 4152 and room == value for length, room, value in zip(lengths, rooms, VALUES, strict=True)]


def test_a_chunk_that_is_half_moved_to_another_node(nodes, tier):
    head = tier._names(KEYS[0])[0].decode()
    slot = nodes[0].run("cluster", "keyslot", head)
    source, target = nodes if int(slot) < 8192 else nodes[::-1]
    target.run("cluster", "setslot", slot, "importing", source.run("cluster", "myid"))
    source.run("cluster", "setslot", slot, "migrating", target.run("cluster", "myid"))
    try:
        assert source.run("migrate", "127.0.0.1", target.port, head, 0, 60000, "auth", PASSWORD) == "OK"
        assert (tier.contains(KEYS), tier.contains(KEYS[:1]), arrive(tier)) == ([True] * 12, [True], [True] * 12)
        assert tier.write(KEYS, VALUES) == [False] + [True] * 11
        tier.clear(b"")
        assert (set(tier.keys()), tier.contains(KEYS[:1]), any(arrive(tier))) == (set(), [False], False)
    finally:
        for node in nodes:
            node.run("cluster", "setslot", slot, "stable")


def test_nodes_that_give_no_host(nodes, tier, prefix, open_tier):
    with setting(nodes, "cluster-preferred-endpoint-type", "unknown-endpoint"):
        late = open_tier(nodes[0].config(prefix=prefix))
        assert set(late.keys()) == set(KEYS)
        late.clear(b"")
    assert not any(tier.contains(KEYS))


def test_each_primarys_policy_is_checked(nodes, tier):
    with setting(nodes, "maxmemory", "1gb"), setting(nodes, "maxmemory-policy", "allkeys-lru"):
        assert tier.check_settings() == []
        for node in nodes:
            with setting([node], "maxmemory-policy", "volatile-lfu"):
                assert ["volatile-lfu" in problem for problem, _ in tier.check_settings()] == [True]


def test_the_documented_acl_and_one_that_hides_the_nodes(nodes, prefix, open_tier):
    config = {"type": "valkey", "url": f"redis://kv:word@127.0.0.1:{nodes[0].port}", "prefix": prefix}
    for node in nodes:
        node.run("acl", "setuser", "kv", *ACL.split())
    tier = open_tier(config)
    assert (all(tier.write(KEYS, VALUES)), all(arrive(tier)), set(tier.keys())) == (True, True, set(KEYS))
    for node in nodes:
        node.run("acl", "setuser", "kv", "-cluster")
    with pytest.raises(kvplug.ConfigError, match=r"cluster\|slots"):
        open_tier(config)


def test_a_dead_node_costs_only_its_chunks_though_the_config_names_no_other(nodes, tier, capfd):
    survive = [int(nodes[0].run("cluster", "keyslot", key.hex())) >= 8192 for key in KEYS]
    assert 0 < sum(survive) < len(KEYS)
    nodes[0].kill()
    try:
        assert (tier.contains(KEYS), arrive(tier), tier.write(KEYS, VALUES)) == (survive,) * 3
        # glide prints a line for each command that it has retried in vain.
        assert "Error executing command" not in capfd.readouterr().err
        # With the pooled client taken, this needs a new one.
        assert tier._clients.run(lambda _: tier.contains(KEYS)) == survive
    finally:
        nodes[0].start()

    def all_are_written():
        with suppress(kvplug.UnavailableError):
            return all(tier.write(KEYS, VALUES))

    wait_until(all_are_written, 60)
