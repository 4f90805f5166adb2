"""Groups that are cut into slices are shared between tensor-parallel sizes."""

import itertools

import pytest
import torch

import kvplug
from kvplug.connector import Report, Scheduler, Worker
from kvplug.testing import wait_until

HEADS = 4
KV = torch.randn(2, 8, HEADS, 4, 16, generator=torch.Generator().manual_seed(0))  # layer, block, head, token, content


class Engine:
    def __init__(self, cache, tp_size):
        self.memory, models = [], []
        for tp in range(tp_size):
            first, count = tp * HEADS // tp_size, max(HEADS // tp_size, 1)
            # With the layers inside each block, a rank's only head touches its own in the next layer.
            own = torch.zeros(8, 2, count, 4, 16).transpose(0, 1)
            kv = {
                f"kv/{first + n}": kvplug.PagedKV(
                    own[:, :, n].unbind(), 4, tp_slice=kvplug.TpSlice("kv", first + n, HEADS)
                )
                for n in range(count)
            }
            rank = kvplug.Rank(tp=tp, tp_size=tp_size)
            models.append(cache.register("sliced", revision="1", kv=kv, rank=rank, instance=str(id(self))))
            self.memory.append((own, KV[:, :, first : first + count]))
        self.scheduler, self.workers = Scheduler(models[0]), list(map(Worker, models))
        self.scheduler.begin(0, models[0].keys(range(33)), 33)

    def run(self):
        step, finished = self.scheduler.step(), []
        for worker in self.workers:
            worker.start_loads(step)
            worker.start_saves(step)
            worker.wait()
            finished += self.scheduler.update(Report.of(worker.poll()))
        return [item.end for item in finished]


@pytest.mark.parametrize(("saving", "loading"), list(itertools.permutations([1, 2, 4, 8], 2)))
def test_any_size_loads_what_any_other_stored(cache, saving, loading):
    saver = Engine(cache, saving)
    for own, expected in saver.memory:
        own.copy_(expected)
    saver.scheduler.save(0, {"kv": range(8)}, 32)
    assert (saver.run(), cache.status().tiers[0].chunks) == ([32], 4 * HEADS)

    loader = Engine(cache, loading)
    wait_until(lambda: loader.scheduler.match(0, 0) == 32)
    loader.scheduler.claim(0, {"kv": range(8)}, 32)
    assert loader.run() == [32]
    assert all(torch.equal(own, expected) for own, expected in loader.memory)
    assert [model.differs for model in cache.status().models] == ["", ""]


@pytest.mark.parametrize(("index", "count", "tp_size"), [(2, 4, 2), (0, 3, 2), (1, 2, 4), (0, 2, 3), (2, 2, 1)])
def test_a_slice_that_is_not_on_the_rank_is_refused(cache, index, count, tp_size):
    def register():
        kv = kvplug.PagedKV(KV[0], 4, tp_slice=kvplug.TpSlice("kv", index, count))
        cache.register("sliced", revision="1", kv=kv, rank=kvplug.Rank(tp_size=tp_size))

    with pytest.raises(kvplug.LayoutError, match="slice"):
        register()
