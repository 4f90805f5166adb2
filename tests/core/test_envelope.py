"""What a backing tier returns is the chunk that was asked for, or is refused."""

import itertools
import random
import struct
from pathlib import Path

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from kvplug._native import checksum
from kvplug.builtin.lz4 import Lz4
from kvplug.core.envelope import HEADER_BYTES, DamagedError, Origin, checked_header, seal, unseal

KEY = bytes(range(56))
ORIGIN = Origin(1800000000.25, "ab" * 16, "模型", "r1")
payloads = st.builds(lambda seed, size: random.Random(seed).randbytes(size), st.integers(), st.integers(1, 20000))


def sealed(payload, key=KEY):
    header = memoryview(bytearray(b"?" * HEADER_BYTES))
    seal(header, key, [memoryview(payload)], "none", len(payload), ORIGIN)
    return bytes(header) + payload


def scratch(size):
    return memoryview(bytearray(size))


def opened(value, size, key=KEY):
    """As the service reads: into buffers of the size that the layout gives."""
    memory = memoryview(bytearray(HEADER_BYTES + size))
    length = min(len(value), len(memory))
    memory[:length] = value[:length]
    found = checked_header(memory[:HEADER_BYTES], key, length, size)
    unseal(found, [memory[HEADER_BYTES:]], lambda _: Lz4(), scratch)
    return bytes(memory[HEADER_BYTES:])


def documented_checksum(data):
    segments = enumerate(range(0, len(data), 4096))
    return sum(xxhash.xxh64_intdigest(data[at : at + 4096], seed=number) for number, at in segments) % 2**64


def documented_envelope(payload, version=2, codec=b"none", lengths=None):
    fields = struct.pack(
        "<8sQ56s16sQQQ",
        b"kvplug\r\n",
        version,
        KEY,
        codec,
        *(lengths or [len(payload)] * 2),
        documented_checksum(payload),
    )
    fields += struct.pack("<Q16s1024s256s", 1800000000_250000, b"\xab" * 16, "模型".encode(), b"r1")
    header = fields.ljust(4088, b"\0")
    return header + struct.pack("<Q", documented_checksum(header)) + payload


def test_the_sample_of_format_1_opens():
    """Every later release must read this file. Never write it again."""
    sample = (Path(__file__).parents[1] / "data/chunk-v1.bin").read_bytes()
    assert opened(sample, 5000) == bytes(n * 7 % 251 for n in range(5000))


@pytest.mark.parametrize("width", [1, 2, 4])
def test_the_samples_of_the_lz4_codec_open(width):
    """Nor these."""
    sample = (Path(__file__).parents[1] / f"data/chunk-v1-lz4-{width}.bin").read_bytes()
    assert opened(sample, 5003) == bytes(n * 7 % 16 + n // 999 for n in range(5003))


@given(payloads, st.lists(st.integers(0, 20000), max_size=6))
def test_the_checksum_is_as_documented_however_the_bytes_are_cut(payload, cuts):
    pieces = [memoryview(payload)[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), 20000])]
    assert checksum(pieces) == documented_checksum(payload)


@pytest.mark.parametrize("cut", [0, 1, 4096, 4097, 9 * 4096])
def test_long_runs_of_segments_which_are_hashed_side_by_side(cut):
    data = random.Random(cut).randbytes(27 * 4096 + 5)
    for length in (8 * 4096 - 1, 8 * 4096, 16 * 4096 + 1, len(data)):
        whole = memoryview(data)[:length]
        assert checksum([whole[:cut], whole[cut:]]) == documented_checksum(data[:length])


def test_every_short_length():
    data = random.Random(0).randbytes(100)
    assert [checksum([data[:n]]) for n in range(100)] == [documented_checksum(data[:n]) for n in range(100)]


@given(payloads)
def test_the_envelope_is_as_documented_and_round_trips(payload):
    assert sealed(payload) == documented_envelope(payload)
    assert opened(sealed(payload), len(payload)) == payload


def test_every_flipped_bit_of_the_header_and_a_short_payload_is_noticed():
    value = sealed(b"kv" * 20)
    for bit in [*range(8 * 128), *range(8 * 128, 8 * 4080, 61), *range(8 * 4080, 8 * len(value))]:
        damaged = bytearray(value)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamagedError):
            opened(damaged, 40)


@given(payloads, st.data())
def test_any_change_or_cut_is_noticed(payload, data):
    value = sealed(payload)
    at = data.draw(st.integers(0, len(value) - 1))
    changed = value[:at] + bytes([value[at] ^ data.draw(st.integers(1, 255))]) + value[at + 1 :]
    for damaged in (changed, value[:at], value[:at] + value[at + 1 :]):
        with pytest.raises(DamagedError):
            opened(damaged, len(payload))


@pytest.mark.parametrize("unit", [8, 32, 512, 4096, 8192])
@pytest.mark.parametrize("payload", [random.Random(0).randbytes(32768), b"\1" + bytes(32767)], ids=["noise", "zeros"])
def test_swapped_and_moved_data_is_noticed(payload, unit):
    header = sealed(payload)[:HEADER_BYTES]
    swapped = payload[unit : 2 * unit] + payload[:unit] + payload[2 * unit :]
    for moved in (swapped, payload[unit:] + payload[:unit]):
        with pytest.raises(DamagedError, match="payload"):
            opened(header + moved, len(payload))


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (sealed(b"abcd", key=KEY[::-1]), "another key"),
        (sealed(b"abcde"), "claims 5"),
        (documented_envelope(b"abcd", version=3), "version 3"),
        (documented_envelope(b"abcd", codec=b"lz4"), "cannot decode"),
        (documented_envelope(b"abcd", codec=b"lz4", lengths=[4, 2**63]), "claims"),
        (documented_envelope(b"abc", lengths=[4, 3]), "has 3 bytes"),
        (documented_envelope(b"abcd", lengths=[2**63, 4]), "claims"),
        (b"", "no kvplug header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_envelope_of_something_else_is_refused(value, reason):
    with pytest.raises(DamagedError, match=reason):
        opened(value, 4)


@pytest.mark.parametrize("at", [0, 23, 24, 55])
def test_a_chunk_of_another_model_or_prompt_is_refused(at):
    other = bytearray(KEY)
    other[at] ^= 1
    with pytest.raises(DamagedError, match="another key"):
        opened(sealed(b"four", bytes(other)), 4)


def test_a_changed_byte_of_a_compressed_payload_is_noticed():
    """LZ4 has no check of its own, and decodes most such changes to other bytes."""
    chunk, room, header = random.Random(0).randbytes(64) + bytes(4032), scratch(4096), scratch(HEADER_BYTES)
    encoded = room[: Lz4().encode([memoryview(chunk)], "bfloat16", room)]
    seal(header, KEY, [encoded], "lz4", len(chunk), ORIGIN)
    assert opened(bytes(header) + encoded, len(chunk)) == chunk
    for at in range(len(encoded)):
        changed = bytearray(encoded)
        changed[at] ^= 1
        with pytest.raises(DamagedError, match="payload is damaged"):
            opened(bytes(header) + changed, len(chunk))
