from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from certificates import Authority
from stores import PASSWORD, Process, Valkey, free_port, program

import kvplug
from kvplug.testing import MockEngine, MockRequest, assert_idle, wait_until

KEY, VALUE = bytes(56), [memoryview(bytes(4096)), memoryview(b"payload")]
REQUEST = MockRequest(range(256))


def settings(tier):
    return {"tiers": [{"type": "cpu", "size": "1MiB"}, tier], "chunk_tokens": 8}


def test_hits_return_after_a_node_is_killed(cluster, prefix, open_tier):
    lister = open_tier(cluster.config(prefix=prefix, timeout_seconds=0.3))
    with kvplug.Cache(settings(cluster.config(prefix=prefix))) as cache:
        engine = MockEngine(cache)
        engine.save(REQUEST), cache.flush(), cache.clear(tier="cpu")
        victim, *others = cluster.primaries()
        assert all(int(node.run("dbsize")) for node in (victim, *others))
        wait_until(
            lambda: (
                sum(int(node.run("dbsize")) * (1 if node in (victim, *others) else -1) for node in cluster.nodes) == 0
            )
        )
        victim.kill()
        try:
            with suppress(kvplug.UnavailableError):
                assert len(list(lister.keys())) == 32, "a listing that lacks a node must fail"
            wait_until(lambda: engine.load(REQUEST) == 256)
            assert len(cluster.primaries()) == 3
        finally:
            victim.start()
        assert_idle(cache)
    cluster.wait_until_whole()


def unread_bytes(node):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return sum(int(row[4].split(":")[1], 16) for row in rows if row[1].endswith(f":{node.port:04X}"))


def test_a_probe_of_32k_tokens_is_one_round_trip_to_each_node(cluster, prefix, open_tier):
    """All of its questions are on their way before any is answered."""
    tier, nodes = open_tier(cluster.config(prefix=prefix)), cluster.primaries()
    keys = [number.to_bytes(56, "little") for number in range(128)]
    tier.write(keys[::2], [VALUE] * 64)
    with ThreadPoolExecutor() as thread:
        for node in nodes:
            node.pause()
        try:
            found = thread.submit(tier.contains, keys)
            wait_until(
                lambda: sum(map(unread_bytes, nodes)) >= sum(len(name) for key in keys for name in tier._names(key))
            )
            assert all(map(unread_bytes, nodes))
        finally:
            for node in nodes:
                node.resume()
    assert found.result() == [True, False] * 64
    cluster.wait_until_whole()


def test_a_server_that_comes_later_and_restarts(caplog):
    server = Valkey(start=False)
    with kvplug.Cache(settings(server.config())) as cache:
        engine = MockEngine(cache)
        wait_until(lambda: not cache.status().tiers[1].healthy)
        for _ in range(2):
            server.start()
            wait_until(lambda: (engine.save(REQUEST), cache.flush(), server.run("dbsize") == "64")[-1])
            server.kill()
    server.close()
    assert PASSWORD not in caplog.text


def test_expiry_is_set_and_a_hit_renews_it(valkey, prefix, open_tier):
    tier = open_tier(valkey.config(prefix=prefix, expire_seconds=1000))
    tier.write([KEY], [VALUE])
    names = valkey.run("keys", f"{prefix}*").split()
    assert [900 < int(valkey.run("ttl", name)) <= 1000 for name in names] == [True, True]
    valkey.run("expire", names[0], 10), tier.touch([KEY])
    assert int(valkey.run("ttl", names[0])) > 900
    valkey.run("del", names[1])
    assert (tier.contains([KEY]), tier.read([KEY], [[memoryview(bytearray(4096))] * 2])) == ([False], [None])


def test_a_clear_leaves_what_is_not_kvplugs(valkey, open_tier):
    tier, others = open_tier(valkey.config(prefix="a*[")), ["ab[{00}:head", "a*[{mine}", "a*[{00}:head:mine"]
    for name in others:
        valkey.run("set", name, 1)
    tier.write([KEY], [VALUE]), tier.clear(b"")
    assert sorted(valkey.run("keys", "a*").split()) == sorted(others)


def test_a_user_and_a_database_from_the_environment(valkey, open_tier, monkeypatch):
    valkey.run("acl", "setuser", "kv", "on", ">p@ss/word", "~kvplug:*", "+@all", "-@dangerous", "+info")
    monkeypatch.setenv("VALKEY_USERNAME", "kv"), monkeypatch.setenv("MINE", "p@ss/word")
    url = f"redis://127.0.0.1:{valkey.port}/3"
    open_tier({"type": "valkey", "url": url, "password_env": "MINE"}).write([KEY], [VALUE])
    assert open_tier({"type": "valkey", "url": url.replace("//", "//kv:p%40ss%2Fword@")}).contains([KEY]) == [True]
    assert valkey.run("-n", 3, "dbsize") == "2"
    with pytest.raises(kvplug.ConfigError, match="refuses the credentials"):
        open_tier({"type": "valkey", "url": url})


