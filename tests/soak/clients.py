"""The soak's clients: each a process with a mock engine, which exits at the first wrong byte."""

import faulthandler
import logging
import multiprocessing
import os
import random
import signal
import threading
import time
import traceback

import torch

import kvplug
from kvplug.connector import Scheduler
from kvplug.testing import MockEngine, MockGroup, MockRequest

THREADS = 2
TENANTS = [None, "large", "large", "large", "small", "small too"]
HYBRID = [MockGroup(), MockGroup("window", window=12, block_size=2), MockGroup("state", recurrent=True, block_size=8)]
KINDS = [
    {"name": "dense"},
    {"name": "dense"},  # a replica, which shares its KV
    {
        "name": "parallel",
        "tp_size": 2,
        "pp_size": 2,
        "groups": [MockGroup(layers=1, order="0LB12", dtype=torch.float16)],
    },
    {"name": "latent", "tp_size": 2, "groups": [MockGroup(replicated=True, block_shape=(4, 333), order="BL01")]},
    {"name": "hybrid", "groups": HYBRID},
]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "kvplug.testing.engine"])


class Client:
    """It shares plain numbers, since a process that is killed would keep a lock."""

    def __init__(self, config, kind, rng):
        self._config, self._kind, self._rng = config, kind, rng
        self.hit_tokens, self.requests = _context.RawArray("q", THREADS), _context.RawArray("q", THREADS)
        self.beats, self.is_resting = _context.RawArray("d", THREADS), _context.RawValue("b")
        self.start()

    def start(self):
        self.excuse()
        shared = self.hit_tokens, self.requests, self.beats, self.is_resting
        arguments = self._config, self._kind, self._rng.random(), *shared
        self.process = _context.Process(target=_run, args=arguments, daemon=True)
        self.process.start()

    def excuse(self):
        """It has not been running."""
        self.beats[:] = [time.monotonic()] * THREADS


def _request(rng):
    """One of several lengths of a text; a few texts are popular, and some come once."""
    text = rng.getrandbits(30) if rng.random() < 0.1 else int(48 * rng.random() ** 2)
    return MockRequest([text, *range(rng.randint(4, 72))], salt=TENANTS[text % len(TENANTS)])


def _run(config, kind, seed, hit_tokens, requests, beats, is_resting):
    faulthandler.register(signal.SIGUSR1)
    logging.getLogger("kvplug").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    engine = MockEngine(kvplug.Cache({**config, "connect_seconds": 60}), blocks=128, **kind)

    def serve(thread):
        rng, scheduler = random.Random(seed + thread), Scheduler(engine.models[0])
        while True:
            beats[thread] = time.monotonic()
            if not is_resting.value:
                request = _request(rng)
                if rng.random() < 0.1:  # it is aborted
                    scheduler.begin(0, engine.keys(request), len(request.tokens))
                    time.sleep(rng.random() * 0.004)
                    scheduler.match(0, 0)
                    scheduler.finish(0)
                    continue
                if rng.random() < 0.05:
                    engine.models[0].prefetch(engine.keys(request), seconds=1)
                if rng.random() < 0.05:
                    engine.models[0].retain(engine.keys(request), seconds=0.5)
                hit_tokens[thread] += engine.load(request, start=rng.choice([0, 0, 8]))
                engine.save(request)
                requests[thread] += 1
            time.sleep(0.01)

    def fail(failure):
        traceback.print_exception(failure.exc_value)
        os._exit(1)

    threading.excepthook = fail
    for thread in range(THREADS):
        threading.Thread(target=serve, args=[thread]).start()
    threading.Event().wait()
