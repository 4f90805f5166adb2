"""A large pool is pinned without harm to the engine. The simulated runtime has the driver's costs."""

import os
import threading
from contextlib import ExitStack

import pytest
from gpu_helpers import engine

import kvplug
from kvplug.builtin.cpu import pinning
from kvplug.builtin.metrics.figures import Figures
from kvplug.cli.status_view import view
from kvplug.testing import MockRequest, ServerProcess, wait_until

pytestmark = pytest.mark.simulated
REQUEST = MockRequest(range(32))
MIB, PIECE = 2**20, 32 * 2**20


def pinned(cache):
    return cache.status().tiers[0].details["gpu_pinned_bytes"]


def states(cache):
    return [worker.state for worker in cache.status().workers]


@pytest.fixture
def held_back(monkeypatch):
    """The pool is not pinned until this is set."""
    may_pin, pin = threading.Event(), pinning.Pinner._pin_next_piece
    monkeypatch.setattr(pinning.Pinner, "_pin_next_piece", lambda pinner: pin(pinner) if may_pin.is_set() else 0.01)
    return may_pin


@pytest.mark.parametrize("kernel_below", [0, 2**20])
def test_the_start_does_not_wait_for_pinning_and_no_copy_blocks_in_the_driver(gpu, open_cache, held_back, kernel_below):
    mock = engine(gpu, cache := open_cache(copy={"kernel_below": kernel_below}))
    assert (mock.save(REQUEST), mock.load(REQUEST), pinned(cache)) == (32, 32, 0)
    held_back.set()
    wait_until(lambda: pinned(cache))
    assert (mock.load(REQUEST), gpu.count("copies that blocked")) == (32, 0)


@pytest.mark.parametrize("pieces", [0, 1])
def test_failed_pinning_only_slows_copies(gpu, open_cache, held_back, caplog, monkeypatch, pieces):
    monkeypatch.setattr(pinning, "_RETRY_SECONDS", 0.01)
    mock = engine(gpu, cache := open_cache(tiers=[{"type": "cpu", "size": "40MiB"}]))
    gpu.fail("cudaHostRegister", 2, after=pieces)
    held_back.set()
    wait_until(lambda: states(cache) == ["failed"])
    assert (pinned(cache), mock.save(REQUEST), mock.load(REQUEST)) == (pieces * PIECE, 32, 32)
    gpu.fail("cudaHostRegister", 0)
    wait_until(lambda: states(cache) == ["pinned"])
    assert (pinned(cache), caplog.text.count("pinning the pool stopped")) == (40 * MIB, 1)


def test_pinning_stops_at_a_floor_of_free_gpu_memory_and_goes_on_later(gpu, open_cache, held_back, caplog, monkeypatch):
    monkeypatch.setattr(pinning, "_RETRY_SECONDS", 0.01)
    cache = open_cache(tiers=[{"type": "cpu", "size": "256MiB"}], copy={"min_free_gpu_memory": "100MiB"})
    mock, table_bytes = engine(gpu, cache), PIECE // 512
    gpu.set_costs(free_bytes=100 * MIB + 2 * table_bytes)
    held_back.set()
    wait_until(lambda: states(cache) == ["low_gpu_memory"])
    assert (pinned(cache), gpu.count("free bytes")) == (3 * PIECE, 100 * MIB - table_bytes)
    assert "stopped at 96 MiB of 256 MiB" in caplog.text
    assert "copy.min_free_gpu_memory is 100 MiB" in caplog.text
    assert mock.save(REQUEST) == mock.load(REQUEST) == 32
    gpu.set_costs()
    wait_until(lambda: pinned(cache) == 256 * MIB)


