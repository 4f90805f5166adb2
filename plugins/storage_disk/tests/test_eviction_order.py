"""What a full tier keeps of the prompts of eight ranks, over a pool that is smaller still."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

import kvplug
from kvplug.testing import MockEngine, MockRequest
from kvplug_storage_disk import DiskTier, Options


def prompt(chunks, salt):
    return MockRequest(range(8 * chunks), salt=str(salt))


def open_cache(disk, disk_chunks, pool_chunks):
    config = disk.config(disk.size_for(8 * disk_chunks), codec="none")
    config["tiers"][0]["size"] = 8 * pool_chunks * 4096
    return kvplug.Cache(config)


def test_what_it_has_evicted_can_be_stored_again(disk):
    with open_cache(disk, 20, 16) as cache:
        engine = MockEngine(cache, tp_size=8)
        for number in [*range(10)] * 3:
            engine.save(prompt(4, number))
            cache.flush()
        status = cache.status().tiers[1]
    assert (status.stored_chunks, status.details["dropped_writes"]) == (30 * 4 * 8, 0)


@pytest.mark.parametrize("step", [60, 4])
def test_a_prompt_longer_than_the_pool_loses_its_tail_first(disk, step):
    with open_cache(disk, 96, 16) as cache:
        engine = MockEngine(cache, tp_size=8)
        for start in range(0, 60, step):
            engine.save(prompt(60, "long"), start=8 * start, end=8 * (start + step))
        cache.flush()
        for number in range(10):
            engine.save(prompt(4, number))
            cache.flush()
    with open_cache(disk, 96, 128) as cache:
        assert 8 * 52 <= MockEngine(cache, tp_size=8).load(prompt(60, "long")) < 8 * 60


def test_a_late_chunk_takes_the_room_of_a_tail_that_is_still_being_written(disk):
    keys, value = [bytes([number]) for number in range(12)], [memoryview(bytes(8192))]
    has_begun, may_end = threading.Event(), threading.Event()
    with closing(DiskTier(Options(disk.path, disk.size_for(10)))) as tier, ThreadPoolExecutor(2) as threads:
        tier.touch(keys)
        assert all(tier.write([*keys[:8], keys[9]], [value] * 9))
        tail = threads.submit(tier.write_file, keys[11], 8192, lambda *_: (has_begun.set(), may_end.wait(20)))
        assert has_begun.wait(20)
        late = threads.submit(tier.write, [keys[8]], [value])
        wait([late], 0.05)
        may_end.set()
        assert (tail.result(), late.result()) == (True, [True])
        assert tier.contains(keys) == [True] * 10 + [False] * 2
