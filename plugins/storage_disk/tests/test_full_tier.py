"""A tier with more files than a write may list: writes go on while its scans are under way, or have not begun."""

import fcntl
import os
import random
import threading
from contextlib import ExitStack, closing

import pytest

from kvplug.testing import wait_until
from kvplug_storage_disk import DiskTier, Options, folder, keeper, scan

COUNT, ROOM = 1600, 4096
VALUE = [memoryview(bytes(ROOM))]


class FullTier:
    """A folder of COUNT chunks, oldest first in `old`, which has reached `size`."""

    def __init__(self, disk, stack):
        self._disk, self._stack, self._chance = disk, stack, random.Random(0)
        self.folder, self.old = folder.Folder(disk.path), self.new_keys(COUNT)
        self.folder.create()
        for age, key in enumerate(self.old):
            with open(self.folder.chunk(key), "wb") as file:
                file.truncate(ROOM)
            os.utime(self.folder.chunk(key), (1000 + age,) * 2)
        with closing(DiskTier(Options(disk.path, 2**30), tends=False)) as tier:
            tier._space.scan()
            self.size = tier.usage().used_bytes

    def new_keys(self, count):
        return [self._chance.randbytes(8) for _ in range(count)]

    def open(self, size=None, **options):
        return self._stack.enter_context(closing(DiskTier(Options(self._disk.path, size or self.size), **options)))

    def write(self, tier, count):
        keys = self.new_keys(count)
        assert [tier.write([key], [VALUE]) for key in keys] == [[True]] * count
        return keys


@pytest.fixture
def full(disk, monkeypatch):
    monkeypatch.setattr(scan, "_SAMPLE_FILES", 128)
    monkeypatch.setattr(scan, "_SAMPLE_VICTIMS", 4)
    monkeypatch.setattr(scan, "_STEP_FILES", 16)
    monkeypatch.setattr(keeper, "_TICK_SECONDS", 0.01)
    with ExitStack() as stack:
        yield FullTier(disk, stack)


@pytest.fixture
def no_scans(monkeypatch):
    monkeypatch.setattr(keeper.Keeper, "_is_scan_due", lambda _: False)


@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_it_takes_writes_before_any_scan_and_evicts_only_old_chunks(disk, full, no_scans, ledger):
    if ledger == "lost":
        os.unlink(full.folder.ledger)
    tier = full.open()
    new = full.write(tier, 100)
    assert all(tier.contains(new + full.old[COUNT // 4 :]))
    assert disk.used_bytes() <= full.size
    assert len(tier.evicted()) in range(100, 104)


def test_a_write_looks_at_no_more_files_than_one_sample(full, no_scans, monkeypatch):
    tier, seen, stat_of = full.open(), [], folder.stat_of
    monkeypatch.setattr(folder, "stat_of", lambda path: (seen.append(path), stat_of(path))[1])
    for _ in range(20):
        seen.clear()
        full.write(tier, 1)
        assert len(seen) <= scan._SAMPLE_FILES


def test_writes_go_on_when_they_use_up_what_a_scan_found(disk, full, no_scans, monkeypatch):
    monkeypatch.setattr(scan, "MAX_VICTIMS", 20)
    tier = full.open()
    tier._space.scan()
    full.write(tier, 10)
    assert tier.evicted() == full.old[:12]
    assert all(tier.contains(full.write(tier, 100)))
    assert disk.used_bytes() <= full.size


def test_threads_of_two_processes_write_at_once_and_none_is_refused(disk, full):
    tiers, results = [full.open(), full.open(tends=False)], []

    def write(tier, keys):
        results.extend(tier.write([key], [VALUE])[0] for key in keys)

    threads = [threading.Thread(target=write, args=[tier, full.new_keys(60)]) for tier in tiers * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 240
    assert tiers[0].usage().used_bytes == disk.used_bytes() <= full.size


def test_a_scan_lists_each_file_once_and_never_under_the_lock(disk, full, no_scans, monkeypatch):
    tier, listed, stat_of = full.open(2**30), [], folder.stat_of

    def stat_without_the_lock(path):
        with open(full.folder.ledger) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
        listed.append(path)
        return stat_of(path)

    monkeypatch.setattr(folder, "stat_of", stat_without_the_lock)
    for _ in tier._space.scanner.steps():
        full.write(tier, 4)
    assert COUNT <= len(listed) == len(set(listed))
    assert tier.usage().used_bytes == disk.used_bytes()


def test_a_count_made_among_writes_is_never_too_low_and_is_exact_after_a_lull(disk, full, monkeypatch):
    os.unlink(full.folder.ledger)
    with monkeypatch.context() as paused:
        paused.setattr(keeper.Keeper, "_is_scan_due", lambda _: False)
        tier = full.open(2**30, tends=False)
        for _ in tier._space.scanner.steps():
            full.write(tier, 4)
        tier._keeper._scan_wanted.clear()
        assert disk.used_bytes() < tier.usage().used_bytes < 1.2 * disk.used_bytes()
    wait_until(lambda: tier.usage().used_bytes == disk.used_bytes())
    assert tier.usage().chunks == len(disk.files())


def test_chunks_written_during_a_scan_go_in_their_order(full, no_scans):
    tier = full.open(2**30)
    new = [key for _ in tier._space.scanner.steps() for key in full.write(tier, 1)]
    list(tier._space.free_up((COUNT + 10) * ROOM))
    assert set(tier.evicted()) == {*full.old, *new[:10]}


def test_a_size_that_was_lowered_costs_a_write_only_its_own_room(full, no_scans):
    tier = full.open(full.size // 2)
    full.write(tier, 10)
    assert len(tier.evicted()) == 10


def test_closing_ends_a_scan(full, monkeypatch):
    began = threading.Event()

    def endless(_):
        while True:
            began.set()
            yield

    monkeypatch.setattr(scan.Scanner, "steps", endless)
    tier = full.open()
    assert began.wait(10)
    tier.close()
    assert not tier._keeper._thread.is_alive()
