"""Eight ranks, each with a cache of its own as in a process, save KV that they all have. Copies are slow."""

import threading
from contextlib import ExitStack

import pytest

import kvplug
from kvplug.client.copiers import Copy
from kvplug.connector import Report, Scheduler, Worker
from kvplug.testing import MockEngine, MockGroup, MockRequest, assert_idle, wait_until

REQUEST, BLOCKS = MockRequest(range(65)), list(range(17))
LATENT, STATE = MockGroup(replicated=True), MockGroup("state", recurrent=True)


@pytest.fixture
def start_ranks(start_server):
    with ExitStack() as stack:

        def start(groups, **server):
            config = start_server(**server).config
            caches = [stack.enter_context(kvplug.Cache(config)) for _ in range(8)]
            stack.callback(assert_idle, caches[0])
            ranks = [kvplug.Rank(tp=tp, tp_size=8) for tp in range(8)]
            engines = [
                MockEngine(cache, groups=groups, ranks=[rank]) for cache, rank in zip(caches, ranks, strict=True)
            ]
            for engine in engines:
                engine.compute(REQUEST, {group.name: BLOCKS for group in groups})
            return engines

        yield start


def save(scheduler, workers, computed):
    scheduler.save("r", BLOCKS, computed)
    step = scheduler.step()
    for worker in reversed(workers):
        worker.start_saves(step)


def reports(workers):
    for worker in workers:
        worker.wait()
    return sum((Report.of(worker.poll()) for worker in workers), Report())


def begin(engines):
    scheduler = Scheduler(engines[0].models[0])
    scheduler.begin("r", engines[0].keys(REQUEST), 65, load=False)
    return scheduler, [Worker(engine.models[0]) for engine in engines]


@pytest.mark.parametrize("groups", [[LATENT], [LATENT, STATE]], ids=["latent", "latent and state"])
def test_the_first_rank_writes_and_every_stored_token_counts_as_saved(start_ranks, monkeypatch, groups):
    engines, may_write, run, writers = start_ranks(groups), threading.Event(), Copy.run, set()
    scheduler, workers = begin(engines)

    def slow(copy, *arguments):
        if copy.to_host and copy.kv.layout.replicated:
            writers.add(copy.copier)
            assert may_write.wait(30)
        run(copy, *arguments)

    monkeypatch.setattr(Copy, "run", slow)
    for end in 16, 32, 48, 64:
        may_write.clear()
        save(scheduler, workers, end)
        assert scheduler.update(reports(workers[1:])) == []
        may_write.set()
        (finished,) = scheduler.update(reports(workers[:1]))
        assert (finished.job.start, finished.end) == (end - 16, end)
    assert (len(writers), [engine.load(REQUEST) for engine in engines]) == (1, [64] * 8)


def test_the_other_ranks_leave_room_for_what_the_first_writes(start_ranks):
    """A chunk is 4 KiB once and 4 KiB a rank, so three fit."""
    engines = start_ranks([LATENT, MockGroup("own")], size=(3 * 9 + 5) * 4096)
    scheduler, workers = begin(engines)
    scheduler.save("r", BLOCKS, 64)
    step = scheduler.step()
    for worker in reversed(workers):
        worker.start_saves(step), worker.wait()
    assert scheduler.update(reports(workers))[0].end == engines[5].load(REQUEST) == 24


@pytest.mark.parametrize("writer_fails", [False, True])
def test_a_rank_that_stores_by_itself_waits_for_the_writer_or_takes_its_place(start_ranks, monkeypatch, writer_fails):
    engines, may_write, run, copies = start_ranks([LATENT]), threading.Event(), Copy.run, []
    monkeypatch.setattr("kvplug.client.paths._WAIT_FOR_WRITER_SECONDS", 30)

    def first_is_slow(copy, *arguments):
        copies.append(copy)
        if copy is copies[0]:
            assert may_write.wait(30)
            assert not writer_fails
        run(copy, *arguments)

    monkeypatch.setattr(Copy, "run", first_is_slow)
    models, keys = [engine.models[0] for engine in engines], engines[0].keys(REQUEST)
    first = models[3].store(keys, BLOCKS)
    wait_until(lambda: copies)
    others = [model.store(keys, BLOCKS) for model in models if model is not models[3]]
    wait_until(lambda: sum(model._runtime.stores._continuations is not None for model in models) == 7)
    may_write.set()
    assert [future.result().tokens for future in (first, *others)] == [0 if writer_fails else 64] + [64] * 7
    assert (len(copies), engines[7].load(REQUEST)) == (1 + writer_fails, 64)
