"""The disk tier against plain file I/O, its codec against memcpy, and its start among many chunks."""

import ctypes
import itertools
import mmap
import os
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from targets import check
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvplug
from kvplug.builtin.lz4 import Lz4
from kvplug.testing import MockEngine, MockRequest, ServerProcess, wait_until
from kvplug_storage_disk import DiskTier, Options
from kvplug_storage_disk.folder import Folder

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
CHUNKS, CHUNK_BYTES = 16, 32 * 2**20  # 4,096 tokens of Llama-3.1-8B


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def config(folder, pool="1GiB", size="20GiB", **options):
    return {"tiers": [{"type": "cpu", "size": pool}, {"type": "disk", "path": str(folder), "size": size, **options}]}


@pytest.fixture(scope="module")
def real_kv():
    """Of 1,024 tokens of prose, as a list over layers of [block, token, head, K and V], which is vLLM's default."""
    known = {}

    def real_kv(name):
        if name not in known:
            text = " ".join(topics["execmodel"].split())  # from Python's own reference manual
            tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", truncation=True, max_length=1024)
            with torch.no_grad():
                output = AutoModelForCausalLM.from_pretrained(name, dtype="float32")(**tokens, logits_to_keep=1)
            layers = [torch.cat([layer.keys[0], layer.values[0]], -1) for layer in output.past_key_values.layers]
            known[name] = [layer.transpose(0, 1).unflatten(0, (-1, 16)).contiguous() for layer in layers]
        return known[name]

    return real_kv


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float32], ids=str)
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_room_on_disk(benchmark, report, real_kv, folder, name, dtype):
    tensors = [layer.to(dtype, copy=True) for layer in real_kv(name)]
    original = [tensor.view(torch.uint8).clone() for tensor in tensors]
    with kvplug.Cache(config(folder)) as cache:
        model = cache.register(name, revision="", kv=kvplug.PagedKV(tensors, 16))
        keys = model.keys(range(1024))
        benchmark.pedantic(lambda: (model.store(keys, range(64)), cache.flush()))
        cache.clear(tier="cpu")
        for tensor in tensors:
            tensor.zero_()
        with model.lookup(keys) as hit:
            assert model.retrieve(hit, range(64)).result().tokens == 1024
    assert all(torch.equal(a, b.view(torch.uint8)) for a, b in zip(original, tensors, strict=True))
    used = sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))
    ratio = sum(tensor.nbytes for tensor in tensors) / used
    report("{ratio:.3f}x less, and the same bits", ratio=ratio)
    if dtype == torch.bfloat16:
        check("bytes of KV for each byte on disk", ratio, at_least=1.35)


@pytest.mark.parametrize("operation", ["encode", "decode"])
def test_codec(against_floor, real_kv, operation):
    """On one thread, over more memory than the processor's caches hold."""
    data = torch.stack(real_kv(SMOL)).bfloat16().view(torch.uint8).flatten().repeat(16)
    packed, unpacked, codec = torch.ones_like(data), torch.ones_like(data), Lz4()
    sources, middles, ends = (
        [memoryview(part.numpy()) for part in each.chunk(64)] for each in (data, packed, unpacked)
    )

    def encode():
        return [into[: codec.encode([chunk], "bfloat16", into)] for chunk, into in zip(sources, middles, strict=True)]

    def decode():
        for chunk, into in zip(encoded, ends, strict=True):
            codec.decode(chunk, [into])

    encoded = encode()
    decode()
    assert torch.equal(data, unpacked)
    memcpy = lambda: ctypes.memmove(unpacked.data_ptr(), data.data_ptr(), len(data))  # noqa: E731
    target = {"encode": 0.1, "decode": 0.15}[operation]
    against_floor(locals()[operation], memcpy, floor_name="memcpy", nbytes=len(data), rounds=11, at_least=target)


