"""`SizeLimit` and the disk tier pass the suite for full tiers, and the suite catches tiers that are broken."""

import inspect
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvplug
from kvplug.config import Choice
from kvplug.plugins import Kind, Plugins
from kvplug.testing.conformance import FullTierSuite
from kvplug.testing.conformance.full_tiers import _LimitedStore

KIB = 1024


class InMemory(kvplug.ListedTier):
    def __init__(self):
        self.values, self.times, self.most_bytes = {}, {}, 0

    def contains(self, keys):
        return [key in self.values for key in keys]

    def read(self, keys, into):
        ((buffer,),), (key,) = into, keys
        if key not in self.values:
            return [None]
        buffer[:] = self.values[key]
        return [len(buffer)]

    def write(self, keys, values):
        for key, buffers in zip(keys, values, strict=True):
            self.values[key], self.times[key] = b"".join(buffers), time.time_ns()
        self.most_bytes = max(self.most_bytes, self.used_bytes())
        return [True] * len(keys)

    def delete(self, keys):
        for key in keys:
            self.values.pop(key, None)

    def clear(self, prefix):
        InMemory.delete(self, [key for key in self.values.copy() if key.startswith(prefix)])

    def list_values(self):
        return [(key, len(value), self.times[key]) for key, value in self.values.items()]

    def record_uses(self, used_at_ns):
        self.times.update(used_at_ns)

    def used_bytes(self):
        return sum(map(len, self.values.copy().values()))


class TestSizeLimit(FullTierSuite):
    @pytest.fixture
    def open_tier(self):
        store = InMemory()
        return lambda size: kvplug.SizeLimit(store, size)


class TestTheDiskTier(FullTierSuite):
    @pytest.fixture
    def open_tier(self, tmp_path):
        return lambda size: Plugins().create(Kind.TIER, Choice("disk", {"path": tmp_path, "size": size, "min_free": 0}))


def stops_when_full(self, keys, values):
    return (
        [False]
        if self.usage().used_bytes + len(values[0][0]) > self._size
        else kvplug.SizeLimit.write(self, keys, values)
    )


# The methods that replace SizeLimit's, those that replace its tier's, and a test that must then fail.
BROKEN = {
    "stops taking writes": ({"write": stops_when_full}, {}, "test_a_full_tier_takes_writes"),
    "outgrows its size": ({}, {"delete": lambda *_: None}, "test_it_keeps_to_its_size_under_several_writers"),
    "counts from zero": ({}, {"list_values": lambda _: []}, "test_its_size_counts_what_was_there_before_a_restart"),
    "ignores hits": ({"touch": lambda *_: None}, {}, "test_a_chunk_that_is_hit_outlives_those_that_are_not"),
    "ignores heads": ({"touch": lambda *_: None}, {}, "test_a_prompt_longer_than_the_tier_keeps_its_head"),
    "forgets the order": ({}, {"record_uses": lambda *_: None}, "test_a_tail_goes_before_its_head"),
    "hides evictions": ({"evicted": lambda _: []}, {}, "test_what_it_reports_is_true"),
    "counts what is gone": (
        {"delete": lambda self, keys: self._tier.delete(keys)},
        {},
        "test_replacing_deleting_and_clearing_give_the_room_back",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_the_suite_catches_a_tier_that(fault):
    limit_methods, tier_methods, name = BROKEN[fault]
    limit, tier = type("Limit", (kvplug.SizeLimit,), limit_methods), type("Tier", (InMemory,), tier_methods)()
    test = getattr(FullTierSuite(), name)
    restarts = [True] if "restarts" in inspect.signature(test).parameters else []
    with pytest.raises(AssertionError):
        test(_LimitedStore(lambda size: limit(tier, size)), *restarts)


def write(tier, key, kib):
    return tier.write([key], [[memoryview(bytes(kib * KIB))]])[0]


def test_the_size_holds_at_every_moment_while_threads_write_delete_and_clear():
    class Slow(InMemory):
        def write(self, keys, values):
            time.sleep(0.0001)
            return super().write(keys, values)

        def delete(self, keys):
            time.sleep(0.0002)
            super().delete(keys)

    tier = kvplug.SizeLimit(store := Slow(), 64 * KIB)

    def work(seed):
        chance = random.Random(seed)
        for _ in range(250):
            key, roll = bytes([chance.randrange(3), chance.randrange(6)]), chance.random()
            if roll < 0.7:
                write(tier, key, chance.choice([1, 5, 40]))
            elif roll < 0.97:
                chance.choice([tier.touch, tier.delete])([key])
            else:
                tier.clear(key[:1])

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert 48 * KIB < store.most_bytes <= 64 * KIB
    assert (tier.usage().used_bytes, tier.usage().chunks) == (store.used_bytes(), len(store.values))


def test_a_write_that_hangs_does_not_stop_other_keys(monkeypatch):
    tier, entered, resume = kvplug.SizeLimit(store := InMemory(), 64 * KIB), threading.Event(), threading.Event()

    def hanging_write(keys, values):
        if keys == [b"slow"]:
            entered.set()
            assert resume.wait(30)
        return InMemory.write(store, keys, values)

    monkeypatch.setattr(store, "write", hanging_write)
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(write, tier, b"slow", 32)
        assert entered.wait(30)
        assert (write(tier, b"a", 32), write(tier, b"b", 32), tier.evicted()) == (True, True, [b"a"])
        resume.set()
    assert (slow.result(), sorted(store.values)) == (True, [b"b", b"slow"])


@pytest.mark.parametrize("method", ["delete", "write"])
def test_a_failure_of_the_tier_loses_no_room(method, monkeypatch):
    tier = kvplug.SizeLimit(store := InMemory(), 64 * KIB)
    write(tier, b"a", 64)
    with monkeypatch.context() as patch:
        patch.setattr(store, method, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            write(tier, b"b", 32)
    assert (write(tier, b"c", 32), write(tier, b"d", 32), sorted(store.values)) == (True, True, [b"c", b"d"])
    assert tier.usage().used_bytes == 64 * KIB


def test_a_write_that_the_tier_refuses_takes_no_room(monkeypatch):
    tier = kvplug.SizeLimit(store := InMemory(), 64 * KIB)
    monkeypatch.setattr(store, "write", lambda *_: [False])
    assert (write(tier, b"a", 8), tier.usage().used_bytes) == (False, 0)


def test_a_restart_with_a_smaller_size_and_a_clock_that_has_stepped_back(monkeypatch):
    tier = kvplug.SizeLimit(store := InMemory(), 128 * KIB)
    for key in b"a", b"b", b"c", b"d":
        write(tier, key, 32)
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    assert (write(kvplug.SizeLimit(store, 64 * KIB), b"e", 32), sorted(store.values)) == (True, [b"d", b"e"])


def test_a_size_without_a_unit_is_refused():
    with pytest.raises(kvplug.ConfigError, match="give a unit"):
        kvplug.SizeLimit(InMemory(), 200)
