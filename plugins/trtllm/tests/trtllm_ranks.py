"""What each of two ranks does, in a process of its own."""

import time
from contextlib import closing

import pytest
from trtllm_driver import PROMPT, Driver, Request, Variation, arguments
from trtllm_modules import Ranks

import kvplug
from kvplug.client import transfers


def run_rank(rank, pipes, model, latent, kill):
    """The second is slow."""
    if rank:
        for kind in transfers.Store, transfers.Retrieve:
            kind.run = lambda *args, run=kind.run: (time.sleep(0.05), run(*args))[1]
    ranks, loaded = Ranks(rank, pipes), []
    for variation in Variation("G1"), Variation(manager_v2=True, overlap=True, chunk=96):
        with closing(Driver(arguments(model, tensor_parallel_size=2), variation, ranks, latent=latent)) as engine:
            loaded += engine.run(Request(PROMPT)) + engine.run(Request(PROMPT), Request(PROMPT, local=64))
            loaded.append(engine.worker.cache.status().tiers[0].chunks)
            if variation.overlap:
                engine.add(Request(PROMPT))
                with pytest.raises(kvplug.UnavailableError, match="promised KV"):
                    engine.step(after_lookups=kill or (lambda: None))
    return loaded
