"""What the tier keeps comes back whole or not at all, and it touches nothing else."""

import json
import mmap
import os
import random
import shutil
import stat
import struct
import subprocess
import sys
from contextlib import closing

import pytest

import kvplug
from kvplug._native import checksum
from kvplug.testing import MockEngine, MockRequest
from kvplug_storage_disk import DiskTier, Options
from kvplug_storage_disk.folder import Folder

REQUEST = MockRequest(range(32))


def run(disk, *arguments):
    (config := disk.path.with_suffix(".json")).write_text(json.dumps(disk.config()))
    command = [sys.executable, "-m", "kvplug.cli", *arguments, "--config", config]
    return subprocess.run(command, capture_output=True, text=True)


def rewrite_header(file, offset, value):
    data = bytearray(file.read_bytes())
    struct.pack_into("<Q", data, offset, value)
    struct.pack_into("<Q", data, 4088, checksum([bytes(data[:4088])]))
    file.write_bytes(data)


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "flipped": lambda file, _: flip(file, -5),
    "header": lambda file, _: flip(file, 30),
    "cut": lambda file, _: os.truncate(file, 5000),
    "empty": lambda file, _: os.truncate(file, 0),
    "swapped": lambda file, other: shutil.copy(other, file),
    "foreign": lambda file, _: file.write_text("a shopping list"),
    "absurd": lambda file, _: rewrite_header(file, 88, 2**60),
    "deleted": lambda file, _: file.unlink(),
    "pipe": lambda file, _: (file.unlink(), os.mkfifo(file)),
    "link": lambda file, other: (file.unlink(), file.symlink_to(other)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_a_counted_miss_and_the_next_store_repairs_it(disk, damage):
    disk.save(REQUEST)
    files = disk.files()
    DAMAGE[damage](files[2], files[0])
    with disk.open() as cache:
        engine = MockEngine(cache)
        assert [engine.load(REQUEST), engine.load(REQUEST)] == [16, 16]
        assert cache.status().tiers[1].details["damaged_chunks"] == (damage not in ("deleted", "pipe", "link"))
        engine.save(REQUEST)
    assert disk.load(REQUEST) == [32]


def test_files_are_private_and_no_name_comes_from_a_user(disk):
    with disk.open() as cache:
        MockEngine(cache, name="../../x/\0").save(REQUEST)
    made = list(disk.path.rglob("*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o700, 0o600}
    assert len(made) == 1 + 16 + 1 + 4
    assert os.listdir(disk.path.parent) == ["kv"]


def test_a_folder_loses_nothing_else_to_eviction_sweeps_or_a_clear(disk):
    names = ["notes.kv", "ab.kv", "kvplug-chunks/mine.txt", "kvplug-chunks/3/x.partial", "kvplug-chunks/3/04.kv"]
    disk.save(REQUEST)
    for name in names:
        (disk.path / name).write_text("mine")
        os.utime(disk.path / name, (1, 1))
    disk.save(*(MockRequest([n] * 32) for n in range(6)), size=disk.size_for(10))
    disk.open().clear()
    assert {path.name for path in disk.path.rglob("*") if path.is_file()} == {"ledger", *map(os.path.basename, names)}


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("lengths", [[4096, 8192], [4096, 4096, 100], [7, 5000], [4096] * 1500])
@pytest.mark.parametrize("offset", [0, 3])
def test_any_buffers_round_trip(tmp_path, direct, lengths, offset):
    def buffers(content):
        memory = memoryview(mmap.mmap(-1, offset + len(content)))[offset:]
        memory[:] = content
        ends = [sum(lengths[:n]) for n in range(len(lengths))]
        return [memory[start:end] for start, end in zip(ends, [*ends[1:], None], strict=True)]

    value = random.Random(0).randbytes(sum(lengths))
    with closing(DiskTier(Options(tmp_path, kvplug.Size(2**24), direct))) as tier:
        assert tier.write([b"k"], [buffers(value)]) == [True]
        for room in len(value), len(value) + 9000, len(value) - 50:
            into = buffers(bytes(room))
            assert tier.read([b"k", b"absent"], [into, into]) == [min(room, len(value)), None]
            assert b"".join(into)[: len(value)] == value[:room]


def test_verify_finds_and_removes_what_is_damaged_and_keeps_what_is_newer(disk):
    disk.save(REQUEST, MockRequest([1] * 8))
    result = run(disk, "verify")
    assert result.returncode == 0
    assert "5 good" in result.stdout
    assert "100%" in result.stderr
    files = disk.files()
    flip(files[1], -1)
    rewrite_header(files[2], 88, 2**60)
    rewrite_header(files[3], 8, 99)
    result = run(disk, "verify")
    assert result.returncode == 1
    assert f"{files[1].stem}: its payload is damaged" in result.stdout
    result = run(disk, "verify", "--remove", "--json")
    assert result.returncode == 0
    report = json.loads(result.stdout)["tiers"]["disk"]
    assert [report[kind] for kind in ("good", "damaged", "removed", "unreadable")] == [2, 2, 2, 1]
    assert set(disk.files()) == {files[0], files[3], files[4]}
    assert "nearest is 'disk'" in run(disk, "verify", "--tier", "disc").stderr


def test_verify_finds_no_folder_and_evicts_nothing_by_itself(disk, monkeypatch):
    assert ("holds no tier" in run(disk, "verify").stderr, disk.path.exists()) == (True, False)
    disk.save(MockRequest(range(400)))
    monkeypatch.setattr(disk, "config", lambda config=disk.config: config(size=disk.size_for(8)))
    assert ("50 good" in run(disk, "verify").stdout, len(disk.files())) == (True, 50)


def test_a_newer_releases_chunk_is_a_miss_and_is_kept(disk):
    disk.save(REQUEST)
    (disk.path / "kvplug-chunks").chmod(0o770)
    rewrite_header(disk.files()[0], 8, 99)
    with disk.open() as cache:
        assert MockEngine(cache).load(REQUEST) == 0
        cache.flush()
    assert len(disk.files()) == 4


def test_clear_needs_no_server(disk):
    with disk.open() as cache:
        for name in "ab":
            MockEngine(cache, name=name).save(REQUEST)
    assert run(disk, "clear", "--model", "a").returncode == 0
    cache = disk.open()
    assert [MockEngine(cache, name=name).load(REQUEST) for name in "ab"] == [0, 32]


def test_settings_that_cannot_work(disk):
    with pytest.raises(kvplug.ConfigError, match="give a unit"):
        disk.open(size=200)
    disk.path.write_text("a file")
    with pytest.raises(kvplug.ConfigError, match="cannot keep chunks in"):
        disk.open()
    disk.path.unlink()
    (disk.path / "kvplug-chunks").mkdir(parents=True)
    (disk.path / "kvplug-chunks").chmod(0o777)
    with pytest.raises(kvplug.ConfigError, match="others can write"):
        disk.open()


@pytest.mark.parametrize("is_squashed", [True, False])
def test_a_folder_is_this_users_if_its_new_files_have_the_same_owner(disk, monkeypatch, is_squashed):
    """With root_squash, an NFS server gives root's folder and files to `nobody`."""
    disk.save(REQUEST)
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    if is_squashed:
        with closing(DiskTier(Options(disk.path, 2**30))) as tier:
            assert len(list(tier.keys())) == 4
        assert len(list(disk.path.rglob("*"))) == 1 + 16 + 1 + 4
    else:
        monkeypatch.setattr(Folder, "_owner_of_new_files", lambda _: other_user)
        with pytest.raises(kvplug.ConfigError, match="belongs to another user"):
            DiskTier(Options(disk.path, 2**30))
