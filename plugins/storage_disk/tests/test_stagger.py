"""One large call waits, so that the disk has work when the others end."""

import threading
from contextlib import closing

import pytest

from kvplug.testing import wait_until
from kvplug_storage_disk import DiskTier, Options, stagger

LARGE, SMALL = [memoryview(bytes(4 * 2**20))], [memoryview(bytes(4096))]


class Calls:
    """Calls to a tier whose files take as long as the test says."""

    def __init__(self, tier, method):
        self._tier, self._method = tier, method
        self.begun, self._may_end, self._threads = [], {}, {}
        tier.read_file = tier.write_file = lambda key, *_: (self.begun.append(key[0]), self._may_end[key[0]].wait())

    def start(self, *numbers, value=LARGE):
        for number in numbers:
            calls = sum(each._calls for each in (self._tier._reads, self._tier._writes))
            self._may_end[number] = threading.Event()
            self._threads[number] = threading.Thread(target=self._method, args=[[bytes([number])], [value]])
            self._threads[number].start()
            wait_until(lambda: number in self.begun or self._tier._reads._calls + self._tier._writes._calls > calls)  # noqa: B023

    def end(self, *numbers):
        for number in numbers:
            self._may_end[number].set()
        for number in numbers:
            self._threads.pop(number).join()

    def end_all(self):
        self.end(*self._threads)

    def assert_begun(self, *numbers):
        wait_until(lambda: len(self.begun) >= len(numbers))
        assert sorted(self.begun) == list(numbers)


@pytest.fixture(params=["read", "write"])
def calls(request, disk, monkeypatch):
    monkeypatch.setattr(stagger, "_MAX_WAIT_SECONDS", 60)
    with closing(DiskTier(Options(disk.path, 2**30))) as tier:
        yield (calls := Calls(tier, getattr(tier, request.param)))
        calls.end_all()


def test_the_last_of_the_threads_begins_when_another_ends(calls):
    calls.start(0, 1)
    calls.assert_begun(0, 1)
    calls.start(2, 3)
    calls.assert_begun(0, 1, 2)
    calls.end(0, 1, 2)
    calls.assert_begun(0, 1, 2, 3)
    calls.start(4, 5, 6)
    calls.assert_begun(0, 1, 2, 3, 4, 5)


def test_small_calls_never_wait(calls):
    calls.start(0, 1, 2)
    calls.start(3, 4, value=SMALL)
    calls.assert_begun(0, 1, 3, 4)


def test_calls_that_hang_do_not_hold_up_the_next_for_long(calls, monkeypatch):
    monkeypatch.setattr(stagger, "_MAX_WAIT_SECONDS", 0.01)
    calls.start(0, 1, 2)
    calls.assert_begun(0, 1, 2)
