"""What holds for Valkey, a Valkey cluster and S3 alike."""

import subprocess
import sys

import pytest
from damage import check_damaged_values_miss_and_are_repaired
from stores import PASSWORD

import kvplug
from kvplug.testing import MockEngine, MockRequest, ServerProcess, assert_idle, wait_until
from kvplug.testing.conformance import TierSuite

REQUEST = MockRequest(range(64))


class TestTheContract(TierSuite):
    @pytest.fixture
    def tier(self, store, prefix, open_tier):
        return open_tier(store.config(prefix=prefix))


@pytest.fixture
def config(store, prefix):
    tiers = [{"type": "cpu", "size": "1MiB"}, store.config(prefix=prefix)]
    return {"tiers": tiers, "chunk_tokens": 8, "backing": {"call_seconds": 1}, "lookup_seconds": 2}


@pytest.fixture
def saved(config):
    with kvplug.Cache(config) as cache:
        engine = MockEngine(cache)
        engine.save(REQUEST), cache.flush(), cache.clear(tier="cpu")
        yield cache, engine, [bytes(key) for key in engine.models[0].chunk_keys(engine.keys(REQUEST))]
        assert_idle(cache, 30)


def test_two_servers_with_nothing_else_in_common_share_a_prefix(config, capfd):
    with (
        ServerProcess(config) as one,
        ServerProcess(config) as other,
        kvplug.Cache(one.config) as here,
        kvplug.Cache(other.config) as there,
    ):
        writer, reader = MockEngine(here, tp_size=2), MockEngine(there, tp_size=2)
        assert (reader.load(REQUEST), writer.save(REQUEST), here.flush(), reader.load(REQUEST)) == (0, 64, None, 64)
        assert there.status().tiers[1].details["read_chunks"] == 16
        command = [sys.executable, "-m", "kvplug.cli", "verify", "--config", one.config_file]
        assert "16 good" in subprocess.check_output(command, text=True)
        here.clear(), there.clear(tier="cpu")
        assert reader.load(REQUEST) == 0
        assert PASSWORD not in repr(here.status()) + "".join(capfd.readouterr())


def test_a_value_that_is_corrupted_is_a_miss_and_is_repaired(saved, config, open_tier):
    (cache, engine, _), tier = saved, open_tier(config["tiers"][1])
    check_damaged_values_miss_and_are_repaired(cache, engine, tier, REQUEST)


def test_a_value_that_is_evicted_between_lookup_and_read(saved, config, open_tier, monkeypatch):
    (cache, engine, keys), tier = saved, open_tier(config["tiers"][1])
    read = type(tier).read
    with monkeypatch.context() as patch:
        patch.setattr(type(tier), "read", lambda *arguments: (tier.delete([keys[2]]), read(*arguments))[1])
        assert (engine.load(REQUEST), cache.status().tiers[1].details["vanished_chunks"]) == (16, 1)
    engine.save(REQUEST), cache.flush(), cache.clear(tier="cpu")
    assert engine.load(REQUEST) == 64


def test_a_store_that_is_stopped_costs_misses_also_at_the_start(saved, store, config, caplog):
    cache, engine, _ = saved
    store.pause()
    try:
        assert (engine.load(REQUEST), engine.save(MockRequest([1] * 8))) == (0, 8)
        assert not cache.status().tiers[1].healthy
        late = kvplug.Cache(config)
    finally:
        store.resume()
    with late:
        assert "is down, and will be tried again" in caplog.text
        for each in engine, MockEngine(late):
            wait_until(lambda: each.load(REQUEST) == 64)  # noqa: B023
    assert PASSWORD not in caplog.text
    if hasattr(store, "wait_until_whole"):
        store.wait_until_whole()


def test_wrong_credentials_are_one_clear_error(config, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-s3cr3t")
    tier = {name: value.replace(PASSWORD, "wrong-s3cr3t") for name, value in config["tiers"][1].items()}
    with pytest.raises(kvplug.ConfigError, match=r"tiers\[0\]: .* refuses the credentials") as raised:
        kvplug.Cache({"tiers": [tier]})
    assert "s3cr3t" not in str(raised.value)


def test_a_clear_takes_none_of_a_neighbours(store, prefix, open_tier):
    tier, neighbour = (open_tier(store.config(prefix=each)) for each in (prefix, f"{prefix}/0a"))
    keys = [number.to_bytes(56, "little") for number in range(3)]
    tier.write(keys, [[memoryview(b"value")]] * len(keys))
    neighbour.write(keys[:1], [[memoryview(b"value")]])
    assert sorted(tier.keys()) == sorted(keys)
    tier.clear(b"")
    assert (list(tier.keys()), neighbour.contains(keys[:1])) == ([], [True])
