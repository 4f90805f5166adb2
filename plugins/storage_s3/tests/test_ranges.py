"""Large chunks, which are read in ranges."""

import random
import threading

import pytest

from kvplug_storage_s3 import ranges
from kvplug_storage_s3.requester import Requester

VALUE = random.Random(0).randbytes(5000)


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(ranges, "_MIN_RANGE_BYTES", 1000)


def read(tier, key=b"k"):
    """Into four ranges of 1000 bytes."""
    room = [memoryview(bytearray(size)) for size in (100, 0, 2500, 400, 1000)]
    (length,) = tier.read([key], [room])
    return None if length is None else b"".join(room)[:length]


def test_values_of_any_length(s3, prefix, open_tier):
    tier = open_tier(s3.config(prefix=prefix))
    for length in 0, 1, 1000, 1001, 2999, 4000, 5000:
        tier.write([b"k"], [[memoryview(VALUE[:length])]])
        assert read(tier) == VALUE[: min(length, 4000)]
    assert read(tier, b"absent") is None


def test_the_ranges_are_asked_for_together(mock, open_tier):
    tier, together = open_tier(mock.config()), threading.Barrier(4, timeout=15)
    tier.write([b"k"], [[memoryview(VALUE)]])
    mock.intercept = lambda _: together.wait() * 0 or None
    assert read(tier) == VALUE[:4000]


@pytest.mark.parametrize("trouble", ["refused", "replaced", "shortened"])
def test_a_value_of_which_a_part_is_lost_is_absent(mock, open_tier, trouble):
    tier = open_tier(mock.config())
    tier.write([b"k"], [[memoryview(VALUE)]])
    tier._requester = Requester("test", width=1)  # one range after another

    def intercept(request):
        if request.headers["range"].startswith("bytes=2000-"):
            if trouble == "refused":
                return 403
            mock.objects[request.path] = VALUE[::-1] if trouble == "replaced" else b"short"

    mock.intercept = intercept
    assert read(tier) is None


def test_only_a_header_is_asked_for_if_only_that_has_room(mock, open_tier, monkeypatch):
    monkeypatch.setattr(ranges, "_MIN_RANGE_BYTES", 2**23)
    tier, header = open_tier(mock.config()), bytearray(4096)
    tier.write([b"k"], [[memoryview(VALUE)]])
    assert (tier.read([b"k"], [[memoryview(header)]]), header) == ([4096], VALUE[:4096])
    assert mock.requests[-1].headers["range"] == "bytes=0-4095"
