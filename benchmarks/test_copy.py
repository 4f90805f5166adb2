"""4,096 tokens in Llama-3.1-8B's shape, through the front door, against one thread of libc's memcpy."""

import ctypes
import itertools
import random
import time

import pytest
import torch

import kvplug

TOKENS, BLOCK_SIZE, LAYERS, HEADS, HEAD_SIZE = 4096, 16, 32, 8, 128
BLOCKS = TOKENS // BLOCK_SIZE
NBYTES = TOKENS * LAYERS * 2 * HEADS * HEAD_SIZE * 2


@pytest.fixture(scope="module")
def memcpy():
    source, destination = torch.ones(NBYTES, dtype=torch.uint8), torch.ones(NBYTES, dtype=torch.uint8)
    return lambda: ctypes.memmove(destination.data_ptr(), source.data_ptr(), NBYTES)


@pytest.fixture(scope="module")
def tensors():
    """K and V apart, which makes the fragments 32 KiB."""
    shape = (2 * BLOCKS, BLOCK_SIZE, HEADS, HEAD_SIZE)
    return [torch.randint(2**15, shape, dtype=torch.int16).view(torch.bfloat16) for _ in range(2 * LAYERS)]


@pytest.fixture(params=[None, 1], ids=["all threads", "one thread"])
def model(request, tensors):
    with kvplug.Cache({"tiers": [{"type": "cpu", "size": 2 * NBYTES}], "copy": {"threads": request.param}}) as cache:
        while cache.status().tiers[0].details["faulted_in_bytes"] < 2 * NBYTES:
            time.sleep(0.05)
        yield cache.register("llama-3.1-8b", revision="", kv=kvplug.PagedKV(tensors, BLOCK_SIZE))


@pytest.fixture
def blocks():
    shuffled = random.Random(0).sample(range(2 * BLOCKS), 2 * BLOCKS)
    return shuffled[:BLOCKS], shuffled[BLOCKS:]


def test_store(against_floor, memcpy, model, blocks):
    salts = map(str, itertools.count())

    def store():
        keys = model.keys(range(TOKENS), salt=next(salts))
        assert model.store(keys, blocks[0]).result().tokens == TOKENS

    against_floor(store, memcpy, floor_name="memcpy", nbytes=NBYTES)


def test_retrieve(against_floor, memcpy, model, blocks, tensors):
    sources, destinations = blocks
    model.store(model.keys(range(TOKENS)), sources).result()
    for tensor in tensors:
        tensor[destinations] = 0

    def retrieve():
        with model.lookup(model.keys(range(TOKENS))) as hit:
            assert model.retrieve(hit, destinations).result().tokens == TOKENS

    against_floor(retrieve, memcpy, floor_name="memcpy", nbytes=NBYTES)
    for tensor in tensors:
        assert torch.equal(tensor.view(torch.int16)[destinations], tensor.view(torch.int16)[sources])