@pytest.mark.parametrize("ranks", [1, 8])
def test_all_ranks_together_leave_the_drivers_lock_free_most_of_the_time(gpu, held_back, monkeypatch, ranks):
    """Sleeps can only be longer than asked for, so a slow machine does not make this fail."""
    monkeypatch.setattr(pinning, "_REPORT_SECONDS", 0)
    with ServerProcess({"tiers": [{"type": "cpu", "size": "256MiB"}]}) as server, ExitStack() as stack:
        caches = [stack.enter_context(kvplug.Cache(server.config)) for _ in range(ranks)]
        for rank, cache in enumerate(caches):
            engine(gpu, cache, chunk_tokens=8, ranks=[kvplug.Rank(tp=rank, tp_size=ranks)])
        contexts = [cache._runtime.service._server.pool.pinning for cache in caches]
        wait_until(lambda: all(context.count_workers() == ranks for context in contexts))
        gpu.set_costs(seconds_to_pin_a_piece=0.004)
        held_back.set()
        wait_until(lambda: states(caches[0]) == ["pinned"] * ranks, 60)
        assert gpu.cuda.sim_share_locked() < 0.45

        before = gpu.count("registrations")
        gpu.set_costs(seconds_to_pin_a_piece=0.004)
        server.stop(9)
        wait_until(lambda: gpu.count("registrations") == before - 8 * ranks, 60)
        assert gpu.cuda.sim_share_locked() < 0.45


def test_closing_does_not_pause(gpu, monkeypatch):
    with ServerProcess({"tiers": [{"type": "cpu", "size": "128MiB"}]}) as server, kvplug.Cache(server.config) as cache:
        engine(gpu, cache, chunk_tokens=8)
        wait_until(lambda: states(cache) == ["pinned"])
        before, pauses = gpu.count("registrations"), []
        monkeypatch.setattr(pinning, "_paced", lambda call, _: call() or 999)
        monkeypatch.setattr(pinning.time, "sleep", pauses.append)
        cache.close()
        monkeypatch.undo()
        assert (999 in pauses, gpu.count("registrations")) == (False, before - 4)


def test_each_workers_progress_shows_until_it_leaves(gpu, held_back):
    from rich.console import Console

    with ServerProcess({"tiers": [{"type": "cpu", "size": "64MiB"}]}) as server, kvplug.Cache(server.config) as first:
        held_back.set()
        engine(gpu, first, chunk_tokens=8)
        wait_until(lambda: states(first) == ["pinned"])
        assert pinned(first) == 64 * MIB
        held_back.clear()
        for _ in range(2):  # the second takes the first's number
            with kvplug.Cache(server.config) as second:
                engine(gpu, second, chunk_tokens=8)
                wait_until(lambda: states(first) == ["pinned", "pinning"])
                status = first.status()
                found = [(each.number, each.process, each.device, each.pinned_bytes) for each in status.workers]
                assert (found, pinned(first)) == (
                    [(0, os.getpid(), "cuda:1", 64 * MIB), (1, os.getpid(), "cuda:1", 0)],
                    0,
                )
            wait_until(lambda: states(first) == ["pinned"])

    (metric,) = [each for each in Figures(lambda: status).collect() if each.name == "kvplug_worker_pinned_bytes"]
    assert [(sample.labels["worker"], sample.value) for sample in metric.samples] == [("0", 64 * MIB), ("1", 0)]
    with (console := Console(width=200)).capture() as shown:
        console.print(view(status))
    assert "64 MiB (100%)" in shown.get()


def test_the_next_servers_hits_do_not_wait_for_the_old_pool_to_be_unpinned(gpu, monkeypatch):
    may_unpin, close = threading.Event(), pinning.Pinner.close
    monkeypatch.setattr(pinning.Pinner, "close", lambda pinner: (may_unpin.wait(60), close(pinner)))
    with ServerProcess({"tiers": [{"type": "cpu", "size": "4MiB"}]}) as server, kvplug.Cache(server.config) as cache:
        mock = engine(gpu, cache, chunk_tokens=8)
        server.stop(9)
        server.start()
        wait_until(lambda: mock.save(REQUEST) == mock.load(REQUEST) == 32)
        may_unpin.set()
