"""The free space that the tier leaves on a real, small file system."""

import os
import shutil
from contextlib import closing

import pytest

from kvplug.testing import MockEngine, MockRequest, wait_until
from kvplug_storage_disk import DiskTier, Options, free_space

KIB = 1024
VALUE = [memoryview(bytes(8 * KIB))]
KEYS = [bytes([number]) for number in range(48)]


def free_bytes(disk):
    return shutil.disk_usage(disk.path).free


@pytest.mark.parametrize(("min_free", "floor"), [(None, 256 * KIB // 20), (100 * KIB, 100 * KIB), (0, 0)])
def test_a_tier_larger_than_its_disk_stops_at_the_floor_and_keeps_the_newest(small_disk, disk, min_free, floor):
    with closing(DiskTier(Options(disk.path, 2**30, min_free=min_free))) as tier:
        for key in KEYS:
            assert tier.write([key], [VALUE]) == [True]
            assert free_bytes(disk) >= floor
        assert free_bytes(disk) < floor + 16 * KIB
        assert (kept := tier.contains(KEYS)) == sorted(kept)


def test_it_gives_way_to_another_program_without_a_write(small_disk, disk, caplog):
    with closing(DiskTier(Options(disk.path, 2**30, min_free=64 * KIB))) as tier:
        for key in KEYS[:20]:
            tier.write([key], [VALUE])
        (disk.path / "other").write_bytes(bytes(60 * KIB))
        wait_until(lambda: free_bytes(disk) >= 64 * KIB)
        assert tier.contains(KEYS[:20]) == [False] * 4 + [True] * 16
    assert "min_free is 64" in caplog.text


def test_below_the_floor_with_nothing_to_evict_the_fault_names_the_setting(small_disk, disk, caplog):
    (other := disk.path / "other").write_bytes(bytes(160 * KIB))
    with disk.open(min_free="128KiB") as cache:
        engine, request = MockEngine(cache), MockRequest(range(16))
        engine.save(request), cache.flush()
        assert (disk.files(), cache.status().tiers[1].details["dropped_writes"]) == ([], 2)
        assert "min_free is 128" in caplog.text
        other.unlink()
        wait_until(lambda: (engine.save(request), cache.flush(), len(disk.files()) == 2)[-1])


@pytest.mark.parametrize(("size", "floor"), [(20 * 2**30, 2**30), (2**42, 5 * 2**30), (0, 0)])
def test_the_default_floor(tmp_path, monkeypatch, size, floor):
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, size // 4096, *[0] * 7)))
    assert free_space.FreeSpace(tmp_path, None).shortfall() == floor
