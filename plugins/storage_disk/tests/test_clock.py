"""The order of eviction is the order of use, whatever the wall clock does."""

import os
import time
from contextlib import closing

import pytest

from kvplug_storage_disk import DiskTier, Options
from kvplug_storage_disk.clock import Clock

HOUR = 3600 * 10**9
VALUE = [memoryview(bytes(8192))]
KEYS = [bytes([number]) for number in range(18)]


@pytest.fixture
def set_clock(monkeypatch):
    real = time.time_ns
    return lambda shift: monkeypatch.setattr(time, "time_ns", lambda: real() + shift)


def opened(disk, chunks=12):
    return closing(DiskTier(Options(disk.path, disk.size_for(chunks))))


def write(tier, keys):
    assert [tier.write([key], [VALUE]) for key in keys] == [[True]] * len(keys)


@pytest.mark.parametrize("shifts", [(0, HOUR, 0), (0, 0, -HOUR), (0, -HOUR, -2 * HOUR), (0, 10**6 * HOUR, 0)])
@pytest.mark.parametrize("how", ["one process", "restarts", "two hosts"])
def test_the_oldest_go_after_a_step(disk, set_clock, shifts, how):
    with opened(disk) as one, opened(disk) as other:
        for number, shift in enumerate(shifts):
            set_clock(shift)
            keys = KEYS[6 * number :][:6]
            if how == "restarts":
                with opened(disk) as tier:
                    write(tier, keys)
            else:
                write(other if how == "two hosts" and number == 1 else one, keys)
        assert one.contains(KEYS) == [False] * 6 + [True] * 12


def test_a_process_that_asks_the_time_does_not_undo_anothers_use(tmp_path, monkeypatch):
    os.utime(tmp_path, ns=(time.time_ns() + HOUR,) * 2)
    stat, used_at = os.stat, []

    def another_process_comes_between(path):
        found = stat(path)
        monkeypatch.undo()
        used_at.append(Clock(tmp_path).advance(1000))
        return found

    monkeypatch.setattr(os, "stat", another_process_comes_between)
    Clock(tmp_path).advance(0)
    assert Clock(tmp_path).advance(1) > used_at[0]


def test_a_hit_after_a_step_back_counts_as_use(disk, set_clock):
    with opened(disk) as tier:
        write(tier, KEYS[:12])
    set_clock(-HOUR)
    with opened(disk) as tier:
        tier.touch(KEYS[:2])
    with opened(disk) as tier:
        write(tier, KEYS[12:14])
        assert tier.contains(KEYS[:6]) == [True, True, False, False, True, True]


def test_files_that_the_first_release_dated_before_a_step_back_go_in_their_order(disk):
    with opened(disk) as tier:
        write(tier, KEYS[:12])
    for number, file in enumerate(reversed(disk.files())):
        os.utime(file, ns=(time.time_ns() + HOUR + number * 10**9,) * 2)
    with opened(disk) as tier:
        write(tier, KEYS[12:])
        assert tier.contains(KEYS) == [False] * 6 + [True] * 12
        write(tier, [bytes([100 + number]) for number in range(6)])
        assert tier.contains(KEYS) == [False] * 12 + [True] * 6


def test_files_with_absurd_dates_go_first(disk):
    with opened(disk, 6) as tier:
        write(tier, KEYS[:6])
    for file in disk.files():
        os.utime(file, (2**33, 2**33))
    with opened(disk, 6) as tier:
        write(tier, KEYS[6:])
        assert not any(tier.contains(KEYS[:6]))
    assert disk.files()[0].stat().st_mtime < time.time() + 60
