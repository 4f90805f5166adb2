"""Everything that runs in a soak, and the checks that are made while it runs."""

import logging
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import Future
from contextlib import closing, suppress

from boards import SoakBoard
from deployment import Deployment
from engine_process import HANG_SECONDS, PROCESSES, EngineProcess
from erasing import Eraser, ExpiryClock
from pacing import Pacer
from probe import Probe
from shape import TIERS

import kvplug
from kvplug.testing import assert_idle

TICK_SECONDS = 0.2


class World:
    def __init__(self, shape, cores, server_log, rng, cleanup):
        logging.getLogger("kvplug").setLevel(logging.ERROR)
        self.shape, self.board = shape, PROCESSES.RawValue(SoakBoard)
        self.deployment = Deployment(shape, server_log, cleanup)
        self.server, self.server_is_away = self.deployment.server, False
        self.engines, self.board.is_resting = {}, True
        for name, kind in shape.engines().items():
            self.engines[name] = EngineProcess(name, kind, self.server.config, self.board, rng)
            cleanup.callback(self.engines[name].kill)
        self.cache = kvplug.Cache({**self.server.config, "connect_seconds": 60})
        self.pacer = Pacer(cores, shape.chunks_in(TIERS[0]) // 8, self.cache, self.board)
        self.probe, engines = Probe(self.cache), list(self.engines.values())
        self.eraser = cleanup.enter_context(
            closing(Eraser(self.cache, engines, self.board, shape.erase_every_seconds, random.Random(rng.random())))
        )
        self._expiry = ExpiryClock(engines, self.board, shape.max_age_seconds)
        self._ticked_at = 0
        self.peak_chunks, self.evictions = Counter(), Counter()
        self.usage = defaultdict(list)
        """By process, what `rest` has measured."""
        self.board.is_resting = False

    def watch(self, seconds, until=lambda: False):
        """False if the time ran out first."""
        deadline = time.monotonic() + seconds
        while True:
            if time.monotonic() > self._ticked_at + TICK_SECONDS:
                self._tick()
            if until():
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)

    def call(self, function, *arguments):
        """On another thread, so that the watch goes on. It is tried again while the server or a tier is too busy."""
        future = Future()

        def run():
            try:
                while not future.done():
                    with suppress(kvplug.UnavailableError):
                        return future.set_result(function(*arguments))
                    time.sleep(TICK_SECONDS)
            except BaseException as error:  # noqa: BLE001 (the caller gets it)
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        assert self.watch(HANG_SECONDS, future.done), f"{function.__qualname__} hangs or keeps failing"
        return future.result()

    def await_hits(self):
        """From every tier, and for every engine. Returns the seconds that it took."""
        began, tiers = time.monotonic(), set(TIERS)
        before = {name: engine.board.checked_tokens for name, engine in self.engines.items()}

        def missing():
            if tiers:
                tiers.difference_update(self.call(self.probe.tiers_that_hit))
            return [
                *tiers,
                *(name for name, engine in self.engines.items() if engine.board.checked_tokens == before[name]),
            ]

        # The probe's calls wait behind the engines' writes, and those could evict its chunk before it is loaded.
        self.pacer.holds_back = True
        assert self.watch(HANG_SECONDS, lambda: not missing()), f"no hits came back for {missing()}: {self.status()}"
        self.pacer.holds_back = False
        return time.monotonic() - began

    def status(self):
        return self.call(self.cache.status)

    def note_how_full(self):
        status = self.status()
        self.peak_chunks |= Counter(self.deployment.count_chunks(status))
        self.evictions |= Counter(self.deployment.count_evictions(status))

    def rest(self):
        """Lets all requests end, checks that nothing is left of them, and measures the processes."""
        self.board.is_resting, began = True, time.time()
        boards = [engine.board for engine in self.engines.values()]
        self.watch(2 * HANG_SECONDS, lambda: all(board.stores_finished_before > began + 0.1 for board in boards))
        with self.eraser.paused(HANG_SECONDS):
            # The engines stay connected, since leaving would end their holds.
            self.call(assert_idle, self.cache, 30)
            for tier in "disk", "gds":
                used = self.deployment.bytes_on_disk(tier)
                assert used <= self.deployment.sizes[tier], f"the {tier} tier takes {used} bytes"
            # The pool's index is as large as the pool is full, so it is always measured empty.
            self.call(lambda: self.cache.clear(tier=TIERS[0]))
            scheduler, first_rank, *_ = self.engines["large"].ask("measure")
            for name, usage in {"server": self.server.measure(), "scheduler": scheduler, "rank": first_rank}.items():
                self.usage[name].append(usage)
        self.board.is_resting = False

    def total(self, figure):
        return sum(getattr(engine.board, figure) for engine in self.engines.values())

    def _tick(self):
        assert self.server_is_away or self.server.process.poll() is None, "the server died"
        assert self.eraser.thread.is_alive(), "an erasure failed; its error is above"
        assert self.pacer.thread.is_alive(), "the pacer failed; its error is above"
        for engine in self.engines.values():
            engine.check()
        self._expiry.tick()
        self._ticked_at = time.monotonic()
