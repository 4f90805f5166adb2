"""Codecs give back every bit, shrink floats, and withstand any input."""

import itertools
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import lz4.block
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvplug
from kvplug._native import filter_floats, filtered_sizes
from kvplug.builtin import lz4 as codec_module
from kvplug.builtin.lz4 import Lz4
from kvplug.testing import MockEngine, MockRequest

dtypes = st.sampled_from(["bfloat16", "float16", "float32", "float8_e4m3fn", "uint8", "int8", "bfloat16+float32"])
cuts = st.lists(st.floats(0, 1), max_size=5)


def pieces(data, fractions=()):
    ends = [0, *sorted(int(fraction * len(data)) for fraction in fractions), len(data)]
    return [memoryview(data)[a:b] for a, b in itertools.pairwise(ends)]


def encode(data, dtype, fractions=()):
    into = memoryview(bytearray(len(data)))
    length = Lz4().encode(pieces(data, fractions), dtype, into)
    return length and into[:length]


def decode(encoded, size, fractions=()):
    Lz4().decode(memoryview(encoded), pieces(data := bytearray(size), fractions))
    return data


def floats(count, dtype):
    return torch.randn(count, generator=torch.manual_seed(0)).to(dtype).view(torch.uint8).numpy().tobytes()


@given(st.integers(), st.integers(1, 9000), st.integers(0, 9000), dtypes, cuts, cuts)
def test_round_trips_however_the_chunk_is_cut(seed, noise, zeros, dtype, before, after):
    data = random.Random(seed).randbytes(noise) + bytes(zeros)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codec_module, "_BLOCK_BYTES", 4096)
        encoded = encode(data, dtype, before)
        assert encoded == encode(data, dtype)
        assert zeros < 3000 if encoded is None else decode(encoded, len(data), after) == data


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "uint8"])
def test_every_pattern_of_16_bits_survives_with_its_nans_and_denormals(dtype):
    patterns = np.arange(2**16, dtype="<u2")
    data = patterns.tobytes() + np.random.default_rng(0).permutation(patterns).tobytes() + bytes(2**20)
    assert decode(encode(data, dtype), len(data), [0.3]) == data


@pytest.mark.parametrize(("dtype", "least"), [(torch.bfloat16, 1.38), (torch.float16, 1.1), (torch.float32, 1.14)])
def test_normal_floats_shrink(dtype, least):
    data = floats(2**20, dtype)
    assert len(data) / len(encode(data, str(dtype).removeprefix("torch."))) > least


def test_noise_is_left_as_it_is():
    assert encode(random.Random(0).randbytes(2**20), "bfloat16") is None


def documented_filter(data, width):
    def trade(rows, a, b, lane):
        x, y = (rows[:, n].copy().view(f"<u{lane}").reshape(len(rows), -1, 2) for n in (a, b))
        rows[:, a], rows[:, b] = (np.stack([x[..., n], y[..., n]], -1).view("u1").reshape(-1, 32) for n in (0, 1))

    def rotate(rows, lane):
        values = rows.copy().view(f"<u{lane}")
        rows[:] = (values << 1 | values >> (8 * lane - 1)).view("u1")

    grouped = len(data) - len(data) % (256 * width)
    rows = np.frombuffer(data[:grouped], "u1").reshape(-1, width, 32).copy()
    if width == 4:
        trade(rows, 0, 2, 2), trade(rows, 1, 3, 2)
    rotate(rows[:, -2:], min(width, 2))
    if width > 1:
        trade(rows, -2, -1, 1)
    tops = rows[:, -1].reshape(-1, 64)
    references = tops.max(1, keepdims=True)
    distances = (references - tops).reshape(-1, 8, 32)
    planes = [np.packbits(distances >> plane & 1, axis=1, bitorder="little") for plane in range(8)]
    return b"".join([rows[:, :-1].tobytes(), data[grouped:], *(p.tobytes() for p in planes), references.tobytes()])


@given(st.integers(), st.integers(1024, 5000), st.sampled_from([1, 2, 4]))
def test_the_filter_is_as_documented(seed, size, width):
    data, filtered = random.Random(seed).randbytes(size), bytearray(sum(filtered_sizes(size, width)))
    filter_floats(memoryview(data), width, memoryview(filtered))
    assert filtered == documented_filter(data, width)