@pytest.mark.parametrize("operation", ["write", "read"])
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "buffered"])
@pytest.mark.parametrize("prompts", [1, 8], ids=["one prompt", "eight at once"])
@pytest.mark.parametrize("end", ["pool", "engine"])
def test_against_plain_files(against_floor, folder, operation, direct, prompts, end):
    """Between the disk and `end`, on four threads each. Writes are synced, and reads begin with nothing cached."""
    kv = torch.randint(2**62, (CHUNKS * 16, CHUNK_BYTES // 16 // 8))
    plain = memoryview(mmap.mmap(-1, kv.nbytes, mmap.MAP_PRIVATE))
    plain[:] = kv.view(torch.uint8).flatten().numpy()
    salts = map(str, itertools.count())

    def one_file(number, writing):
        flags = (os.O_WRONLY | os.O_CREAT if writing else os.O_RDONLY) | os.O_DIRECT * direct
        descriptor = os.open(folder / f"{number}.plain", flags)
        part = plain[number * CHUNK_BYTES :][:CHUNK_BYTES]
        assert (os.writev if writing else os.readv)(descriptor, [part]) == CHUNK_BYTES
        os.close(descriptor)

    with (
        kvplug.Cache({**config(folder, codec="none", direct=direct), "lookup_seconds": 60}) as cache,
        ThreadPoolExecutor(4) as threads,
    ):
        model = cache.register("llama-3.1-8b", revision="", kv=kvplug.PagedKV(kv, 16))
        wait_until(lambda: cache.status().tiers[0].details["faulted_in_bytes"] == 2**30)

        def plain_files(writing=operation == "write"):
            list(threads.map(one_file, range(CHUNKS), [writing] * CHUNKS))
            if writing:
                os.sync()

        def each_prompt(salt):
            blocks = 256 // prompts
            return [
                (model.keys(range(16 * blocks), salt=f"{salt} {at}"), range(at, 256)) for at in range(0, 256, blocks)
            ]

        def write(salt=None):
            # A store of chunks that the pool has copies nothing, and still writes what the disk lacks.
            for keys, blocks in each_prompt(salt or ("kept" if end == "pool" else next(salts))):
                model.store(keys, blocks)
            cache.flush()
            os.sync()
            assert not cache.status().tiers[1].details["dropped_writes"]

        def read():
            lookups, hits, loads = [(model.lookup_async(keys), blocks) for keys, blocks in each_prompt("kept")], [], []
            for lookup, blocks in lookups:
                with lookup.result() as hit:
                    hits.append(hit.tokens)
                    if end == "engine":
                        loads.append(model.retrieve(hit, blocks))
            assert sum([load.result().tokens for load in loads] if end == "engine" else hits) == 4096

        def forget():
            cache.clear(tier="cpu" if operation == "read" else "disk" if end == "pool" else None)
            for path in [*folder.glob("*.plain"), *folder.rglob("*.kv")]:
                with path.open() as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                if operation == "write":
                    path.unlink()
            os.sync()

        write("kept"), plain_files(writing=True)
        work, target = locals()[operation], {"pool": 0.9, "engine": 0.8}[end]
        against_floor(
            work, plain_files, floor_name="plain files", nbytes=kv.nbytes, rounds=9, between=forget, at_least=target
        )
        disk = cache.status().tiers[1]
        assert (disk.details["read_chunks"] if operation == "read" else disk.stored_chunks - CHUNKS) == 10 * CHUNKS


def start_among(folder, chunks):
    """Seconds to the first hit and to the end of the scan, and the server's peak memory in MiB."""
    request, settings = MockRequest(range(64)), {**config(folder, pool="16MiB"), "chunk_tokens": 8}
    with kvplug.Cache(settings) as cache:
        MockEngine(cache).save(request)
    with closing(DiskTier(Options(folder, 2**34))) as tier:
        tier.write([os.urandom(56) for _ in range(chunks)], [[memoryview(bytes(4096))]] * chunks)
    (folder / "kvplug-chunks/ledger").unlink()  # so that the end of the scan shows
    began = time.perf_counter()
    with ServerProcess(settings) as server, kvplug.Cache(server.config) as cache:
        assert MockEngine(cache).load(request) == 64
        hit = time.perf_counter() - began
        wait_until(lambda: tier.usage().chunks)
        scan = time.perf_counter() - began
        status = dict(line.split(":") for line in Path(f"/proc/{server.process.pid}/status").read_text().splitlines())
    return {"hit": hit, "scan": scan, "memory": int(status["VmHWM"].split()[0]) / 1024}


def test_start_among_many_chunks(benchmark, report, folder):
    counts = 10_000, 100_000
    few, many = benchmark.pedantic(lambda: [start_among(folder / str(chunks), chunks) for chunks in counts])
    for chunks, figures in zip(counts, (few, many), strict=True):
        text = "{chunks:,} chunks: a hit after {hit:.2f} s, scanned after {scan:.2f} s, at most {memory:.0f} MiB"
        report(text, chunks=chunks, **figures)
    check("seconds to a hit among 100,000 chunks", many["hit"], at_most=2)
    check("the scan's time with ten times the chunks", many["scan"] / few["scan"], at_most=10)
    check("memory with ten times the chunks", many["memory"] / few["memory"], at_most=10)


@pytest.mark.parametrize("chunks", [100_000, 1_000_000])
def test_writes_to_a_full_tier(benchmark, report, folder, chunks):
    """200 small chunks a second, from the tier's start until its first scan has ended, and 200 more after that."""
    (files := Folder(folder)).create()
    for _ in range(chunks):
        with open(files.chunk(os.urandom(56)), "wb", buffering=0) as file:
            file.truncate(8192)
    with closing(DiskTier(Options(folder, 2**40))) as tier:
        size = wait_until(lambda: tier.usage().used_bytes, 600)
    figures = {}

    def write(tier):
        began = time.perf_counter()
        assert tier.write([os.urandom(56)], [[memoryview(bytes(8192))]]) == [True]
        milliseconds = 1e3 * (time.perf_counter() - began)
        time.sleep(0.005)
        return milliseconds

    def start():
        began = time.perf_counter()
        with closing(DiskTier(Options(folder, size))) as tier:
            during = [write(tier)]
            figures["first"] = time.perf_counter() - began
            while not tier._space.scanner.few_victims:
                during.append(write(tier))
            figures.update(scan=time.perf_counter() - began, count=len(during), slowest=max(during))
            figures["after"] = statistics.mean(write(tier) for _ in range(200))
            figures["ratio"] = statistics.mean(during) / figures["after"]
            assert tier.usage().used_bytes <= size

    benchmark.pedantic(start)
    text = "first written after {first:.3f} s; {count} writes during a scan of {scan:.1f} s took {ratio:.1f}x "
    report(text + "the {after:.2f} ms of later ones, and at most {slowest:.0f} ms", **figures)
