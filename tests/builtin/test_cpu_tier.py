import gc
import mmap
import os
import random
import re
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch

import kvplug
from kvplug import _native
from kvplug.builtin.cpu import tier
from kvplug.builtin.cpu.allocator import Allocator
from kvplug.builtin.cpu.mapping import PoolMapping
from kvplug.testing import MockEngine, MockRequest, wait_until

MIB = 2**20


@pytest.fixture
def descriptor():
    descriptor = _native.create_sealed_memory("test", 80 * MIB)
    yield descriptor
    os.close(descriptor)


def test_the_allocator_never_overlaps_never_fails_and_merges_back():
    rng, allocator, live, free = random.Random(0), Allocator(1000), [], set(range(1000))
    for _ in range(3000):
        size = rng.choice([1, 3, 20, 111])
        while len(free) < size:
            extents = live.pop(rng.randrange(len(live)))
            allocator.free(extents)
            free.update(*(range(at, at + length) for at, length in extents))
        live.append(allocator.allocate(size))
        taken = [byte for at, length in live[-1] for byte in range(at, at + length)]
        assert len(taken) == len(free.intersection(taken)) == size
        free.difference_update(taken)
    for extents in live:
        allocator.free(extents)
    assert allocator.allocate(1000) == [(0, 1000)]


def test_the_pool_is_faulted_in_ahead_of_use(descriptor):
    mapping = PoolMapping(descriptor)
    mapping.fault_in(allocate=True)
    wait_until(lambda: mapping.faulted_bytes == 80 * MIB)
    assert os.fstat(descriptor).st_blocks * 512 == 80 * MIB
    mapping.close()


