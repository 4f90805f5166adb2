"""Ten times the tokens, ranks or registrations cost about ten times the work. Work is counted in lines of Python."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import kvplug

PACKAGE = str(Path(kvplug.__file__).parent)


def traced(work):
    """Calls `work` with a function that gives how many lines of kvplug have run so far."""
    lines, earlier = itertools.count(), threading.gettrace()

    def trace(frame, event, _):
        if frame.f_code.co_filename.startswith(PACKAGE):
            next(lines)
            return trace

    threading.settrace(trace)
    try:
        # Only new threads are traced, and the main thread would hand its calls to one that is already running.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(work, lambda: next(lines)).result()
    finally:
        threading.settrace(earlier)


def lines_for_a_request(open_cache, chunks=4, ranks=1):
    """A prefill that saves four chunks in each step, and then a lookup and a load of it all."""

    def request(lines):
        cache, kv = open_cache(), kvplug.PagedKV([torch.zeros(chunks, 1)], block_size=8)
        models = [cache.register("m", revision="", kv=kv, rank=kvplug.Rank(tp=n, tp_size=ranks)) for n in range(ranks)]
        keys, blocks, before = models[0].keys(range(8 * chunks)), range(chunks), lines()
        for start, model in itertools.product(range(0, keys.tokens, 32), models):
            assert model.store(keys, blocks, start=start, end=start + 32).result().tokens == 32
        with models[0].lookup(keys) as hit:
            assert all(model.retrieve(hit, blocks).result().tokens == keys.tokens for model in models)
        return lines() - before

    return traced(request)


def lines_for_a_status(open_cache, differing, engines):
    def status(lines):
        cache, layout = open_cache(), kvplug.Layout(block_size=8, block_bytes=64, dtype="", arrangement="")
        for number in range(engines):
            cache.register("m", kv=layout, **{"revision": "", differing: str(number)})
        before = lines()
        assert len(cache.status().models) == engines
        return lines() - before

    return traced(status)


@pytest.mark.parametrize(("what", "few"), [("chunks", 40), ("ranks", 4)])
def test_a_request(open_cache, what, few):
    small, large = (lines_for_a_request(open_cache, **{what: count}) for count in (few, 10 * few))
    assert 2 * small < large < 12 * small


@pytest.mark.parametrize("differing", ["instance", "revision"])
def test_a_status(open_cache, differing):
    small, large = (lines_for_a_status(open_cache, differing, engines) for engines in (20, 200))
    assert 2 * small < large < 12 * small
