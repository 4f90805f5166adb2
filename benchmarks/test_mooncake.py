"""The Mooncake tier against Mooncake's bare client, over TCP. `make bench-mooncake` runs it in a network namespace."""

import itertools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import torch
from mooncake_store import HOST, MooncakeStore, is_in_a_network_namespace

import kvplug
from kvplug._native import create_sealed_memory
from kvplug.testing import wait_until
from kvplug_storage_mooncake import MooncakeTier, Options
from kvplug_storage_mooncake.channel import address_of

TOTAL_BYTES, BATCH_BYTES, HEADER_BYTES, ROUNDS = 256 * 2**20, 16 * 2**20, 4096, 15

pytestmark = [
    pytest.mark.skipif(not is_in_a_network_namespace(), reason="`make bench-mooncake` runs it"),
    pytest.mark.parametrize("operation", ["write", "read"]),
    # 256 tokens of Llama-3.1-8B, one rank's share of them at TP 8, and a chunk so small that each key's cost shows.
    pytest.mark.parametrize("chunk_bytes", [2**25, 2**22, 2**18], ids=["32MiB", "4MiB", "256KiB"]),
]


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def store(cleanup):
    return cleanup.enter_context(MooncakeStore(size="1GB"))


class BareClient:
    """With default settings, one thread and one call for all values. Smaller calls are slower."""

    def __init__(self, store, chunk_bytes):
        from mooncake.store import MooncakeDistributedStore

        self._client = MooncakeDistributedStore()
        assert self._client.setup(HOST, "P2PHANDSHAKE", 0, 0, "tcp", "", store.master.address) == 0
        self._memory = memoryview(mmap.mmap(-1, TOTAL_BYTES, mmap.MAP_PRIVATE))
        self._memory[:] = os.urandom(TOTAL_BYTES)
        offsets = range(0, TOTAL_BYTES, chunk_bytes)
        self._names, self._sizes = [f"bare{offset}" for offset in offsets], [[chunk_bytes] for _ in offsets]
        self._pointers = [[address_of(self._memory) + offset] for offset in offsets]
        self.write()

    def write(self):
        assert not any(self._client.batch_put_from_multi_buffers(self._names, self._pointers, self._sizes))

    def read(self):
        assert sum(self._client.batch_get_into_multi_buffers(self._names, self._pointers, self._sizes)) == TOTAL_BYTES

    def clear(self):
        self._client.batch_remove(self._names, True)

    def close(self):
        self._client.close()


@pytest.fixture
def against_the_bare_client(against_floor, cleanup, store, chunk_bytes, operation):
    bare = cleanup.enter_context(closing(BareClient(store, chunk_bytes)))

    def measure(write, read, between, **target):
        def between_rounds():
            between()
            if operation == "write":
                bare.clear()

        work, floor = (write, bare.write) if operation == "write" else (read, bare.read)
        against_floor(
            work,
            floor,
            floor_name="the bare client",
            nbytes=TOTAL_BYTES,
            rounds=ROUNDS,
            between=between_rounds,
            **target,
        )

    return measure


def test_the_tier_alone(against_the_bare_client, cleanup, store, chunk_bytes, operation):
    """Called as the service calls it: four threads, batches of 16 MiB, and a header outside the pool for each chunk."""
    tier = cleanup.enter_context(closing(MooncakeTier(Options(store.master.address, timeout_seconds=25))))
    cleanup.callback(os.close, descriptor := create_sealed_memory("pool", TOTAL_BYTES))
    pool = memoryview(mmap.mmap(descriptor, 0))
    pool[:] = os.urandom(TOTAL_BYTES)
    tier.share_pool(pool, descriptor)
    threads, step = cleanup.enter_context(ThreadPoolExecutor(4)), max(BATCH_BYTES, chunk_bytes)
    batches = [range(start, start + step, chunk_bytes) for start in range(0, TOTAL_BYTES, step)]
    keys = [[offset.to_bytes(56, "little") for offset in batch] for batch in batches]
    values = [[[memoryview(bytearray(HEADER_BYTES)), pool[at:][:chunk_bytes]] for at in batch] for batch in batches]

    def write():
        assert all(map(all, threads.map(tier.write, keys, values)))

    def read():
        assert all(map(all, threads.map(tier.read, keys, values)))

    write()
    against_the_bare_client(write, read, lambda: operation == "write" and tier.clear(b""), at_least=0.9)


def test_through_the_front_door(against_the_bare_client, cleanup, store, chunk_bytes, operation):
    """It adds the copy between the engine and the pool, and the checksum, which the bare client does without."""
    tokens = TOTAL_BYTES // chunk_bytes * 256
    kv, blocks, salts = (
        torch.randint(2**62, (tokens // 16, chunk_bytes // 16 // 8)),
        range(tokens // 16),
        itertools.count(),
    )
    tiers = [{"type": "cpu", "size": "1GiB"}, store.config(timeout_seconds=25)]
    cache = cleanup.enter_context(kvplug.Cache({"tiers": tiers, "lookup_seconds": 60, "backing": {"call_seconds": 60}}))
    model = cache.register("model", revision="", kv=kvplug.PagedKV(kv, 16))
    wait_until(lambda: cache.status().tiers[0].details["faulted_in_bytes"] == 2**30)
    kept, fresh = model.keys(range(tokens), salt="kept"), None

    def write(keys=None):
        model.store(keys or fresh, blocks).result()
        cache.flush()
        assert not cache.status().tiers[1].details["dropped_writes"]

    def read():
        with model.lookup(kept) as hit:
            assert model.retrieve(hit, blocks).result().tokens == tokens

    def forget():
        nonlocal fresh
        cache.clear(tier=None if operation == "write" else "cpu")
        fresh = model.keys(range(tokens), salt=str(next(salts)))

    write(kept)
    against_the_bare_client(write, read, forget)
