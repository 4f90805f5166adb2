"""Processes that share a folder and die, and disks that fill up."""

import fcntl
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import kvplug
from kvplug.testing import MockEngine, MockRequest, ServerProcess, assert_idle, wait_until
from kvplug_storage_disk import DiskTier, Options, ledger

REQUEST = MockRequest(range(32))
SIZE = 4 * 2**20
WRITER = f"""
import pathlib, random, sys, threading
from kvplug_storage_disk import DiskTier, Options
tier = DiskTier(Options(pathlib.Path(sys.argv[1]), {SIZE}))
def write(chance):
    while True:
        key = chance.randbytes(1)
        tier.write([key], [[memoryview(key * (2000 * key[0] + 1))]])
for seed in range(3):
    threading.Thread(target=write, args=[random.Random(sys.argv[2] + str(seed))]).start()
print(flush=True)
"""


def test_writers_that_share_a_folder_and_are_killed_keep_the_limit_and_leave_only_whole_chunks(disk):
    def start(seed):
        writer = subprocess.Popen([sys.executable, "-c", WRITER, disk.path, str(seed)], stdout=subprocess.PIPE)
        stack.enter_context(writer)
        stack.callback(writer.kill)
        writer.stdout.readline()
        return writer

    chance, fullest, partials = random.Random(0), 0, 0
    with ExitStack() as stack:
        writers = [start(0), start(1)]
        for seed in range(2, 8):
            for _ in range(10):
                time.sleep(chance.random() * 0.01)
                with (disk.path / "kvplug-chunks/ledger").open() as file:
                    fcntl.flock(file, fcntl.LOCK_EX)  # so that the listing is of one moment
                    fullest = max(fullest, disk.used_bytes())
            time.sleep(chance.random() * 0.02)
            writers.pop(0).kill()
            writers.append(start(seed))
        # The last two die in the middle of a write for certain.
        while not partials:
            for number in signal.SIGCONT, signal.SIGSTOP:
                for writer in writers:
                    writer.send_signal(number)
                time.sleep(0.02)
            partials = len(disk.files("*.partial"))
    assert 0.8 * SIZE < fullest <= SIZE
    with closing(DiskTier(Options(disk.path, SIZE))) as tier:
        wait_until(lambda: not list(disk.path.rglob("*.partial")) and tier.usage().used_bytes == disk.used_bytes())
        keys = list(tier.keys())
        assert len(keys) == tier.usage().chunks > 5
        for key in keys:
            (length,) = tier.read([key], [[into := memoryview(bytearray(2**20))]])
            assert into[:length] == key * (2000 * key[0] + 1)


def test_a_scan_leaves_a_live_writers_file_alone(disk):
    with closing(DiskTier(Options(disk.path, SIZE))) as one, closing(DiskTier(Options(disk.path, SIZE))) as other:
        with one._space.new_file(b"k", 100):
            other._space.scan()
            assert (other.contains([b"k"]), len(disk.files("*.partial"))) == ([False], 1)
        assert other.contains([b"k"]) == [True]


def test_a_server_that_is_killed_while_it_writes_serves_what_it_had_finished(disk):
    chance = random.Random(0)
    with ServerProcess(disk.config("64MiB")) as server:
        for number in range(4):
            flushed, interrupted = MockRequest([number] * 64), MockRequest([100 + number] * 2000)
            with kvplug.Cache(server.config) as cache:
                engine = MockEngine(cache, blocks=1024)
                engine.save(flushed), cache.flush(), engine.save(interrupted)
                time.sleep(chance.random() * 0.04)
                server.stop(signal.SIGKILL)
            server.start()
            with kvplug.Cache(server.config) as cache:
                engine = MockEngine(cache, blocks=1024)
                assert engine.load(flushed) == 64
                engine.load(interrupted)  # which checks every byte
                assert not cache.status().tiers[1].details["damaged_chunks"]
                wait_until(lambda: not list(disk.path.rglob("*.partial")))


def test_nothing_older_than_a_clear_comes_back_after_a_restart(disk):
    long = MockRequest(range(2000))
    with ServerProcess(disk.config("64MiB")) as server:
        with kvplug.Cache(server.config) as cache:
            engine = MockEngine(cache, blocks=1024)
            engine.save(MockRequest([1] * 8)), cache.flush(), engine.save(long)
            cache.clear()
            engine.save(MockRequest([2] * 8)), cache.flush()
        server.stop(signal.SIGKILL)
    assert len(disk.files()) == 1
    assert disk.load(MockRequest([1] * 8), REQUEST, MockRequest([2] * 8)) == [0, 0, 8]


def test_a_process_that_is_stopped_with_the_lock_stops_only_writes(disk, monkeypatch):
    monkeypatch.setattr(ledger, "_LOCK_SECONDS", 0.05)
    disk.save(REQUEST)
    other = MockRequest([1] * 8)
    with (disk.path / "kvplug-chunks/ledger").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        engine = MockEngine(cache := disk.open())
        assert (engine.load(REQUEST), engine.save(other)) == (32, 8)
        cache.flush()
        assert cache.status().tiers[1].details["dropped_writes"] == 1
    engine.save(other), cache.flush()
    assert disk.load(other) == [8]


def test_a_full_disk_costs_only_this_tier_which_recovers(small_disk, disk):
    (filler := disk.path / "filler").write_bytes(bytes(256 * 1024))
    with disk.open() as cache:
        engine = MockEngine(cache)
        engine.save(REQUEST), cache.flush()
        assert (engine.load(REQUEST), disk.files(), bool(cache.status().faults)) == (32, [], True)
        filler.unlink()
        wait_until(lambda: (engine.save(REQUEST), cache.flush(), len(disk.files()) == 4)[-1])
        # The disk is smaller than the tier, so the oldest make way.
        for number in range(12):
            engine.save(MockRequest([number] * 32)), cache.flush()
        assert_idle(cache)
    assert disk.load(REQUEST, MockRequest([11] * 32)) == [0, 32]
    assert not disk.files("*.partial")


def test_a_read_only_disk_is_read_and_is_written_again_later(small_disk, disk):
    disk.save(REQUEST)
    small_disk("ro")
    other = MockRequest([1] * 8)
    with disk.open() as cache:
        engine = MockEngine(cache)
        engine.save(other), cache.flush()
        assert (engine.load(REQUEST), engine.load(other), len(disk.files())) == (32, 8, 4)
        small_disk("rw")
        wait_until(lambda: (engine.save(other), cache.flush(), len(disk.files()) == 5)[-1])
