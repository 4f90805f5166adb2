"""Nothing that changes the KV is left out of its key, and keys are equal in every process."""

import hashlib
import os
import random
import struct
import subprocess
import sys
from array import array
from dataclasses import replace

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvplug
from kvplug import Key, Media, Rank
from kvplug.builtin.sha256 import Sha256
from kvplug.core.keys import empty_keys
from kvplug.testing import MockEngine, MockGroup, MockRequest

REQUEST = MockRequest(range(32), salt="a", tags={"lora": "sql", "x": "1"}, media=[Media("10000000deadbeef", 2, 3)])
AWKWARD = [
    "",
    " ",
    "a",
    "a@b",
    "a/b",
    "a%2Fb",
    "../a",
    "a\0",
    "模型",
    "é",
    "e\u0301",
    "😀",
    "\ud83d\ude00",
    "null",
    '","',
]


def chain(tokens=(), chunk_tokens=4, salt=None, tags=None, media=()):
    return empty_keys(lambda data: hashlib.sha256(data).digest(), chunk_tokens, salt, tags).extend(tokens, media=media)


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [1, *range(1, 32)]},
        {"salt": "b"},
        {"salt": ""},
        {"salt": None},
        {"tags": {"lora": "sql-v2", "x": "1"}},
        {"tags": {"lora": "sql"}},
        {"tags": {"lora": "1", "x": "sql"}},
        {"media": [Media("20000000deadbeef", 2, 3)]},
        {"media": [Media("10000000deadbeef", 3, 3)]},
        {"media": [Media("10000000deadbeef", 2, 4)]},
        {"media": []},
    ],
    ids=str,
)
def test_another_request_misses(cache, change):
    engine = MockEngine(cache)
    engine.save(REQUEST)
    assert engine.load(replace(REQUEST, **change)) == 0
    assert engine.load(replace(REQUEST, tags={"x": "1", "lora": "sql"})) == 32


@pytest.mark.parametrize(
    "change",
    [
        {"name": "other"},
        {"revision": "2"},
        {"engine": "other"},
        {"settings": {"rope": 2}},
        {"chunk_tokens": 16},
        {"groups": [MockGroup(dtype=torch.float16)]},
        {"groups": [MockGroup(order="LB102")]},
        {"groups": [MockGroup(order="BL012")]},
        {"groups": [MockGroup(block_shape=(4, 2, 64))]},
        {"groups": [MockGroup(block_size=8)]},
        {"groups": [MockGroup(layers=3)]},
        {"groups": [MockGroup(window=8)]},
        {"groups": [MockGroup(name="other")]},
        {"tp_size": 2},
        {"pp_size": 2},
        {"ranks": [Rank(cp=0, cp_size=2), Rank(cp=1, cp_size=2)]},
    ],
    ids=str,
)
def test_another_model_misses(cache, change):
    MockEngine(cache).save(REQUEST)
    other = MockEngine(cache, **change)
    assert other.load(REQUEST) == 0
    assert other.save(REQUEST) == other.load(REQUEST) == 32
    assert MockEngine(cache, blocks=99).load(REQUEST) == 32


def test_every_part_of_a_shard_is_in_its_namespace(cache):
    def key(rank=None, **group):
        kv = kvplug.PagedKV([torch.zeros(2, 8, dtype=torch.uint8)], 4, **{"layers": range(2), **group})
        with cache.register("m", revision="", kv=kv, rank=rank) as model:
            return model.chunk_keys(model.keys(range(8)))[0]

    ranks = [Rank(**{axis: index, f"{axis}_size": 2}) for axis in ("tp", "pp", "cp") for index in range(2)]
    keys = [key(), key(layers=range(2, 4)), key(format="fp8_e4m3"), key(format="fp8_e5m2"), *map(key, ranks)]
    assert len(set(keys)) == len(keys)
    assert key() == keys[0]


def test_text_before_an_image_is_shared(cache):
    engine = MockEngine(cache)
    engine.save(MockRequest(range(32), media=[Media("cat", 20, 8)]))
    assert engine.load(MockRequest(range(32), media=[Media("dog", 20, 8)])) == 16


def test_any_string_works_and_none_collide(cache):
    cases = [(name, "", None, {}) for name in AWKWARD]
    cases += [("m", text, None, {}) for text in AWKWARD]
    cases += [("m", "", text, {}) for text in AWKWARD]
    cases += [("m", "", None, tags) for text in AWKWARD for tags in ({text: "v"}, {"k": text})]
    cases += [("a", "b@c", None, {}), ("a@b", "c", None, {}), ("m", "", None, {"a": "b", "c": ""})]
    for name, revision, salt, tags in cases:
        engine, request = MockEngine(cache, name, revision=revision, blocks=2), MockRequest(range(8), salt, tags)
        assert (engine.load(request), engine.save(request), engine.load(request)) == (0, 8, 8)


@pytest.mark.parametrize(
    "container",
    [
        tuple,
        iter,
        lambda ids: array("i", ids),
        lambda ids: numpy.array(ids, dtype=">i8"),
        lambda ids: [numpy.int32(token) for token in ids],
        torch.tensor,
        lambda ids: torch.tensor(ids, dtype=torch.int32).repeat_interleave(2)[::2],
    ],
)
def test_the_container_does_not_matter(container):
    ids = [0, 1, 70000, 2**31 - 1, 5, 6, 7, 8, 9]
    assert chain(container(ids)) == chain(ids)


