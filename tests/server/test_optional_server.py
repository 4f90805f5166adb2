"""With `require_server = false`, a cache starts without its server and uses it once it is there."""

import signal
import socket
import threading

import pytest

import kvplug
from kvplug.client.hosts.servers import complete_server_ids
from kvplug.connector import Scheduler, warn_if_not_shared, warn_if_pool_is_small
from kvplug.connector.lookups import RequestLookup
from kvplug.server import protocol
from kvplug.server.address import Address
from kvplug.testing import MockEngine, MockRequest, assert_idle, wait_until

REQUEST = MockRequest(range(32))
LAYOUT = kvplug.Layout(block_size=8, block_bytes=64, dtype="", arrangement="")
# A cache that waited for its server would outlast the test's timeout.
OPTIONAL = {"require_server": False, "connect_seconds": 3600}


@pytest.fixture
def absent(start_server):
    (server := start_server()).stop(signal.SIGKILL)
    return server


def test_keys_made_before_the_server_work_once_it_has_come(absent, caplog):
    with kvplug.Cache({**absent.config, **OPTIONAL, "chunk_tokens": 8}) as cache:
        engine = MockEngine(cache)
        keys = engine.keys(REQUEST)
        warn_if_pool_is_small(cache, 1024**3)
        warn_if_not_shared(cache, "mock", "")
        assert (engine.save(REQUEST), engine.load(REQUEST)) == (0, 0)
        assert "starting without the server" in caplog.text
        assert "smaller than" not in caplog.text

        absent.start()
        wait_until(lambda: engine.save(REQUEST) == 32)
        with engine.models[0].lookup(keys) as hit:
            assert hit.end == 32
        with kvplug.Cache(absent.config) as other:
            assert (MockEngine(other).load(REQUEST), other.server_id) == (32, cache.server_id)
        wait_until(lambda: "has come" in caplog.text and "smaller than" in caplog.text)
        assert_idle(cache)
        assert (cache.status().refused_clients, "keeps" in caplog.text) == (0, False)


def test_a_waiting_request_is_renewed_at_the_pace_of_a_server_that_came_later(start_server, monkeypatch):
    (server := start_server(hold_seconds=0.2)).stop(signal.SIGKILL)
    with kvplug.Cache({**server.config, **OPTIONAL, "chunk_tokens": 8, "hold_seconds": 3600}) as cache:
        engine = MockEngine(cache)
        scheduler = Scheduler(engine.models[0])
        scheduler.step()
        server.start()
        wait_until(lambda: engine.save(REQUEST) == 32)
        scheduler.begin("waiting", engine.keys(REQUEST), 32)
        wait_until(lambda: scheduler.match("waiting", 0) == 24)

        renewed = []
        monkeypatch.setattr(RequestLookup, "begin", lambda lookup, *_, **__: renewed.append(lookup))
        wait_until(lambda: scheduler.step() and renewed)


def test_what_is_in_the_keys_stays_and_the_rest_is_adopted(start_server, caplog):
    (server := start_server(hasher="blake3", hold_seconds=7)).stop(signal.SIGKILL)
    config = {**server.config, **OPTIONAL}
    with kvplug.Cache(config, private_server="engine") as early:
        engine, request = MockEngine(early), MockRequest(range(256))
        server.start()
        wait_until(lambda: engine.save(request) == 256)
        assert (engine.load(request), early.config.hold_seconds) == (256, 7)
        assert all(f"keeps {words}" in caplog.text for words in ("hasher = 'sha256'", "chunk_tokens = 256"))
        with kvplug.Cache(config, private_server="engine") as later_rank, kvplug.Cache(config) as alone:
            assert MockEngine(later_rank).load(request) == 256
            assert (alone.config.hasher, alone.config.chunk_tokens) == ("blake3", 8)


def test_ranks_of_one_server_are_one_host_whenever_they_started(absent):
    config, ranks = {**absent.config, **OPTIONAL}, [kvplug.Rank(tp=tp, tp_size=2) for tp in range(2)]
    with kvplug.Cache(config) as early, kvplug.Cache({**config, "server": f"{absent.address}2"}) as elsewhere:
        before = early.server_id
        model = early.register("m", revision="", kv=LAYOUT, rank=ranks[0])

        def spans_hosts(*ids):
            return Scheduler(model, servers=dict(zip(ranks, ids, strict=True))).spans_hosts

        assert (spans_hosts(before, before), spans_hosts(before, elsewhere.server_id)) == (False, True)
        absent.start()
        wait_until(lambda: early.server_id != before)
        assert (spans_hosts(before, early.server_id), spans_hosts(before, elsewhere.server_id)) == (False, True)


def test_servers_at_places_that_look_alike_stay_apart():
    assert len(set(complete_server_ids(["a@here", "b@here", "@here", "@there"]).values())) == 4


def test_a_hung_server_does_not_stop_the_start(start_server):
    server = start_server()
    kvplug.Cache(server.config).close()
    server.process.send_signal(signal.SIGSTOP)
    with kvplug.Cache({**server.config, **OPTIONAL, "chunk_tokens": 8}) as cache:
        engine = MockEngine(cache)
        assert engine.save(REQUEST) == 0
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: engine.save(REQUEST) == 32)


def test_a_server_of_the_first_release_is_named_and_does_not_stop_the_start(absent, caplog):
    def greet():
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.sendall(protocol.encode([1, 77, 1, "cpu", {}, {}, None]))
        listener.close()

    config = {"server": f"{absent.address}1"}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(Address.parse(config["server"]).for_clients)
        listener.listen()
        threading.Thread(target=greet, daemon=True).start()
        with pytest.raises(kvplug.ProtocolError, match=r"cache\.sock1.*first release"):
            kvplug.Cache(config)
        with kvplug.Cache({**config, **OPTIONAL}) as cache:
            assert (MockEngine(cache).load(REQUEST), "first release" in caplog.text) == (0, True)


@pytest.mark.parametrize("config", [{"server": "tcp://127.0.0.1:1"}, {"tiers": ["dsk"]}])
def test_a_wrong_setting_is_still_an_error(config):
    with pytest.raises(kvplug.ConfigError):
        kvplug.Cache({**config, "require_server": False}, private_server="wrong")
