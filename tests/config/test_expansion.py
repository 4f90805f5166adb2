"""`${NAME}` in files, and paths with a scheme."""

import json
from pathlib import Path

import pytest

import kvplug
from kvplug.config import choices_of
from kvplug.testing import MockEngine, MockRequest
from kvplug_storage_disk.tier import Options


def disk(path):
    return {"chunk_tokens": 8, "size": "1MiB", "tiers": [{"type": "disk", "path": path, "size": "1GB"}]}


def path_in(config):
    return choices_of(kvplug.load_config(config), "tiers")[1].options(Options).path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${A}/${A}", "a/a"),
        ("${UNSET:-x}${EMPTY:-y}${A:-z}${UNSET:-}", "xya"),
        ("$${A} $$ $A ${ ${1} ${A", "${A} $$ $A ${ ${1} ${A"),
        ("${QUOTES}", '"\n[x]'),
        ("redis://${A}:${PASSWORD}@${A}:6379", "redis://a:p%40s%2Fs@a:6379"),
        ("redis://${UNSET:-u}:${A}@host", "redis://u:a@host"),
        ("redis://:pa${ss@host", "redis://:pa${ss@host"),
    ],
)
def test_expansion(env, file, caplog, text, expected):
    env(A="a", EMPTY="", QUOTES='"\n[x]', PASSWORD="p@s/s")
    found = kvplug.load_config(file(json.dumps({"tiers": [{"type": "x", "url": [text]}]}), "kv.json"))
    assert (found.tiers[0]["url"], caplog.text) == ([expected], "")


def test_numbers_are_expanded_and_comments_are_not(env, file):
    env(N=32)
    found = kvplug.load_config(file('# ${UNSET}\nchunk_tokens = "${N}"\nserver_group = "${N}"', "kv.toml"))
    assert (found.chunk_tokens, found.server_group) == (32, 32)


@pytest.mark.parametrize(("name", "problem"), [("UNSET", "not set"), ("EMPTY", "empty")])
def test_a_variable_without_a_value_is_an_error(env, file, name, problem):
    env(EMPTY="")
    with pytest.raises(kvplug.ConfigError, match=rf"kv.yaml: tiers\[0\].path: .* {name} is {problem}"):
        kvplug.load_config(file(json.dumps(disk(f"${{{name}}}/kv"))))


@pytest.mark.parametrize("password", ["x${A}y", "x${UNSET}", "$${A}"])
def test_a_password_of_the_first_release_is_kept(env, file, caplog, password):
    env(A="a")
    url = f"redis://:{password}@host"
    assert kvplug.load_config(file(json.dumps({"tiers": [{"type": "x", "url": url}]}))).tiers[0]["url"] == url
    assert "the password is taken as it is written" in caplog.text
    assert password not in caplog.text


def test_what_may_surprise_gets_a_warning(env, file, caplog):
    env(A="a")
    assert kvplug.load_config(file("revision: ${A}")).revision == "a"
    assert path_in(disk("/${A}")) == Path("/${A}")
    assert path_in(file(json.dumps(disk("/$A")))) == Path("/$A")
    for message, part in zip(caplog.messages, ["no longer hit", "only files", "write ${A}"], strict=True):
        assert part in message


@pytest.mark.parametrize("text", ["${FOLDER}/kv", "file://{folder}/kv"])
def test_a_folder_with_the_literal_name_stays_in_use_while_it_holds_chunks(env, file, tmp_path, caplog, text):
    env(FOLDER=tmp_path / "meant")
    text = text.replace("{folder}", str(tmp_path / "meant"))
    config, request = file(json.dumps(disk(text))), MockRequest(range(32))
    with kvplug.Cache(disk(tmp_path / text)) as cache:
        assert (path_in(config), caplog.text) == (tmp_path / "meant/kv", "")
        MockEngine(cache).save(request)
        cache.flush()
    with kvplug.Cache(config) as cache:
        assert MockEngine(cache).load(request) == 32
    assert "stays in use" in caplog.text


def test_schemes():
    assert path_in(disk("file:///a%20b/")) == path_in(disk("FILE://localhost/a b")) == Path("/a b")
    for text in "s3://bucket/kv", "file://host/kv":
        with pytest.raises(kvplug.ConfigError, match=r"\.path: .* is not a local path"):
            path_in(disk(text))
