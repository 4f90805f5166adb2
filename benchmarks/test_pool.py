"""Faulting in a pool of 8 GiB on two threads, against one."""

import os
import statistics
import time
from contextlib import closing

from targets import check

from kvplug._native import create_sealed_memory
from kvplug.builtin.cpu.mapping import PoolMapping
from kvplug.testing import wait_until

SIZE = 8 * 1024**3


def seconds_to_fault_in(threads):
    descriptor = create_sealed_memory("kvplug-bench", SIZE)
    try:
        with closing(PoolMapping(descriptor)) as pool:
            began = time.perf_counter()
            pool.fault_in(allocate=True, threads=threads)
            wait_until(lambda: pool.faulted_bytes == SIZE, 60)
            return time.perf_counter() - began
    finally:
        os.close(descriptor)


def test_two_threads_against_one(benchmark, report):
    seconds = {1: [], 2: []}

    def one_round():
        for threads, times in seconds.items():
            # A virtual machine gives idle memory back to its host, and the first to touch it again pays for that.
            seconds_to_fault_in(2)
            times.append(seconds_to_fault_in(threads))

    benchmark.pedantic(one_round, rounds=7)
    one, two = map(statistics.median, seconds.values())
    report("{two:.2f} s on two threads, and {one:.2f} s on one", one=one, two=two)
    check("speed against one thread", one / two, at_least=1.6)
