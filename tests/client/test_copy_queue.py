"""The order in which one worker's transfers start."""

import threading
from contextlib import closing

from kvplug.client.copiers import Copy
from kvplug.client.copy_queue import LOAD_THREADS, CopyQueue, Task
from kvplug.testing import MockEngine, MockRequest, wait_until


def test_a_short_load_does_not_wait_for_a_long_one(cache, monkeypatch):
    engine, long, short = MockEngine(cache), MockRequest(range(128)), MockRequest(range(1, 9))
    engine.save(long), engine.save(short)
    model, short_has_ended, run = engine.models[0], threading.Event(), Copy.run

    def long_ends_last(copy, *arguments):
        assert len(copy.blocks) == 2 or short_has_ended.wait(30)
        run(copy, *arguments)

    monkeypatch.setattr(Copy, "run", long_ends_last)
    with model.lookup(engine.keys(long)) as hit, engine.blocks_for(long) as blocks, engine.blocks_for(long) as more:
        loads = [model.retrieve(hit, blocks), model.retrieve(hit, more)]
        assert engine.load(short) == 8
        short_has_ended.set()
        assert [load.result().tokens for load in loads] == [128, 128]


def test_only_much_shorter_tasks_pass_and_the_longest_is_not_starved():
    sizes, started = [100, 90, 60, 50, 40, 20, 5], []
    may_end = {size: threading.Event() for size in sizes}

    def after_ending(size, count):
        may_end[size].set()
        wait_until(lambda: len(started) == count)
        return started[-1]

    with closing(CopyQueue("test", LOAD_THREADS)) as lane:
        for size in sizes:
            lane.submit(None, lambda size=size: (started.append(size), may_end[size].wait(30)), Task(size))
        wait_until(lambda: len(started) == 3)
        assert sorted(started) == [20, 50, 100]
        assert [after_ending(100, 4), after_ending(20, 5), after_ending(90, 6)] == [90, 5, 60]
        for event in may_end.values():
            event.set()
    assert started[-1] == 40
