"""What a full tier keeps of the prompts of eight ranks, over a pool that is smaller still."""

import pytest

import kvplug
from kvplug.testing import MockEngine, MockRequest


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
