"""Valkey and S3 through the front door with codec `none`, against their bare clients. Four threads on each side."""

import itertools
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import glide_sync as glide
import obstore
import pytest
import torch
from obstore.store import S3Store
from stores import AWS, PASSWORD, SeaweedS3, Valkey

import kvplug
from kvplug.testing import wait_until

CHUNKS, CHUNK_BYTES = 8, 32 * 2**20  # 2,048 tokens of Llama-3.1-8B


def bare_valkey(server, cleanup):
    nodes, credentials = [glide.NodeAddress("127.0.0.1", server.port)], glide.ServerCredentials(PASSWORD)
    settings = glide.GlideClientConfiguration(nodes, credentials=credentials, request_timeout=60_000)
    clients = [cleanup.enter_context(closing(glide.GlideClient.create(settings))) for _ in range(CHUNKS)]
    return (
        lambda number, part: clients[number].set(str(number), part),
        lambda number, part: clients[number].get(str(number), buffer=part),
        lambda: clients[0].delete([str(number) for number in range(CHUNKS)]),
    )


def bare_s3(server, cleanup):
    store = S3Store("test", endpoint=server.endpoint, region="us-east-1", client_options={"allow_http": True})
    return (
        lambda number, part: obstore.put(store, str(number), part, use_multipart=False),
        lambda number, part: obstore.get(store, str(number)).bytes(),
        lambda: obstore.delete(store, [str(number) for number in range(CHUNKS)]),
    )


@pytest.mark.parametrize("operation", ["write", "read"])
@pytest.mark.parametrize(("kind", "bare"), [(Valkey, bare_valkey), (SeaweedS3, bare_s3)], ids=["valkey", "s3"])
def test_against_the_bare_client(against_floor, monkeypatch, kind, bare, operation):
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)
    kv = torch.randint(2**62, (CHUNKS * 16, CHUNK_BYTES // 16 // 8))
    plain = memoryview(mmap.mmap(-1, kv.nbytes, mmap.MAP_PRIVATE))
    plain[:] = kv.view(torch.uint8).flatten().numpy()
    parts, salts = [plain[number * CHUNK_BYTES :][:CHUNK_BYTES] for number in range(CHUNKS)], itertools.count()
    with ExitStack() as cleanup:
        server, threads = cleanup.enter_context(closing(kind())), cleanup.enter_context(ThreadPoolExecutor(4))
        put, get, remove = bare(server, cleanup)
        tiers = [{"type": "cpu", "size": "1GiB"}, server.config(codec="none")]
        cache = cleanup.enter_context(
            kvplug.Cache({"tiers": tiers, "lookup_seconds": 60, "backing": {"call_seconds": 60}})
        )
        model = cache.register("llama-3.1-8b", revision="", kv=kvplug.PagedKV(kv, 16))
        wait_until(lambda: cache.status().tiers[0].details["faulted_in_bytes"] == 2**30)

        def write(salt=None):
            model.store(model.keys(range(2048), salt=salt or str(next(salts))), range(128)).result()
            cache.flush()
            assert not cache.status().tiers[1].details["dropped_writes"]

        def read():
            with model.lookup(model.keys(range(2048), salt="kept")) as hit:
                assert model.retrieve(hit, range(128)).result().tokens == 2048

        def floor(move=put if operation == "write" else get):
            list(threads.map(move, range(CHUNKS), parts))

        def forget():
            cache.clear(tier=None if operation == "write" else "cpu")
            if operation == "write":
                remove()

        write("kept"), floor(put)
        work = locals()[operation]
        against_floor(
            work, floor, floor_name="the bare client", nbytes=kv.nbytes, rounds=9, between=forget, at_least=0.8
        )
