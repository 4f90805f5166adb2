"""`kvplug config`."""

import json
import re

import pytest
from typer.testing import CliRunner

import kvplug
from kvplug.assembly import check_plugins
from kvplug.cli import app

LMCACHE = """
chunk_size: 128
local_cpu: true
max_local_cpu_size: 0.5
local_disk: "file:///data/lm/"
max_local_disk_size: 500
remote_url: "redis://user:hunter2@cache:6379"
remote_serde: cachegen
cache_policy: LRU
save_unfull_chunk: True
lookup_timeout_ms: 500
blocking_timeout_secs: 7
enable_p2p: false
enable_blending: true
extra_config: {valkey_database: 2, "odd\\nkey": hunter2}
"""


def run(*arguments):
    return CliRunner().invoke(app, ["config", *map(str, arguments)], catch_exceptions=False)


def test_each_setting_has_its_source(env, file, tmp_path):
    path = file("tails: true\ntiers: [cpu, {type: disk, path: '${FOLDER}/kv', size: 1GiB}]\nplugins: [metrics]")
    env(FOLDER="data", KVPLUG_CHUNK_TOKENS=64, KVPLUG_SIZE="2GiB", KVPLUG_SERVR="x")
    found = json.loads(run("--config", path, "--json").stdout)
    expected = {
        "tails": (True, "file", []),
        "hasher": ("sha256", "default", []),
        "chunk_tokens": (64, "environment", ["KVPLUG_CHUNK_TOKENS"]),
        "tiers[0].size": (2**31, "environment", ["KVPLUG_SIZE"]),
        "tiers[1].path": (str(tmp_path / "data/kv"), "file", ["FOLDER"]),
        "plugins[0].type": ("metrics", "file", []),
        "plugins[0].port": (9400, "default", []),
    }
    assert {key: tuple(found["settings"][key].values())[:3] for key in expected} == expected
    assert (found["file"], "KVPLUG_SERVER" in found["warnings"][0]) == (str(path), True)
    table = run("--config", path).stdout
    assert re.search(r"tiers\[0\]\.size +2 GiB +KVPLUG_SIZE", table)
    assert re.search(r'data/kv" +file, with FOLDER', table)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_no_secret_is_shown(env, file, flags):
    env(PW="hunter1/", URL="redis://u:hunter 2@host", API_TOKEN="hunter3", KVPLUG_TIERS_1_SECRET_KEY="hunter4")
    path = file("""
model_name: "\\e[31m:smile:"
tiers:
- {type: valkey, url: ["redis://:${PW}@host", "${URL}"], password_env: THE_NAME}
- {type: absent, header: "Bearer ${API_TOKEN}", more: {password: 12345678}, url: "https://host/?sig=hunter5",
   connection: "host=db password=hunter6", access_key: hunter7, password_env: hunter-8}
""")
    output = run("--config", path, *flags).output
    assert not re.search("hunter|12345678|\x1b", output)
    assert all(part in output for part in ("redis://***@host", "Bearer ***", "THE_NAME", "host=db", ":smile:"))


def test_a_translation_is_a_valid_config(file):
    printed = run("--from-lmcache", file(LMCACHE)).stdout
    check_plugins(config := kvplug.load_config(file(printed, "kvplug.toml")))
    assert (config.chunk_tokens, config.tails, config.lookup_seconds, config.backing.call_seconds) == (
        128,
        True,
        0.5,
        7,
    )
    assert config.tiers == [
        {"type": "cpu", "size": "0.5GiB"},
        {"type": "disk", "path": "/data/lm/", "size": "500GiB"},
        {"type": "valkey", "url": "redis://cache:6379/2"},
    ]
    assert re.findall(r"Not translated: (\w+)", printed) == ["remote_serde", "enable_blending", "extra_config"]
    assert ("VALKEY_PASSWORD" in printed, "hunter2" in printed) == (True, False)


@pytest.mark.parametrize(
    ("text", "tiers", "left"),
    [
        ("remote_url: lm://host:65432", [], ["remote_url"]),
        ("local_disk: /kv\nlocal_cpu: false", [], ["local_cpu", "local_disk"]),
        ("remote_url: s3://kv.s3.eu-west-1.amazonaws.com", [{"type": "s3", "bucket": "kv", "region": "eu-west-1"}], []),
        ("gds_path: /a,/b\nuse_gds: no", [{"type": "gds", "path": "/a", "size": "100GiB", "cufile": "never"}], []),
        (
            "remote_url: mooncakestore://m:50051/\nextra_config: {protocol: tcp, global_segment_size: 5}",
            [{"type": "mooncake", "master": "m:50051", "protocol": "tcp"}],
            ["extra_config.global_segment_size"],
        ),
    ],
)
def test_stores(file, text, tiers, left):
    found = json.loads(run("--from-lmcache", file(text), "--json").stdout)
    assert found["config"]["tiers"] == [{"type": "cpu", "size": "5GiB"}, *tiers]
    assert list(found["not_translated"]) == left
    check_plugins(kvplug.load_config(found["config"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_local_cpu_size: 5GB", "max_local_cpu_size: Expected"),
        ("chunk_size: -1", "chunk_tokens: Expected"),
        ("tiers: [cpu]", "none of LMCache's keys"),
        ("[1]", "a table of keys"),
        ("", "none of LMCache's keys"),
    ],
)
def test_what_cannot_be_translated(file, text, message):
    with pytest.raises(kvplug.ConfigError, match=message):
        run("--from-lmcache", file(text))