def test_settings_that_can_never_work_are_errors(valkey, open_tier, tmp_path):
    valkey.run("acl", "setuser", "narrow", "on", ">word", "~other:*", "+@all")
    (tmp_path / "junk").write_text("junk")
    url = valkey.config()["url"]
    for options, problem in [
        ({"url": f"{url}/99"}, "no (such )?database"),
        ({"cluster": True}, "no cluster"),
        ({"url": [url, f"{url}/1"]}, "others differ"),
        ({"url": url.replace(f":{PASSWORD}", "narrow:word")}, "their rights"),
        ({"url": url.replace("redis", "rediss"), "ca_file": tmp_path / "junk"}, "PEM"),
    ]:
        with pytest.raises(kvplug.ConfigError, match=problem):
            open_tier({**valkey.config(), **options})


def tls_flags(port, authority):
    cert, key = authority.issue("server")
    return "--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", authority.file


def test_tls_with_certificates_both_ways(tmp_path, open_tier):
    ours, stranger, port = Authority(tmp_path / "ours"), Authority(tmp_path / "stranger"), free_port()
    cert, key = ours.issue("client")
    with closing(Valkey(*tls_flags(port, ours))):
        config = {"type": "valkey", "url": f"rediss://:{PASSWORD}@127.0.0.1:{port}", "cert_file": cert, "key_file": key}
        assert open_tier({**config, "ca_file": ours.file}).write([KEY], [VALUE]) == [True]
        with pytest.raises(kvplug.ConfigError, match="certificates"):
            open_tier({**config, "ca_file": stranger.file})


def test_rotated_certificates_need_no_restart(tmp_path, open_tier):
    authority, port = Authority(tmp_path / "tls"), free_port()
    cert, key = authority.issue("client")
    with closing(Valkey(*tls_flags(port, authority))) as server:
        url = f"rediss://:{PASSWORD}@127.0.0.1:{port}"
        tier = open_tier({"type": "valkey", "url": url, "ca_file": authority.file, "cert_file": cert, "key_file": key})
        server.kill()
        with pytest.raises(kvplug.UnavailableError):
            tier.contains([KEY])
        successor = Authority(tmp_path / "tls")
        successor.issue("server"), successor.issue("client")
        server.start()
        assert tier.write([KEY], [VALUE]) == [True]


def test_a_sentinel_is_named_as_one(tmp_path, open_tier):
    (tmp_path / "sentinel.conf").write_text(f"bind 127.0.0.1\nport {(port := free_port())}\n")
    with closing(Process([program("valkey-server"), tmp_path / "sentinel.conf", "--sentinel"])) as sentinel:
        sentinel.start()
        sentinel.wait(lambda: "Sentinel ID" in (sentinel.folder / "log").read_text())
        with pytest.raises(kvplug.ConfigError, match="is a Sentinel"):
            open_tier({"type": "valkey", "url": f"redis://127.0.0.1:{port}"})


@pytest.mark.parametrize(
    ("maxmemory", "policy", "expire_seconds", "named"),
    [
        ("1gb", "allkeys-lru", None, []),
        ("1gb", "allkeys-random", 60, []),
        ("1gb", "volatile-lru", 60, []),
        ("1gb", "volatile-lru", None, ["volatile-lru"]),
        ("1gb", "volatile-ttl", None, ["volatile-ttl"]),
        ("1gb", "noeviction", None, ["noeviction"]),
        ("1gb", "noeviction", 60, ["noeviction"]),
        ("0", "allkeys-lru", None, ["no maxmemory"]),
        ("0", "noeviction", None, ["no maxmemory", "noeviction"]),
        ("0", "noeviction", 60, []),
    ],
)
def test_settings_under_which_nothing_is_evicted(valkey, open_tier, maxmemory, policy, expire_seconds, named):
    valkey.run("config", "set", "maxmemory", maxmemory, "maxmemory-policy", policy)
    try:
        found = open_tier(valkey.config(expire_seconds=expire_seconds)).check_settings()
    finally:
        valkey.run("config", "set", "maxmemory", 0, "maxmemory-policy", "noeviction")
    assert all(word in problem for word, (problem, _) in zip(named, found, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        'tiers: [{type: valkey, url: "http://:s3cr3t@127.0.0.1"}]',
        'tiers: [{type: valkey, url: "redis://:s3cr3t/#@127.0.0.1"}]',
        'tiers: [{type: valkey, url: "redis://:s3cr3t@127.0.0.1:port"}]',
        'tiers: [{type: valkey, url: "redis://127.0.0.1:1", password_env: s3cr3t}]',
        'tiers: [{type: valkey, url: "redis://127.0.0.1:1", password: s3cr3t}]',
        'tiers: [{type: valkey, url: "redis://:s3cr3t@127.0.0.1" oops}]',
        'tiers: ["redis://:s3cr3t@127.0.0.1"]',
        'server: "redis://:s3cr3t@127.0.0.1"',
    ],
)
def test_no_mistake_shows_a_password(tmp_path, text):
    (tmp_path / "kv.yaml").write_text(text)
    with pytest.raises(kvplug.ConfigError) as raised:
        kvplug.Cache(tmp_path / "kv.yaml")
    assert "s3cr3t" not in str(raised.value)
