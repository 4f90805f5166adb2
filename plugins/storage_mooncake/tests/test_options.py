"""Wrong settings. None of these gets as far as running Mooncake."""

import venv

import pytest

import kvplug
from kvplug_storage_mooncake import options


def open_cache(**settings):
    return kvplug.Cache({"tiers": [{"type": "mooncake", "master": "127.0.0.1:1", **settings}]})


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        *(({"master": text}, "write it as HOST:PORT") for text in ("host", "host:0", "host:70000", "etcd://host:2379")),
        ({"local_host": "host:1"}, "local_host: give a name"),
        *(({"prefix": text}, "prefix: use only") for text in ("", "a@b", "a|b")),
        ({"protocol": "rmda"}, "'rdma'"),
        ({"protocol": "rdma"}, "lists no RDMA device"),
        ({"rdma_devices": ["mlx5_0"]}, 'needs protocol = "rdma"'),
        ({"replicas": 0}, "replicas"),
        ({"timeout_seconds": 60}, "timeout_seconds"),
        ({"python": "/absent/python"}, "python: cannot run /absent/python"),
    ],
    ids=str,
)
def test_a_wrong_setting_is_one_clear_error(settings, complaint, monkeypatch, tmp_path):
    monkeypatch.setattr(options, "_RDMA_DEVICES", tmp_path)
    with pytest.raises(kvplug.ConfigError, match=rf"tiers\[0\].*{complaint}"):
        open_cache(**settings)


def test_an_unknown_rdma_device(monkeypatch, tmp_path):
    monkeypatch.setattr(options, "_RDMA_DEVICES", tmp_path)
    (tmp_path / "mlx5_0").mkdir()
    with pytest.raises(kvplug.ConfigError, match=r"no 'mlx5_1' \(this machine has mlx5_0\)"):
        open_cache(protocol="rdma", rdma_devices=["mlx5_0", "mlx5_1"])


def test_a_python_without_mooncake(tmp_path):
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(kvplug.ConfigError, match=r"cannot import Mooncake.*install mooncake-transfer-engine-non-cuda"):
        open_cache(python=str(tmp_path / "bin/python"), timeout_seconds=25)


def test_a_missing_system_library(tmp_path, monkeypatch):
    (tmp_path / "mooncake.py").write_text("raise ImportError('libibverbs.so.1: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(kvplug.ConfigError, match=r"libibverbs\.so\.1.*needs the system's libibverbs"):
        open_cache(timeout_seconds=25)
