"""`fingerprint = "content"` names weights by their bytes."""

import os
import shutil
import time
from pathlib import Path

import pytest

import kvplug
from kvplug.client import file_digests
from kvplug.connector import Weights, inline_config, revision_of

BY_CONTENT = {"fingerprint": "content"}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(70 * 2**20)
    return folder


def revision(folder, **config):
    return revision_of(inline_config(config), [Weights(str(folder))], "run")


def change_a_byte(folder, at):
    before = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"x", at)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_copies_agree_whatever_their_times(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    os.utime(copy / "model.safetensors", (1, 1))
    assert revision(model) != revision(copy)
    # It is part of the keys, so it must never change.
    assert revision(model, **BY_CONTENT) == revision(copy, **BY_CONTENT) == "content-22445de3244d3191af5564f863a182ee"


def test_each_changed_byte_shows_even_with_the_time_restored(model):
    seen = {revision(model, **BY_CONTENT)}
    for at in 12_345_678, 64 * 2**20, 70 * 2**20 - 5000:
        change_a_byte(model, at)
        seen.add(revision(model, **BY_CONTENT))
    assert len(seen) == 4


def test_the_result_is_remembered_until_a_file_changes(model, tmp_path, monkeypatch):
    monkeypatch.setattr(file_digests, "_SETTLED_SECONDS", -1)
    first = revision(model, **BY_CONTENT)
    with monkeypatch.context() as patch:
        patch.setattr(file_digests, "_piece", None)
        assert revision(model, **BY_CONTENT) == first
    for note in (tmp_path / "cache").rglob("*"):
        if note.is_file():
            note.write_text("abc")
    assert revision(model, **BY_CONTENT) == first
    change_a_byte(model, 7)
    assert revision(model, **BY_CONTENT) != first


def test_it_works_without_a_cache_folder(model, monkeypatch, caplog):
    expected = revision(model, **BY_CONTENT)
    monkeypatch.setenv("XDG_CACHE_HOME", str(model / "config.json"))
    assert revision(model, **BY_CONTENT) == expected
    assert "read at every start" in caplog.text


def test_the_names_may_stand_beside_a_file(tmp_path):
    (file := tmp_path / "kv.toml").write_text('model_name = "in the file"\nchunk_tokens = 32')
    config = inline_config({"config": str(file), "model_name": "m", **BY_CONTENT})
    assert (config.model_name, config.fingerprint, config.chunk_tokens) == ("m", "content", 32)
    assert inline_config({"config": str(file)}).model_name == "in the file"


@pytest.mark.parametrize("wrong", [{"fingerprint": "contents"}, {"model_name": ""}, {"model_name": 3}])
def test_a_wrong_value_is_named(wrong):
    with pytest.raises(kvplug.ConfigError, match=next(iter(wrong))):
        inline_config(wrong)


def test_a_training_runs_state_is_left_out(model):
    before = revision(model, **BY_CONTENT)
    for name in "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_3.pth":
        (model / name).write_text("state")
    assert revision(model, **BY_CONTENT) == before
    (model / "optimizer_model.bin").write_text("weights")
    assert revision(model, **BY_CONTENT) != before


def test_two_images_with_fixed_times_at_one_path_are_told_apart(model, monkeypatch):
    monkeypatch.setattr(file_digests, "_SETTLED_SECONDS", -1)
    path, stat = model / "model.safetensors", Path.stat
    fixed = path.stat()
    monkeypatch.setattr(Path, "stat", lambda self, **options: fixed if self == path else stat(self, **options))
    first = revision(model, **BY_CONTENT)
    change_a_byte(model, 7)
    assert revision(model, **BY_CONTENT) != first


def test_a_failure_does_not_wait_for_the_other_pieces(model, monkeypatch, caplog):
    os.truncate(model / "model.safetensors", 64 * 2**30)
    tried = []

    def piece(path, start):
        tried.append(start)
        time.sleep(0.01)
        raise OSError("bad sector")

    monkeypatch.setattr(file_digests, "_piece", piece)
    assert revision(model, **BY_CONTENT) == "run run"
    assert len(tried) < 512
    assert "reading 64" in caplog.text
