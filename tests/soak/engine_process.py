"""Starts, watches and ends an engine: one process for its scheduler, and one for each rank."""

import faulthandler
import gc
import itertools
import logging
import multiprocessing
import os
import random
import secrets
import signal
import time
from contextlib import suppress

import memory
import psutil
import rank
from boards import EngineBoard
from engine import Engine

import kvplug

# Engines are forked from one process that has imported torch, which saves each of them seconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["psutil", "kvplug.connector", "kvplug.segments", "kvplug.testing.engine"])
HANG_SECONDS = 120


class EngineProcess:
    def __init__(self, name, kind, config, soak_board, rng):
        self.name, self.board = name, PROCESSES.RawValue(EngineBoard)
        self._arguments, self._rng = (kind, {**config, "connect_seconds": 60}, soak_board, self.board), rng
        self.start()

    def start(self):
        self._pipe, theirs = PROCESSES.Pipe()
        self.board.stepped_at, self.board.busy_since = time.time(), 0
        self._process = PROCESSES.Process(target=_run, args=(theirs, *self._arguments, self._rng.random()))
        self._process.start()
        theirs.close()
        self._pipe.recv()
        self._is_killed = False

    def processes(self):
        """The scheduler, and then the ranks."""
        scheduler = psutil.Process(self._process.pid)
        return [scheduler, *scheduler.children()]

    def kill(self):
        self._is_killed = True
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()

    def check(self):
        if self._is_killed:
            return
        assert self._process.is_alive(), f"engine {self.name!r} failed; its error is above"
        if time.time() - (self.board.busy_since or self.board.stepped_at) > HANG_SECONDS:
            for process in self.processes():
                process.send_signal(signal.SIGUSR1)
                time.sleep(0.2)
            raise AssertionError(f"engine {self.name!r} hangs; its stacks are above")

    def ask(self, question):
        """`measure` or `faults`. The scheduler's answer, and then the ranks'."""
        self._pipe.send(question)
        assert self._pipe.poll(HANG_SECONDS), f"engine {self.name!r} hangs"
        return self._pipe.recv()


def _run(pipe, kind, config, soak_board, board, seed):
    os.setpgid(0, 0)
    faulthandler.register(signal.SIGUSR1)
    logging.getLogger("kvplug").setLevel(logging.ERROR)
    gc.freeze()
    instance, fork, pipes = secrets.token_hex(8), multiprocessing.get_context("fork"), []
    places = itertools.product(range(kind.pp_size), range(kind.tp_size))
    ranks = [kvplug.Rank(tp=tp, tp_size=kind.tp_size, pp=pp, pp_size=kind.pp_size) for pp, tp in places]
    for each in ranks:
        ours, theirs = fork.Pipe()
        fork.Process(target=rank.serve, args=(theirs, config, kind, each, instance), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    pipe.send("forked")

    def on_ranks(method, *arguments):
        for each in pipes:
            each.send((method, arguments))
        return [each.recv() for each in pipes]

    cache = kvplug.Cache(config)
    model = rank.register(cache, kind, ranks[0], instance).models[0]
    engine = Engine(kind, model, on_ranks, soak_board, board, random.Random(seed))
    while True:
        engine.step()
        if pipe.poll():
            question = pipe.recv()
            pipe.send([memory.measure_this_process() if question == "measure" else cache.faults, *on_ranks(question)])
