"""An encrypted tier shows no KV, and serves only what it encrypted itself under that name."""

import hmac
import shutil
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import kvplug
from kvplug._native import checksum
from kvplug.testing import MockEngine, MockRequest, wait_until

REQUEST = MockRequest(range(64), "alice")
FIRST, SECOND = bytes(range(32)), bytes(range(1, 33))
DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    monkeypatch.setenv("FIRST", FIRST.hex())
    monkeypatch.setenv("SECOND", SECOND.hex().upper() + "\n")  # as a mounted secret ends


def under(disk, *variables):
    return disk | {"encryption_key_env": variables[0] if len(variables) == 1 else list(variables)}


def with_right_checksum(value):
    """As someone would who changes a chunk on purpose."""
    return bytes(value[:4088]) + checksum([bytes(value[:4088])]).to_bytes(8, "little") + bytes(value[4096:])


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_no_kv_is_readable_and_the_format_is_as_documented(start, disk, files, codec):
    def store_text(tier):
        (model,) = (engine := MockEngine(cache := start(tier | {"codec": codec}))).models
        engine.overwrite(range(4))  # which a codec can shrink
        model.store(engine.keys(MockRequest(range(16), "alice")), range(4)).result(), cache.flush()
        return engine, [path.read_bytes() for path in files()]

    engine, plain = store_text(disk)
    shutil.rmtree(disk["path"])
    engine, values = store_text(under(disk, "FIRST"))
    assert len({value[1424:1456] for value in values}) == 2
    for value, expected in zip(values, plain, strict=True):
        nonce, tag, payload = value[1424:1456], value[1456:1472], value[4096:]
        assert (len(payload) < 4096, value[104:112]) == (codec == "lz4", bytes(8))
        assert value[1416:1424] == hmac.digest(FIRST, b"kvplug key id", "sha256")[:8]
        assert not any(expected[at : at + 8] in payload for at in range(4096, len(expected) - 8))
        own_key = hmac.digest(FIRST, b"kvplug chunk key" + nonce, "sha256")
        assert AESGCM(own_key).decrypt(nonce[:12], payload + tag, value[:1456]) == expected[4096:]
    (model,) = (engine := MockEngine(start(under(disk, "FIRST")))).models
    engine.memory[model.rank]["kv"].zero_()
    assert model.get(engine.keys(MockRequest(range(16), "alice")), range(4)).result() == [True, True]
    assert engine.memory[model.rank]["kv"][:, :4].contiguous().numpy().tobytes() == b"\xa5" * 8192


@pytest.mark.parametrize(("folder", "variables"), [("folder-v2", ()), ("folder-v2-encrypted", ("FIRST",))])
def test_the_samples_of_format_2_hit(start, disk, folder, variables):
    """Every later release must read these folders. Never write them again."""
    shutil.copytree(DATA / folder, disk["path"])
    engine = MockEngine(cache := start(under(disk, *variables) if variables else disk))
    assert engine.load(MockRequest(range(16), "alice")) == engine.load(MockRequest(range(16))) == 16
    found = {(it.model, it.revision, it.tenant, it.chunks) for it in cache.list_chunks(tier="disk").counts}
    assert found == {("mock", "1", tenant, 2) for tenant in ("", kvplug.tenant_label("alice"))}


@pytest.mark.parametrize("change", [5000, 8191, 8, 112, 125, 140, 1416, 1430, 1460, "swapped", "renamed", "plain"])
def test_a_changed_chunk_is_a_miss_and_is_mended(start, disk, files, change):
    MockEngine(start(disk if change == "plain" else under(disk, "FIRST"))).save(REQUEST)
    start()
    values = [bytearray(path.read_bytes()) for path in files()]
    for path, value, other in zip(files(), values, values[1:] + values[:1], strict=True):
        if isinstance(change, int):
            value[change] ^= 3
        elif change != "plain":
            value = other if change == "swapped" else other[:16] + value[16:72] + other[72:]
        path.write_bytes(with_right_checksum(value))
    engine = MockEngine(cache := start(under(disk, "FIRST")))
    assert (engine.load(REQUEST), cache.status().tiers[1].details["damaged_chunks"]) == (0, 8)
    engine.save(REQUEST)
    assert MockEngine(start(under(disk, "FIRST"))).load(REQUEST) == 64


@pytest.mark.parametrize("reader", ["another key", "no key"])
def test_a_wrong_key_gives_counted_misses_and_one_line_and_deletes_nothing(start, disk, files, caplog, reader):
    MockEngine(start(under(disk, "FIRST"))).save(REQUEST)
    engine = MockEngine(cache := start(under(disk, "SECOND") if reader == "another key" else disk))
    assert engine.load(REQUEST) == engine.load(REQUEST) == 0
    assert cache.status().faults == {"decrypting a chunk of tier 'disk'": 8}
    (line,) = caplog.messages
    assert "encryption_key_env" in line
    assert MockEngine(start(under(disk, "FIRST"))).load(REQUEST) == 64


def test_storing_replaces_a_plain_chunk_without_a_lookup(start, disk):
    MockEngine(start(disk)).save(REQUEST)
    (model,) = (engine := MockEngine(start(under(disk, "FIRST")))).models
    assert not any(model.exists(engine.keys(REQUEST)))
    engine.save(REQUEST)
    assert MockEngine(start(under(disk, "FIRST"))).load(REQUEST) == 64


def test_a_new_key_comes_first_and_the_old_one_still_reads(start, disk):
    MockEngine(start(under(disk, "FIRST"))).save(REQUEST)
    engine = MockEngine(start(under(disk, "SECOND", "FIRST")))
    assert engine.load(REQUEST) == engine.save(later := MockRequest(range(1, 65))) == 64
    engine = MockEngine(cache := start(under(disk, "SECOND")))
    assert (engine.load(REQUEST), engine.load(later)) == (0, 64)
    wait_until(lambda: cache.status().tiers[1].healthy)


@pytest.mark.parametrize(
    ("table", "value", "message"),
    [
        ({"encryption_key_env": "UNSET"}, "", "UNSET is not set"),
        ({"encryption_key_env": ["FIRST", "BAD"]}, "ab" * 16, "BAD must hold 64 hex digits, but has 32 characters"),
        ({"encryption_key_env": "BAD"}, "ab" * 31 + "zz", "no hex digit"),
        ({"encryption_key_env": "ab" * 32}, "", "not the key"),
        ({"encryption_key_env": "12" * 32}, "", "name of the variable"),
        ({"encryption_key_env": ""}, "", "name of the variable"),
        ({"encryption_key_env": []}, "", "name of the variable"),
        ({"encryption_key_env": None}, "", "name of the variable"),
        ({"encryption_key_env": "FIRST", "type": "gds"}, "", "'gds' cannot be encrypted"),
    ],
)
def test_a_key_that_cannot_be_used_stops_the_start_and_is_not_shown(start, disk, monkeypatch, table, value, message):
    monkeypatch.setenv("BAD", value)
    with pytest.raises(kvplug.ConfigError, match=message) as failure:
        start(disk | table)
    assert "abab" not in str(failure.value)
    assert "1212" not in str(failure.value)
