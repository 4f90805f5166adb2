"""Erasing a tenant, and the names of its files."""

import fcntl
import os
import random
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from kvplug_storage_disk import DiskTier, Options, folder, ledger, space

VALUE = [memoryview(bytes(4096))]
ALICE, BOB = b"a" * 16, b"b" * 16


def new_keys(label, count, model=b"modelone"):
    return [model + random.randbytes(48) + label for _ in range(count)]


@pytest.fixture
def tier(disk):
    with closing(DiskTier(Options(disk.path, 2**26), tends=False)) as tier:
        tier._space.scan()
        yield tier


def write(tier, keys):
    assert all(tier.write(keys, [VALUE] * len(keys)))
    return keys


def test_one_tenants_files_fill_all_shards_under_names_that_the_first_release_takes_for_its_own(disk, tier):
    write(tier, new_keys(ALICE, 400))
    for file in disk.files():
        released_key = bytes.fromhex(file.stem)
        assert (f"{released_key[-1] % 16:x}", released_key[:8]) == (file.parent.name, b"modelone")
    assert len(Counter(file.parent for file in disk.files())) == 16


def test_a_key_without_a_label_is_its_files_name(disk, tier):
    (key,) = write(tier, new_keys(b"", 1))
    assert [file.name for file in disk.files()] == [f"{key.hex()}.kv"]


def test_an_erasure_frees_the_tenants_room_and_touches_no_other_file(disk, tier, monkeypatch):
    monkeypatch.setattr(space, "_PAGE_KEYS", 2)
    kept = write(tier, new_keys(BOB, 30) + new_keys(b"", 30))
    write(tier, new_keys(ALICE, 70))
    touched = []
    with monkeypatch.context() as watching:
        for name in "open", "lstat", "stat":
            real = getattr(os, name)
            watching.setattr(
                os, name, lambda path, *a, real=real, **k: touched.append(str(path)) or real(path, *a, **k)
            )
        assert tier.clear_tenant(b"", ALICE.hex()) == 70
    assert [ALICE.hex() in path for path in touched if path.endswith(".kv")] == [True] * 70
    assert sorted(tier.keys()) == sorted(kept)
    assert (tier.usage().used_bytes, tier.usage().chunks) == (disk.used_bytes(), 60)
    assert tier.usage().largest_tenants == {BOB.hex(): 30 * 4096, "": 30 * 4096}


def test_an_erasure_deletes_only_that_tenants_abandoned_files(disk, tier):
    abandoned, being_written, bobs = (
        Path(folder.Folder(disk.path).new_partial(new_keys(label, 1)[0])) for label in (ALICE, ALICE, BOB)
    )
    for path in abandoned, being_written, bobs:
        path.touch()
    with being_written.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert tier.clear_tenant(b"", ALICE.hex()) == 0
    assert set(disk.files("*.partial")) == {being_written, bobs}


def test_an_erasure_makes_earlier_deletions_durable(disk, tier, monkeypatch):
    keys, synced = write(tier, new_keys(ALICE, 20)), set()
    shards = {file.parent.stat().st_ino for file in disk.files()}
    tier.delete(keys)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    assert tier.clear_tenant(b"", ALICE.hex()) == 0
    assert shards <= synced


def test_an_erasure_lists_without_the_ledgers_lock(disk, tier, monkeypatch):
    write(tier, new_keys(ALICE, 20) + new_keys(BOB, 20))
    was_free, key_of = [], folder._key_of

    def check_the_lock(name):
        with open(folder.Folder(disk.path).ledger) as file:
            was_free.append(ledger.try_to_lock(file.fileno()))
        return key_of(name)

    monkeypatch.setattr(folder, "_key_of", check_the_lock)
    assert (tier.clear_tenant(b"", ALICE.hex()), was_free) == (20, [True] * 20)


def test_reading_a_header_is_no_use_of_the_chunk(disk, tier):
    keys = write(tier, new_keys(ALICE, 1))
    before = disk.files()[0].stat().st_mtime_ns
    assert tier.read(keys, [[memoryview(bytearray(4096))]]) == [4096]
    tier._uses.save()
    assert disk.files()[0].stat().st_mtime_ns == before
