"""Each dependency of the core, the extras and the tiers, in real use."""

import json
import mmap
import os
import random
import re
import subprocess
import sys
import urllib.request
from contextlib import closing
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import pytest
import stores
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test
from mooncake_store import MooncakeStore

import kvplug
from kvplug import _native
from kvplug.cli import app
from kvplug.config import Choice
from kvplug.plugins import Kind, Plugins
from kvplug.testing import ServerProcess, stateful, wait_until
from kvplug.testing.conformance import TierSuite

ROOT = Path(__file__).parents[2]
COMMANDS = [command.name or command.callback.__name__.replace("_", "-") for command in app.registered_commands]
POOL = {"type": "cpu", "size": "4MiB"}
BLOCK_BYTES, BLOCKS, TOKENS = 8192, 8, 32


class Device(NamedTuple):
    type: str


class BytesKV(kvplug.PagedKV):
    """Blocks in a mapping, since these Pythons have no torch. The rest of a copy's path is the real one."""

    def __init__(self, data):
        self.device, self.block_count = Device("cpu"), BLOCKS
        self.layout = kvplug.Layout(
            block_size=TOKENS // BLOCKS, block_bytes=BLOCK_BYTES, dtype="bfloat16", arrangement=""
        )
        self._host = _native.HostMemory(data)
        self._memory = _native.BlockMemory([(self._host.address, len(data), 0, BLOCK_BYTES, BLOCK_BYTES)], BLOCKS)

    def _check_in_place(self):
        pass


def store_and_load(cache, *, drop_from_pool):
    original = bytes(random.Random(0).choices(range(4), k=BLOCKS * BLOCK_BYTES))  # so that lz4 shrinks it
    data = mmap.mmap(-1, len(original))
    data[:] = original
    model = cache.register("model", revision="1", kv=BytesKV(data), chunk_tokens=8)
    keys = model.keys(range(TOKENS))
    assert model.store(keys, range(BLOCKS)).result().tokens == TOKENS
    cache.flush()
    if drop_from_pool:
        cache.clear(tier="cpu")
    data[:] = bytes(len(data))
    with model.lookup(keys, seconds=30) as hit:
        assert model.retrieve(hit, range(BLOCKS)).result().tokens == TOKENS
    assert data[:] == original
    assert not cache.status().faults


@pytest.fixture(scope="session")
def valkey():
    with closing(stores.Valkey()) as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with closing(stores.SeaweedS3()) as server:
        yield server


def metrics(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
        return reply.read().decode()


def open_tier(config):
    options = {name: value for name, value in config.items() if name != "type"}
    return closing(Plugins().create(Kind.TIER, Choice(config["type"], options)))


def test_the_installed_package_is_the_one_under_test():
    assert Path(kvplug.__file__).is_relative_to(sys.prefix)


def test_every_module_of_every_package_compiles():
    """Also the engines' adapters, which cannot be imported here."""
    paths = list(Path(kvplug.__file__).parents[1].glob("kvplug*/**/*.py"))
    assert any("kvplug_vllm" in path.parts for path in paths)
    for path in paths:
        compile(path.read_bytes(), path, "exec")


def test_keys_are_the_same_on_every_python():
    """The vector is that of tests/core/test_keys.py."""
    with kvplug.Cache({"tiers": [POOL]}) as cache:
        kv = kvplug.Layout(block_size=16, block_bytes=64, dtype="bfloat16", arrangement="a")
        model = cache.register("模型", revision="r", kv=kv, settings={"b": [1, 0.5], "a": None})
        keys = model.keys(range(512), salt="s", tags={"z": "Z", "lora": "LORA", "a": "A"})
        assert str(model.chunk_keys(keys)[1]) == (
            "20478f60269006b74adc6195586b389edce9b9923b925532-"
            "0941f8b02c1ed3f674d5ba325c30318371ec5dc97e266571a7ff14df3ec6f5fe"
        )


@pytest.mark.parametrize("hasher", ["sha256", "blake3"])
def test_a_cache_in_this_process(hasher):
    with kvplug.Cache({"tiers": [POOL], "hasher": hasher}) as cache:
        store_and_load(cache, drop_from_pool=False)


@pytest.mark.parametrize("kind", ["disk", "gds"])
def test_a_server_with_a_disk_and_metrics(cli, tmp_path, kind):
    port = stores.free_port()
    disk = {"type": kind, "path": str(tmp_path), "size": "16MiB"}
    config = {"tiers": [POOL, disk], "plugins": [{"type": "metrics", "port": port}]}
    with ServerProcess(config) as server:
        flags = "--config", server.config_file
        assert json.loads(cli("status", *flags, "--wait", 30, "--json"))["ok"]
        with kvplug.Cache(server.config) as cache:
            store_and_load(cache, drop_from_pool=True)
            wait_until(lambda: re.search(rf'kvplug_hit_tokens_total{{.*"{kind}".*}} {TOKENS}', metrics(port)), 30)
        assert re.search(r"cpu .* 4 MiB", cli("status", *flags))
        assert f"{kind}: 4 good, 0 damaged" in cli("verify", *flags)
        assert re.search(rf"^ok .*{kind}", cli("doctor", *flags), re.MULTILINE)
        assert f"Cleared all models from tier '{kind}'" in cli("clear", *flags, "--tier", kind)
        assert f"{kind}: 0 good" in cli("verify", *flags)
        assert server.stop() == 0


def test_a_private_server():
    with kvplug.Cache({"tiers": [POOL]}, private_server=f"pythons-{os.getpid()}") as cache:
        store_and_load(cache, drop_from_pool=False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("kvplug.toml", '[[tiers]]\ntype = "cpu"\nsize = "3MiB"\n'),
        ("kvplug.yaml", "tiers:\n  - type: cpu\n    size: 3MiB\n"),
    ],
    ids=["toml", "yaml"],
)
def test_config_files(cli, name, text):
    Path(name).write_text(text)
    with kvplug.Cache(name) as cache:
        assert cache.status().tiers[0].capacity_bytes == 3 * 2**20
    Path(name).write_text(text.replace("size", "sise"))
    assert "tiers[0]: unknown key 'sise'" in cli("serve", "--config", name, "--address", "ipc://cache.sock", status=1)