@given(st.data())
def test_a_changed_encoding_raises_or_stays_inside_the_chunk(data):
    encoded = bytearray(encode(floats(3000, torch.bfloat16), "bfloat16"))
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, 8) | st.integers(0, len(encoded)))
        encoded[at : at + data.draw(st.integers(0, 5))] = data.draw(st.binary(max_size=5))
    memory = bytearray(b"?" * 6200)
    with suppress(ValueError, lz4.block.LZ4BlockError, codec_module.struct.error):
        Lz4().decode(memoryview(encoded), [memoryview(memory)[100:6100]])
    assert memory[:100] + memory[6100:] == b"?" * 200


@pytest.mark.slow
def test_the_native_decoder_under_address_sanitizer(tmp_path):
    csrc, program = Path(__file__).parents[2] / "csrc", tmp_path / "fuzz"
    sources = [Path(__file__).with_name("fuzz_float_filter.cpp"), csrc / "float_filter.cpp"]
    flags = ["-std=c++17", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{csrc}"]
    subprocess.run(["c++", *flags, *sources, "-o", program], check=True)
    decoded, refused = map(int, subprocess.check_output([program, "0", "5000"]).split())
    assert min(decoded, refused) > 1000


HALVING = """
    class Halving(kvplug.Codec):
        def encode(self, chunk, dtype, into):
            data = b"".join(chunk)
            into[: len(data) // 2] = data[::2]
            return len(data) // 2 if data[::2] == data[1::2] else None

        def decode(self, encoded, into):
            into[0][::2] = into[0][1::2] = encoded

    @kvplug.hookimpl
    def kvplug_codecs():
        return [kvplug.Provider("halving", lambda _: Halving())]
"""


def round_trip(tier, codec, store):
    kv = torch.full([4, 4096], 7 * store, dtype=torch.uint8)
    with kvplug.Cache(
        {"tiers": [{"type": "cpu", "size": "1MiB"}, {**tier.config, **codec}], "chunk_tokens": 4}
    ) as cache:
        model = cache.register("m", revision="", kv=kvplug.PagedKV(kv, 1))
        if store:
            return model.store(model.keys(range(4)), range(4)).result().tokens
        with model.lookup(model.keys(range(4))) as hit:
            return model.retrieve(hit, range(4)).result().tokens, bool((kv == 7).all())


@pytest.mark.parametrize("written", ["lz4", "none", "halving", None])
def test_reading_does_not_depend_on_the_codec_now_configured(tier, install_plugin, written):
    install_plugin("halving", HALVING)
    round_trip(tier, {"codec": written} if written else {}, store=True)
    value = tier.file(*tier.stored()).read_bytes()
    assert value[72:88].rstrip(b"\0").decode() == (written or "lz4")
    assert (len(value) == 4096 + 16384) == (written == "none")
    for codec in "lz4", {"type": "none"}:
        assert round_trip(tier, {"codec": codec}, store=False) == (4, True)


def test_a_chunk_whose_codec_is_not_installed_is_a_miss(tier, install_plugin, tmp_path):
    module = install_plugin("halving", HALVING)
    round_trip(tier, {"codec": "halving"}, store=True)
    (tmp_path / f"site/{module}-1.0.dist-info/entry_points.txt").unlink()
    assert round_trip(tier, {}, store=False) == (0, False)


def test_a_codec_that_raises_costs_only_the_tier(tier, monkeypatch):
    monkeypatch.setattr(Lz4, "encode", lambda *_: 1 / 0)
    with kvplug.Cache({"tiers": [{"type": "cpu", "size": "1MiB"}, tier.config], "chunk_tokens": 8}) as cache:
        engine = MockEngine(cache)
        assert engine.save(MockRequest(range(8))) == 8
        cache.flush()
        assert (engine.load(MockRequest(range(8))), tier.stored()) == (8, set())
        assert cache.status().faults == {"writing tier 'mock'": 1}


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"codec": "lz"}, r"tiers\[0\]\.codec.*'lz4'"), ({"codek": "lz4"}, "'codec'"), ({"codec": 4}, "name or a table")],
)
def test_mistakes(tier, entry, message):
    with pytest.raises(kvplug.KVPlugError, match=message):
        kvplug.Cache({"tiers": [{**tier.config, **entry}]})


def test_the_pool_takes_no_codec():
    with pytest.raises(kvplug.ConfigError, match="unknown key 'codec'"):
        kvplug.Cache({"tiers": [{"type": "cpu", "codec": "lz4"}]})
