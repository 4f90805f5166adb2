"""Each of the doctor's failures, provoked, beside a setup that passes."""

import json
import tempfile
from contextlib import closing

import pytest
import stores
import torch
from typer.testing import CliRunner

import kvplug
from kvplug.cli import app
from kvplug.cli.doctor import checks, machine
from kvplug.client.copiers import Copy
from kvplug.testing import MockEngine, MockRequest, wait_until

POOL = {"type": "cpu", "size": "16MiB"}


@pytest.fixture
def doctor(tmp_path, tmp_path_factory, monkeypatch):
    """What is not ok, by check, as "state: detail: remedy"."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(machine, "has_driver", lambda: False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("t")))  # so that it finds no other server

    def run(**config):
        (path := tmp_path / "kvplug.json").write_text(json.dumps(config))
        result = CliRunner().invoke(app, ["doctor", "--config", str(path), "--json"], catch_exceptions=False)
        report = json.loads(result.stdout)
        run.passed = {check["check"]: check["detail"] for check in report["checks"] if check["state"] == "ok"}
        found = [check for check in report["checks"] if check["state"] != "ok"]
        assert all(check["remedy"] for check in found)
        assert result.exit_code == (not report["ok"]) == any(check["state"] == "failed" for check in found)
        return {check["check"]: "{state}: {detail}: {remedy}".format(**check) for check in found}

    return run


def only(found, check, *words):
    assert list(found) == [check], found
    assert all(word in found[check] for word in words), found


def test_a_sound_setup_passes_and_is_left_as_it_was(doctor, start_server, tier, tmp_path):
    server = start_server(below=[tier])
    with kvplug.Cache(server.config) as cache:
        (engine := MockEngine(cache)).save(MockRequest(range(8)))
        cache.flush()
        assert doctor(**json.loads(server.config_file.read_text())) == {}
        assert {"config", "plugins", "engine transformers", "extension", "gpu", "socket", "memory", "tier mock"} <= set(
            doctor.passed
        )
        assert (len(tier.stored()), len(tier.calls("delete")), engine.load(MockRequest(range(8)))) == (1, 1, 8)
    files = [{"type": kind, "path": str(tmp_path / kind), "size": "1MiB"} for kind in ("disk", "gds")]
    assert doctor(tiers=[POOL, *files]) == {}
    assert "plain file I/O" in doctor.passed["tier gds"]
    assert CliRunner().invoke(app, ["doctor"]).stdout.startswith("ok      config: the defaults")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"chunk_token": 8}, "chunk_tokens"),
        ({"eviction": "resue"}, "reuse"),
        ({"hasher": "md5"}, "md5"),
        ({"tiers": ["dsk"]}, "disk"),
        ({"tiers": [POOL, POOL]}, "only come first"),
        ({"tiers": [POOL, {"type": "disk", "path": "p", "size": "1GiB", "drect": True}]}, "direct"),
        ({"tiers": [{"type": "cpu", "size": "much"}]}, "Correct that setting"),
        ({"plugins": [{"type": "metrics", "prot": 1}]}, "port"),
    ],
)
def test_config(doctor, config, named):
    only(doctor(**config), "config", "failed", named)


def test_an_observer_that_cannot_start(doctor, tmp_path):
    assert doctor(plugins=[{"type": "metrics", "port": stores.free_port()}]) == {}
    only(
        doctor(plugins=[{"type": "trace", "path": str(tmp_path / "absent/t")}]), "observers", "failed", "cannot record"
    )


def test_a_broken_plugin(doctor, install_plugin):
    module = install_plugin("needy", "import absent_library")
    only(doctor(), "plugin needy", "warning", "absent_library", module)
    assert "failed" in doctor(tiers=["needy"])["config"]


def test_an_untested_engine(doctor, monkeypatch):
    versions = {"vllm": "0.35.2+cpu", "sglang": "1.0.1", "transformers": "5.1.0"}
    monkeypatch.setattr(checks, "version", lambda name, real=checks.version: versions.get(name) or real(name))
    assert doctor() == {}
    versions["vllm"] = "0.350.0"
    only(doctor(), "engine vllm", "warning", "0.350.0", "Install version 0.32 or", "0.36")


def test_an_extension_that_copies_nothing(doctor, monkeypatch):
    monkeypatch.setattr(Copy, "run", lambda *_: None)
    only(doctor(), "extension", "failed", "did not come back", "Reinstall")


def test_gpus(doctor, monkeypatch):
    monkeypatch.setattr(machine, "has_driver", lambda: True)
    only(doctor(), "gpu", "warning", "torch sees no GPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(kvplug, "with_cuda", False)
    only(doctor(), "gpu", "warning", "CPU-only", "nvcc")
    monkeypatch.setattr(kvplug, "with_cuda", True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    choose = machine.choose_copier
    monkeypatch.setattr(machine, "choose_copier", lambda _, *rest: choose(torch.device("cpu"), *rest))
    only(doctor(), "gpu", "failed", "self-test on cuda:0", "CUDAARCHS")


def test_memory(doctor, monkeypatch):
    only(doctor(tiers=[{"type": "cpu", "size": "900TiB"}]), "memory", "failed", "900 TiB exceeds")
    monkeypatch.setattr(machine, "free_memory", lambda: 2**20)
    only(doctor(tiers=[POOL]), "memory", "warning", "1 MiB that is free")
    monkeypatch.setattr(machine, "memory_limit", lambda: 17 * 2**20)
    only(doctor(tiers=[POOL]), "memory", "failed", "17 MiB")


def test_the_socket(doctor, start_server, tier):
    only(doctor(server="tcp://127.0.0.1:1"), "socket", "failed", "ipc://")
    server = start_server(below=[tier])
    with kvplug.Cache(server.config) as cache:
        only(doctor(**server.config, eviction="reuse"), "socket", "warning", "eviction")
        tier.misbehave(contains="raise")
        engine = MockEngine(cache)
        wait_until(lambda: engine.load(MockRequest(range(8))) or not cache.status().tiers[1].healthy)
        only(doctor(**server.config), "the server's tier mock", "failed")
    server.stop()
    only(doctor(**server.config), "socket", "failed", "no server is running", "kvplug serve")


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"write": "raise"}, "told to fail"),
        ({"read": "lie"}, "did not come back"),
        ({"read": "hang"}, "no answer within"),
    ],
)
def test_a_failing_tier(doctor, tier, fault, named):
    tier.misbehave(**fault)
    only(doctor(tiers=[POOL, tier.config], backing={"call_seconds": 0.3}), "tier mock", "failed", named)
    tier.misbehave()
    wait_until(lambda: not tier.stored())


def test_real_tiers_that_cannot_work(doctor, tmp_path):
    (tmp_path / "file").touch()
    only(doctor(tiers=[{"type": "disk", "path": str(tmp_path / "file"), "size": "1GiB"}]), "tier disk", "cannot keep")
    gds = {"type": "gds", "path": str(tmp_path), "size": "1GiB", "require_direct": True}
    only(doctor(tiers=[gds]), "tier gds", "failed", "require_direct")
    found = doctor(tiers=[{"type": "valkey", "url": f"redis://:hunter2@127.0.0.1:{stores.free_port()}"}])
    only(found, "tier valkey", "failed", "store is running")
    assert "hunter2" not in found["tier valkey"]


def test_a_valkey_that_would_never_evict(doctor):
    with closing(stores.Valkey("--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru")) as valkey:
        only(doctor(tiers=[POOL, valkey.config()]), "tier valkey", "warning", "volatile-lru", "expire_seconds")
        assert doctor(tiers=[POOL, valkey.config(expire_seconds=60)]) == {}
        valkey.run("config", "set", "maxmemory", 1)
        only(doctor(tiers=[POOL, valkey.config()]), "tier valkey", "failed", "is full", "allkeys-lru")


def test_an_encryption_key_that_is_not_set(doctor, tmp_path, monkeypatch):
    disk = {"type": "disk", "path": str(tmp_path / "disk"), "size": "1MiB", "encryption_key_env": "DOCTORS_KEY"}
    only(doctor(tiers=[POOL, disk]), "tier disk", "failed", "DOCTORS_KEY is not set", "they were stored with")
    monkeypatch.setenv("DOCTORS_KEY", "ab" * 32)
    assert doctor(tiers=[POOL, disk]) == {}