def test_the_list_of_commands_and_the_version(cli):
    listed = cli("--help")
    assert [command for command in COMMANDS if command not in listed] == []
    assert cli("--version") == f"kvplug {kvplug.__version__} (CPU-only build)\n"
    assert "No such option" in cli("status", "--absent", status=2)
    assert "Missing argument" in cli("launch-args", status=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_help(cli, command):
    assert f"Usage: kvplug {command} " in cli(command, "--help")


def test_every_plugin_loads(cli):
    found = json.loads(cli("plugins", "--json"))
    assert [plugin for plugin in found if plugin["error"]] == []
    assert len({plugin["distribution"] for plugin in found}) == 1 + len(list(ROOT.glob("plugins/*/pyproject.toml")))
    assert "kvplug-storage-disk" in cli("plugins")


def test_launch_args(cli):
    assert "KVPlugConnector" in cli("launch-args", "vllm")


def test_simulate_with_a_plot(cli):
    Path("trace.jsonl").write_text('{"input_length": 1024, "hash_ids": [1, 2]}\n' * 4)
    assert "75.0" in cli("simulate", "trace.jsonl", "--blocks", 2, "--blocks", 4, "--plot", "hits.png")
    assert Path("hits.png").read_bytes().startswith(b"\x89PNG")


def test_a_new_plugin_passes_its_own_tests(cli):
    cli("new-plugin", "example")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "example"], check=True)


def test_the_state_machine_that_plugins_test_with():
    run_state_machine_as_test(stateful.ServiceMachine, settings=settings(stateful.SETTINGS, max_examples=5))


class TestRemoteTiers(TierSuite):
    @pytest.fixture(params=["valkey", "s3"])
    def tier(self, request):
        with open_tier(request.getfixturevalue(request.param).config(prefix=os.urandom(4).hex())) as tier:
            yield tier


@pytest.mark.parametrize("store", ["valkey", "s3"])
def test_kv_through_a_remote_tier(request, store):
    with kvplug.Cache({"tiers": [POOL, request.getfixturevalue(store).config()]}) as cache:
        store_and_load(cache, drop_from_pool=True)


def test_kv_through_mooncake():
    if sys.version_info >= (3, 14):  # for which Mooncake has no wheel
        with pytest.raises(kvplug.ConfigError, match="set `python` to a Python that has it"):
            open_tier({"type": "mooncake", "master": "127.0.0.1:1", "timeout_seconds": 25})
    else:
        with MooncakeStore() as store, kvplug.Cache({"tiers": [POOL, store.config(timeout_seconds=25)]}) as cache:
            store_and_load(cache, drop_from_pool=True)


def test_s3_credentials_from_a_profile(s3, monkeypatch):
    Path("credentials").write_text(f"[kv]\naws_access_key_id = test\naws_secret_access_key = {stores.PASSWORD}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "credentials")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(kvplug.ConfigError, match="refuses the credentials"):
        open_tier(s3.config())
    with open_tier(s3.config(profile="kv")) as tier:
        assert tier.write([b"k"], [[memoryview(b"v")]]) == [True]


THROUGH_CUFILE = """
import mmap, os
from kvplug._native import HostMemory
from kvplug_storage_gds.library import CuFile

library, memory = CuFile(strict=False), HostMemory(mmap.mmap(-1, 4096))
descriptor, memory.buffer[:] = os.open("chunk", os.O_CREAT | os.O_RDWR), b"kv" * 2048
library.move(descriptor, memory.address, 4096, 4096, 0, writing=True)
memory.buffer[:] = bytes(4096)
library.move(descriptor, memory.address, 4096, 4096, 0, writing=False)
assert memory.buffer[:] == os.read(descriptor, 4096) == b"kv" * 2048
"""


def test_a_file_through_libcufile(tmp_path):
    """On host buffers and with the same mock as `make test-cufile`."""
    folder = ROOT / "plugins/storage_gds/tests/cufile"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "mock.so", folder / "mock.c", "-ldl"], check=True)
    variables = {
        "LD_LIBRARY_PATH": str(distribution("nvidia-cufile").locate_file("nvidia/cu13/lib")),
        "LD_PRELOAD": str(tmp_path / "mock.so"),
        "CUFILE_MOCK_UDEV": str(folder / "udev-ext4.txt"),
    }
    subprocess.run([sys.executable, "-c", THROUGH_CUFILE], env={**os.environ, **variables}, check=True)


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_an_encrypted_disk(tmp_path, monkeypatch, codec):
    monkeypatch.setenv("KEY", "5a" * 32)
    disk = {"type": "disk", "path": str(tmp_path), "size": "16MiB", "codec": codec, "encryption_key_env": "KEY"}
    with kvplug.Cache({"tiers": [POOL, disk]}) as cache:
        store_and_load(cache, drop_from_pool=True)
