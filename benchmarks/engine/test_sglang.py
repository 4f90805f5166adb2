"""`make bench-engines`: 128 pages of 64 tokens in Llama-3.1-8B's shape, between SGLang's host pool and a backend."""

import ctypes
import itertools
import random
import shutil
import time
from collections import defaultdict
from contextlib import closing
from statistics import median

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheFile
from sglang_pools import attach, mha_pool, publish_arguments, slots, storage_config
from targets import check

import kvplug
from kvplug.testing import ServerProcess, wait_until

PAGES, NBYTES = 128, 2**30


@pytest.mark.parametrize("layout", ["page_first", "layer_first"])
def test_a_batch(layout, tmp_path):
    publish_arguments()
    pool = mha_pool(layout, pages=2 * PAGES, page_size=64, layers=32, heads=8, size=128)
    pool.kv_buffer.view(torch.int16).random_(2**14)
    shuffled = random.Random(0).sample(range(2 * PAGES), 2 * PAGES)
    sources, targets = slots(pool, shuffled[:PAGES]), slots(pool, shuffled[PAGES:])
    one, other = torch.ones(NBYTES, dtype=torch.uint8), torch.ones(NBYTES, dtype=torch.uint8)
    files, seconds = HiCacheFile(storage_config({"file_storage_path": str(tmp_path)})), defaultdict(list)

    def memcpy(_):
        return [ctypes.memmove(other.data_ptr(), one.data_ptr(), NBYTES)]

    def kvplug_write(keys):
        return backend.batch_set_v1(keys, sources)

    def kvplug_read(keys):
        return backend.batch_get_v1(keys, targets)

    # As SGLang's controller calls that backend, but without pinned memory.
    def file_write(keys):
        return [files.batch_set(keys, [pool.get_data_page(slot) for slot in sources[::64]])]

    def file_read(keys):
        pages = files.batch_get(keys, [torch.zeros(NBYTES // PAGES // 2, dtype=pool.dtype) for _ in keys])
        return [
            pool.set_from_flat_data_page(slot, page) is None for slot, page in zip(targets[::64], pages, strict=True)
        ]

    with (
        ServerProcess({"tiers": [{"type": "cpu", "size": 2 * NBYTES}]}) as server,
        kvplug.Cache(server.config) as cache,
        closing(attach(server.config, {"kv": pool})) as backend,
    ):
        wait_until(lambda: cache.status().tiers[0].details["faulted_in_bytes"] == 2 * NBYTES)
        for number, work in itertools.product(range(11), (memcpy, kvplug_write, kvplug_read, file_write, file_read)):
            keys = [f"{number}-{page}" for page in range(PAGES)]
            began = time.perf_counter()
            assert all(work(keys))
            seconds[work.__name__].append(time.perf_counter() - began)
            if work is kvplug_read:
                assert torch.equal(pool.get_data_page(sources[-64]), pool.get_data_page(targets[-64]))
            if work is file_read:
                files.clear()
    shutil.rmtree(tmp_path)
    for name, rounds in seconds.items():
        ours, floor = median(rounds[2:]), median(seconds["memcpy"][2:])
        print(f"{name}: {floor / ours:.2f}x the speed of memcpy ({NBYTES / ours / 1e9:.1f} GB/s)")
        if name.startswith("kvplug"):
            check(f"{name}: speed against memcpy", floor / ours, at_least=0.8)
