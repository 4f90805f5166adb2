"""Erasing one tenant among many chunks on disk, while another tenant's lookups go on."""

import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from targets import check

import kvplug
from kvplug.testing import MockEngine, MockRequest, wait_until
from kvplug_storage_disk import DiskTier, Options
from kvplug_storage_disk.folder import Folder

TENANTS = 100


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("chunks", [100_000, 1_000_000])
def test_erasing_one_tenant_on_disk(benchmark, report, folder, chunks):
    """Of a hundred equal tenants. The floor lists the folder and deletes another one's files, and syncs."""
    labels = [kvplug.tenant_label(f"salt {number}") for number in range(TENANTS)]
    (files := Folder(folder)).create()
    for number in range(chunks):
        with open(files.chunk(os.urandom(56) + bytes.fromhex(labels[number % TENANTS])), "wb", buffering=0) as file:
            file.truncate(8192)
    os.sync()

    began = time.perf_counter()
    for shard, path in enumerate(files.shards):
        for name in os.listdir(path):
            if labels[1] in name:
                os.unlink(f"{path}/{name}")
        files.sync(shard)
    floor = time.perf_counter() - began

    tiers = [{"type": "cpu", "size": "16MiB"}, {"type": "disk", "path": str(folder), "size": "100GiB"}]
    with (
        kvplug.Cache({"tiers": tiers, "chunk_tokens": 8, "lookup_seconds": 60}) as cache,
        closing(DiskTier(Options(folder, 2**40), tends=False)) as onlooker,
        ThreadPoolExecutor(1) as thread,
    ):
        wait_until(lambda: onlooker.usage().chunks, 600)  # the first scan has counted
        engine = MockEngine(cache)
        request = MockRequest(range(64), salt="another")
        engine.save(request), cache.flush()
        chunks_before, opened, is_over = onlooker.usage().chunks, [], threading.Event()

        def look_up_until(is_done):
            """Each one goes to the disk."""
            milliseconds = []
            while not is_done():
                cache.clear(tier="cpu")
                began = time.perf_counter()
                assert engine.load(request) == 64
                milliseconds.append(1e3 * (time.perf_counter() - began))
                time.sleep(0.005)
            return sorted(milliseconds)

        def note_opened(event, arguments):
            if event == "open" and not is_over.is_set() and str(arguments[0]).endswith(".kv"):
                opened.append(arguments[0])

        def erase():
            erasure = thread.submit(cache.clear, tenant="salt 0")
            during.extend(look_up_until(erasure.done))
            erasure.result()

        idle_until, during = time.monotonic() + 5, []
        idle = look_up_until(lambda: time.monotonic() > idle_until)
        sys.addaudithook(note_opened)
        benchmark.pedantic(erase)
        is_over.set()
        assert chunks_before - onlooker.usage().chunks == chunks // TENANTS
    looked_up = [path for path in opened if kvplug.tenant_label("another") in path]
    assert looked_up, "the lookups did not go to the disk, or opened files are not seen"
    seconds = benchmark.stats.stats.median
    report(
        "{seconds:.1f} s, {ratio:.1f}x the floor; of {count} lookups meanwhile the median took "
        "{median:.1f} ms and the longest {longest:.0f} ms, and without an erasure {idle:.1f} and {idle_longest:.0f} ms",
        seconds=seconds,
        ratio=seconds / floor,
        count=len(during),
        median=during[len(during) // 2],
        longest=during[-1],
        idle=idle[len(idle) // 2],
        idle_longest=idle[-1],
    )
    check("chunks that the erasure opened", len(opened) - len(looked_up), at_most=0)
