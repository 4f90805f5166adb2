"""An encrypted disk tier against the slower of an unencrypted one and plain AES-GCM on as many threads."""

import os
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from targets import check

import kvplug
from kvplug.testing import wait_until

CHUNKS, CHUNK_BYTES = 16, 32 * 2**20  # 4,096 tokens of Llama-3.1-8B
THREADS, ROUNDS = 4, 15


class Tier:
    """Moves the same chunks between the pool and a disk."""

    def __init__(self, cleanup, folder, kv, **options):
        disk = {"type": "disk", "path": str(folder), "size": "20GiB", "codec": "none", **options}
        config = {"tiers": [{"type": "cpu", "size": "1GiB"}, disk], "lookup_seconds": 60}
        cleanup.callback(shutil.rmtree, folder)
        self.cache = cleanup.enter_context(kvplug.Cache({**config, "backing": {"threads": THREADS}}))
        self.model = self.cache.register("llama-3.1-8b", revision="", kv=kvplug.PagedKV(kv, 16))
        self.keys = self.model.keys(range(4096), salt="tenant")
        wait_until(lambda: self.cache.status().tiers[0].details["faulted_in_bytes"] == 2**30)
        self.write()

    def forget(self, operation):
        self.cache.clear(tier="disk" if operation == "write" else "cpu")
        os.sync()

    def write(self):
        """A store of chunks that the pool has copies nothing, and still writes what the disk lacks."""
        self.model.store(self.keys, range(256))
        self.cache.flush()
        os.sync()
        assert not self.cache.status().tiers[1].details["dropped_writes"]

    def read(self):
        assert self.model.prefetch(self.keys).tokens == 4096


def plain_aes(threads, kv, operation):
    cipher, nonce = AESGCM(bytes(32)), bytes(12)
    chunks = [memoryview(part.numpy()).cast("B") for part in kv.clone().chunk(CHUNKS)]
    sealed = [bytearray(cipher.encrypt(nonce, chunk, None)) for chunk in chunks]
    if operation == "write":
        return lambda: list(threads.map(lambda a, b: cipher.encrypt_into(nonce, a, None, b), chunks, sealed))
    return lambda: list(threads.map(lambda a, b: cipher.decrypt_into(nonce, a, None, b), sealed, chunks))


@pytest.mark.parametrize("operation", ["write", "read"])
def test_encrypted_disk(benchmark, report, tmp_path, monkeypatch, operation):
    monkeypatch.setenv("BENCHMARK_KEY", os.urandom(32).hex())
    kv, seconds = torch.randint(2**62, (CHUNKS * 16, CHUNK_BYTES // 16 // 8)), {"plain": [], "aes": []}
    with ExitStack() as cleanup, ThreadPoolExecutor(THREADS) as threads:
        plain = Tier(cleanup, tmp_path / "plain", kv)
        encrypted = Tier(cleanup, tmp_path / "encrypted", kv, encryption_key_env="BENCHMARK_KEY")
        floors = {"plain": getattr(plain, operation), "aes": plain_aes(threads, kv, operation)}

        def time_the_floors():
            plain.forget(operation)
            for name, floor in floors.items():
                began = time.perf_counter()
                floor()
                seconds[name].append(time.perf_counter() - began)
            encrypted.forget(operation)

        benchmark.pedantic(getattr(encrypted, operation), setup=time_the_floors, rounds=ROUNDS, warmup_rounds=1)
    speeds = {name: kv.nbytes / statistics.median(times[1:]) / 1e9 for name, times in seconds.items()}
    ours = kv.nbytes / benchmark.stats.stats.median / 1e9
    report("{ours:.2f} GB/s, against {plain:.2f} unencrypted and {aes:.2f} for AES-GCM alone", ours=ours, **speeds)
    check("speed against the slower floor", ours / min(speeds.values()), at_least=0.8)
