import json
import os
import shutil

import pytest

import kvplug
from kvplug.client import weights


def name_of(path, **more):
    return kvplug.WeightFiles.find(path, **more).fingerprint()


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    (folder / "checkpoint-1").mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(bytes(2**20))
    return folder


def flip(path, at):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\1", at)


@pytest.mark.parametrize("large", [False, True])
def test_one_changed_byte_changes_it_and_a_copy_does_not(model, tmp_path, monkeypatch, large):
    if large:
        monkeypatch.setattr(weights, "_READ_WHOLE_BYTES", 1000)
        os.utime(model / "model.safetensors", (1, 1))
    before = name_of(model)
    assert name_of(shutil.copytree(model, tmp_path / "copy")) == before
    flip(model / "model.safetensors", 5000)  # between two samples
    assert name_of(model) != before


def test_a_large_file_that_was_replaced_and_given_the_old_time(model, monkeypatch):
    monkeypatch.setattr(weights, "_READ_WHOLE_BYTES", 1000)
    file = model / "model.safetensors"
    os.utime(file, (1, 1))
    before = name_of(model)
    file.write_bytes(b"\1" * 2**20)
    os.utime(file, (1, 1))
    assert name_of(model) != before


def test_which_files_count(model):
    before = name_of(model)
    for name in "README.md", "tokenizer_config.json", "generation_config.json", "checkpoint-1/model.safetensors":
        (model / name).write_text("x")
    assert name_of(model) == before
    (model / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "checkpoint-1/model.safetensors"}})
    )
    seen = {before, name_of(model)}
    for name in "config.json", "modeling.py", "checkpoint-1/model.safetensors":
        (model / name).write_text("y")
        seen.add(name_of(model))
    assert len(seen) == 5


def test_a_hub_name_is_found_in_the_cache_and_its_time_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_READ_WHOLE_BYTES", 1000)
    repository = tmp_path / "models--org--name"
    for folder in "blobs", "refs":
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    for digit in "ab":
        (snapshot := repository / "snapshots" / (digit * 40)).mkdir(parents=True)
        (snapshot / "config.json").write_text("{}")
        (repository / "blobs" / (digit * 64)).write_bytes(bytes(2**20))
        (snapshot / "model.safetensors").symlink_to(repository / "blobs" / (digit * 64))
    main = name_of("org/name", cache_dir=str(tmp_path))
    os.utime(repository / "blobs" / ("a" * 64), (1, 1))
    assert name_of("org/name", cache_dir=str(tmp_path)) == main
    assert name_of("org/name", cache_dir=str(tmp_path), revision="b" * 40) != main


@pytest.mark.parametrize("name", ["org/absent", "s3://bucket/model", "/absent/folder", "model/checkpoint-1", "\0"])
def test_what_is_not_there(model, monkeypatch, name):
    monkeypatch.chdir(model.parent)
    with pytest.raises(kvplug.InputError, match="weights"):
        name_of(name)