def test_the_pool_is_mapped_in_huge_pages_until_it_closes(descriptor):
    with mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE) as probe:
        probe.write(bytes(4 * MIB))
        try:
            probe.madvise(25)  # MADV_COLLAPSE
        except OSError:
            pytest.skip("the kernel has no huge pages to give")

    def huge_kib():
        return int(re.search(r"ShmemPmdMapped: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])

    gc.collect()
    before, mapping = huge_kib(), PoolMapping(descriptor)
    mapping.fault_in(allocate=True)
    wait_until(lambda: mapping.faulted_bytes == 80 * MIB)
    assert huge_kib() > before
    mapping.close()
    assert huge_kib() <= before


def test_what_is_written_while_the_pool_is_faulted_in_stays(descriptor):
    mapping, rounds = PoolMapping(descriptor), 0
    # A counter in every third page, so that there are holes between them.
    counters = torch.frombuffer(mapping.memory.buffer, dtype=torch.int64)[:: 3 * 512]
    mapping.fault_in(allocate=True)
    while not rounds or mapping.faulted_bytes < 80 * MIB:
        counters += 1
        rounds += 1
    assert (counters == rounds).all()
    assert torch.frombuffer(mapping.memory.buffer, dtype=torch.int64).sum() == rounds * len(counters)
    mapping.close()


def test_a_pool_is_whole_when_huge_pages_run_out(descriptor, monkeypatch):
    tried = []
    monkeypatch.setattr("kvplug.builtin.cpu.mapping.allocate_huge_pages", lambda _, offset, __: tried.append(offset))
    mapping = PoolMapping(descriptor)
    mapping.fault_in(allocate=True, threads=1)
    wait_until(lambda: mapping.faulted_bytes == 80 * MIB)
    assert (tried, os.fstat(descriptor).st_blocks * 512) == ([0], 80 * MIB)
    mapping.close()


def test_a_pool_beyond_the_memory_limit_is_refused_with_both_sizes(monkeypatch):
    monkeypatch.setattr(tier, "memory_limit", lambda: 2**31)
    with pytest.raises(kvplug.ConfigError, match=r"tiers\[0\].* 3 GiB .* 2 GiB"):
        kvplug.Cache({"tiers": [{"type": "cpu", "size": "3GiB"}]})


@pytest.mark.parametrize(("size", "mebibytes"), [("40%", 40), (" 12.5 % ", 12.5), ("100%", 100), ("3MiB", 3)])
def test_a_size_may_be_a_share_of_memory(monkeypatch, size, mebibytes):
    monkeypatch.setattr(tier, "memory_limit", lambda: 100 * MIB)
    with kvplug.Cache({"tiers": [{"type": "cpu", "size": size, "prefault": False}]}) as cache:
        assert cache.status().tiers[0].capacity_bytes == mebibytes * MIB


@pytest.mark.parametrize("size", ["0%", "101%", "-5%", "%", "40%%", "4GiB%", "nan%", "40,5%"])
def test_a_share_that_is_none_is_refused(size):
    with pytest.raises(kvplug.ConfigError, match=r"tiers\[0\].size: .* like '40%'"):
        kvplug.Cache({"tiers": [{"type": "cpu", "size": size}]})


def test_no_process_can_resize_the_pool():
    with closing(tier.CpuTier(tier.Options(MIB))) as pool:
        for size in 0, 2 * MIB:
            with pytest.raises(PermissionError):
                os.ftruncate(pool.share()[0], size)
        assert not os.get_inheritable(pool.share()[0])


def test_threads_fault_in_together_and_only_the_front_counts(descriptor, monkeypatch):
    may_go_on = threading.Event()
    monkeypatch.setattr(
        "kvplug.builtin.cpu.mapping.allocate_huge_pages", lambda _, offset, __: offset != 16 * MIB or may_go_on.wait(30)
    )
    mapping = PoolMapping(descriptor)
    mapping.fault_in(allocate=True, threads=2)
    wait_until(lambda: os.fstat(descriptor).st_blocks * 512 == 72 * MIB)
    assert mapping.faulted_bytes == 16 * MIB
    may_go_on.set()
    wait_until(lambda: mapping.faulted_bytes == 80 * MIB)
    mapping.close()


def test_a_client_faults_in_only_what_the_server_has_paid_for(descriptor):
    os.posix_fallocate(descriptor, 0, 20 * MIB)
    mapping = PoolMapping(descriptor)
    mapping.fault_in(allocate=False)
    wait_until(lambda: mapping.faulted_bytes == 16 * MIB)
    mapping.close()
    assert os.fstat(descriptor).st_blocks * 512 == 20 * MIB


def test_faulting_in_waits_while_the_host_is_nearly_out_of_memory(descriptor, monkeypatch, caplog):
    monkeypatch.setattr("kvplug.builtin.cpu.mapping.free_memory", lambda: free)
    free, mapping = MIB, PoolMapping(descriptor)
    mapping.fault_in(allocate=True, threads=1)
    wait_until(lambda: "only 1 MiB of memory is free" in caplog.text)
    assert os.fstat(descriptor).st_blocks == 0
    free = 100 * MIB
    wait_until(lambda: mapping.faulted_bytes == 80 * MIB)
    mapping.close()


def test_registering_memory_prepares_its_device(cache, monkeypatch):
    prepared = []
    monkeypatch.setattr(tier._PoolMover, "prepare", lambda _, device: prepared.append(device))
    MockEngine(cache, tp_size=2)
    assert prepared == ["cpu"]


def test_an_allocation_that_fails_leaks_nothing(open_cache, monkeypatch):
    cache = open_cache(faults=True)
    engine, request = MockEngine(cache), MockRequest(range(32))
    allocate, allowed = tier.CpuTier.allocate, iter(range(2))
    with monkeypatch.context() as patch:
        patch.setattr(tier.CpuTier, "allocate", lambda *arguments: (next(allowed), allocate(*arguments))[1])
        assert engine.save(request) == 16
    assert cache.status().tiers[0].used_bytes == 2 * 4096
    assert engine.save(request) == engine.load(request) == 32
