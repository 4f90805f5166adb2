"""`kvplug launch-args`, and how adapters read what it prints."""

import json
import shlex
import subprocess

import pytest
import yaml
from typer.testing import CliRunner

import kvplug
from kvplug.cli import app
from kvplug.connector import Weights, inline_config, revision_of


def printed(*arguments):
    return CliRunner().invoke(app, ["launch-args", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "it's $a `file`.toml").write_text("chunk_tokens = 48\nrevision = 'in the file'")
    return file


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_flags_survive_a_shell_and_lead_to_the_config(file, engine, monkeypatch):
    monkeypatch.chdir(file.parent)
    line = printed(engine, "--config", file.name)
    flags = subprocess.check_output(f"printf '%s\\n' {line}", shell=True, text=True).splitlines()
    assert flags == json.loads(printed(engine, "--config", file, "--json"))
    settings = json.loads(flags[-1])
    assert inline_config({"config": settings.get("kv_connector_extra_config", settings)["config"]}).chunk_tokens == 48
    assert "config" not in json.loads(shlex.split(printed(engine))[-1])


@pytest.mark.parametrize(
    ("role", "roles"), [("prefill", ["kv_producer", "kv_both"]), ("decode", ["kv_consumer", "kv_producer"])]
)
def test_each_engine_of_a_pair_lists_nixl_first(file, role, roles):
    settings = json.loads(shlex.split(printed("vllm", "--role", role, "--config", file))[-1])
    nixl, own = settings["kv_connector_extra_config"]["connectors"]
    assert (nixl["kv_connector"], [nixl["kv_role"], own["kv_role"]]) == ("NixlConnector", roles)
    assert inline_config(own["kv_connector_extra_config"]).chunk_tokens == 48


def test_tensorrt_llm_gets_yaml(file):
    text = printed("trtllm", "--config", file)
    assert yaml.safe_load(text)["kv_connector_config"]["connector_module"] == "kvplug_trtllm"
    assert shlex.split(text.splitlines()[0])[1] == f"KVPLUG_CONFIG={file}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["vlm"], "nearest is 'vllm'"),
        (["vllm", "--role", "both"], "it has prefill and decode"),
        (["sglang", "--role", "decode"], "no role 'decode'$"),
        (["transformers"], "no flags"),
        (["vllm", "--config", "no.toml"], "cannot read"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(kvplug.ConfigError, match=message):
        printed(*arguments)


def test_without_the_adapter_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr("kvplug.plugins.discovery.entry_points", lambda group: [])
    with pytest.raises(kvplug.ConfigError, match=r"pip install \./plugins/vllm.*does not install the engine"):
        printed("vllm")


def test_inline_settings(file, monkeypatch):
    monkeypatch.setenv("KVPLUG_CONFIG", str(file))
    found = [inline_config(inline) for inline in ({}, {"revision": "inline"}, {"chunk_tokens": 8})]
    assert [(each.chunk_tokens, each.revision) for each in found] == [(48, "in the file"), (48, "inline"), (8, None)]
    assert [revision_of(each, [Weights("absent")], "7") for each in found[1:]] == ["inline", "run 7"]
    with pytest.raises(kvplug.ConfigError, match="belong in it: server"):
        inline_config({"config": str(file), "server": "x"})