@given(st.lists(st.integers(0, 2**32 - 1), max_size=40), st.data())
def test_extending_equals_hashing_at_once(tokens, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(tokens)), max_size=4)))
    media = data.draw(
        st.lists(st.builds(Media, st.text(max_size=2), st.integers(0, 39), st.integers(1, 9)), max_size=3)
    )
    media = [item for item in media if item.start < len(tokens)]
    keys = chain()
    for begin, stop in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        keys = keys.extend(tokens[begin:stop], media=[item for item in media if begin <= item.start < stop])
    assert keys.digests == chain(tokens, media=media).digests
    assert keys.tokens == len(tokens) // 4 * 4


def test_extending_hashes_only_what_is_new():
    hashed = []
    keys = empty_keys(lambda data: hashed.append(data) or bytes(32), 4, None, None).extend(range(402))
    hashed.clear()
    assert (len(keys.extend([1, 2])), len(keys), len(hashed)) == (101, 100, 1)


@given(st.binary(min_size=24, max_size=24), st.binary(min_size=32, max_size=32))
def test_keys_print_and_parse(namespace, digest):
    key = Key(namespace, digest)
    assert Key.parse(str(key)) == Key.parse(bytes(key)) == key
    for damaged in (str(key) + "\n", str(key)[1:], str(key).replace("-", ""), bytes(key)[1:]):
        with pytest.raises(kvplug.InputError):
            Key.parse(damaged)


def test_the_chain_is_as_documented():
    seed = hashlib.sha256('S["é",{"a":"1","b":"2"}]'.encode()).digest()
    first = hashlib.sha256(b"T" + seed + struct.pack("<4I", 0, 1, 2, 3)).digest()
    second = hashlib.sha256(b"M" + first + struct.pack("<4I", 4, 5, 6, 7) + b'[[5,2,"cat"]]').digest()
    assert chain(range(9), salt="é", tags={"b": "2", "a": "1"}, media=[Media("cat", 5, 2)]).digests == (first, second)


PRINT_KEY = """
import kvplug, sys
with kvplug.Cache({"hasher": sys.argv[1], "tiers": [{"type": "cpu", "size": "1MiB"}]}) as cache:
    kv = kvplug.Layout(block_size=16, block_bytes=64, dtype="bfloat16", arrangement="a")
    model = cache.register("模型", revision="r", kv=kv, settings={"b": [1, 0.5], "a": None})
    tags = {name: name.upper() for name in {"lora", "a", "z"}}
    print(model.chunk_keys(model.keys(range(512), salt="s", tags=tags))[1], model.opaque_keys(["k"]).digests[0].hex())
"""
# Stored chunks are found by these keys. If they change, every cache goes cold.
VECTORS = {
    "sha256": (
        "20478f60269006b74adc6195586b389edce9b9923b925532-"
        "0941f8b02c1ed3f674d5ba325c30318371ec5dc97e266571a7ff14df3ec6f5fe "
        "0c4a9122b671596e8384517d5b073239c8b38d0290d93865e29eb06387925ea6"
    ),
    "blake3": (
        "20478f60269006b74c25e7e93ec92137f79cb6bdc65409e8-"
        "ce5eb53d48551c7f1e4bda353bcb55f514c43eb593b88771b3284d3d5c5a2e7e "
        "fabab9865f4a577a314abebd7309f2cb9618ff47b9c2d7bbc2e877d6fcb2f766"
    ),
}


@pytest.mark.parametrize("hash_seed", ["0", "12345"])
@pytest.mark.parametrize("hasher", VECTORS)
def test_fixed_vectors_in_fresh_processes(hasher, hash_seed):
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    printed = subprocess.check_output([sys.executable, "-c", PRINT_KEY, hasher], env=environment, text=True)
    assert printed.strip() == VECTORS[hasher]


def test_fixed_vector_of_a_layout():
    tensors = torch.zeros(5, 2, 3, 4, dtype=torch.float16).transpose(2, 3).unbind(1)
    assert kvplug.PagedKV(tensors, 4).layout.arrangement == "d537d32dea8b881e6388ad30f2255974"


@pytest.mark.parametrize("chunk_tokens", [1, 3, 5, 6, 15, 16, 17, 22, 256, 2**40])
def test_the_built_in_hasher_gives_the_keys_of_plain_sha256(chunk_tokens):
    tokens = [0, 2**32 - 1, 2**30, *random.Random(chunk_tokens).choices(range(200_000), k=800)]
    empty = empty_keys(Sha256(), chunk_tokens, None, None)
    for cut in (0, 1, chunk_tokens, 2 * chunk_tokens + 1, len(tokens)):
        assert empty.extend(tokens[:cut]).extend(tokens[cut:]) == chain(tokens, chunk_tokens)
    assert empty.extend([*tokens[:400], numpy.int64(tokens[400]), *tokens[401:]]) == chain(tokens, chunk_tokens)
    for position in (0, 400, len(tokens)):
        with pytest.raises(kvplug.InputError, match=f"token -1 at position {position} is negative"):
            empty.extend([*tokens[:position], -1, *tokens[position:]])


def test_every_chunk_that_an_image_overlaps_names_it():
    digest, expected = hashlib.sha256(b"S[null,{}]").digest(), []
    for first in 0, 4, 8:
        message = b"M" + digest + struct.pack("<4I", *range(first, first + 4)) + b'[[3,6,"cat"]]'
        expected.append(digest := hashlib.sha256(message).digest())
    assert list(chain(range(12), media=[Media("cat", 3, 6)]).digests) == expected


def test_extended_keys_keep_their_tenant():
    """Or an erasure would leave the KV of the tenant's answers."""
    assert chain(range(9), salt="alice").extend(range(9)).tenant == kvplug.tenant_label("alice")
