"""Keeps the soak to a share of the machine, and its ordinary load to what the tiers can write."""

import math
import os
import threading
import time
from contextlib import suppress

import psutil

import kvplug

# What a burst has overspent is paid back for at most this long, and what a stall has saved lasts no longer.
MAX_SECONDS_OWED, MAX_SECONDS_SAVED = 20, 1
TICK_SECONDS, LIST_PROCESSES_SECONDS = 0.25, 2


def use_only(cores):
    """For this process and its children. On a busy machine, threads on several cores wait long for each other's GIL."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-math.ceil(cores) :])


class Pacer:
    """Bursts take no notice of it."""

    def __init__(self, cores, max_waiting_writes, cache, board):
        self._max_waiting_writes, self._cache, self._board = max_waiting_writes, cache, board
        self._cores, self._credit_seconds = cores, 0
        self._cpu_seconds, self._listed_at = {}, 0  # by process
        self._began_at = self._updated_at = time.monotonic()
        self._total_seconds, self.is_fault_on, self.holds_back = 0, False, False
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    @property
    def mean_cores(self):
        return self._total_seconds / (self._updated_at - self._began_at)

    def _run(self):
        while True:
            self._board.wants_requests = self._has_spare_cpu() and not self.holds_back and self._tiers_keep_up()
            time.sleep(TICK_SECONDS)

    def _tiers_keep_up(self):
        """During a fault a tier that is down does not count, so that the fault meets the full load."""
        with suppress(kvplug.UnavailableError, kvplug.ClosedError):
            tiers = [tier for tier in self._cache.status().tiers[1:] if tier.healthy or not self.is_fault_on]
            return all(tier.details["waiting_writes"] <= self._max_waiting_writes for tier in tiers)
        return True

    def _has_spare_cpu(self):
        now, spent = time.monotonic(), self._newly_spent_seconds()
        credit = self._credit_seconds + self._cores * (now - self._updated_at) - spent
        self._credit_seconds = min(max(credit, -MAX_SECONDS_OWED * self._cores), MAX_SECONDS_SAVED * self._cores)
        self._updated_at, self._total_seconds = now, self._total_seconds + spent
        return self._credit_seconds > 0

    def _newly_spent_seconds(self):
        before, self._cpu_seconds = self._cpu_seconds, {}
        processes = list(before)
        if time.monotonic() > self._listed_at + LIST_PROCESSES_SECONDS:
            processes, self._listed_at = [psutil.Process(), *psutil.Process().children(True)], time.monotonic()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                self._cpu_seconds[process] = sum(process.cpu_times()[:2])
        return sum(seconds - before.get(process, 0) for process, seconds in self._cpu_seconds.items())
