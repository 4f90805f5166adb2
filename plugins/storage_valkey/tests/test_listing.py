"""Listing, erasing, and reading headers."""

import random

import pytest

from kvplug_storage_valkey import tier as module

VALUE = [memoryview(bytes(4096)), memoryview(b"payload")]
ALICE, BOB = b"a" * 16, b"b" * 16


@pytest.fixture(params=["valkey", "cluster"])
def server(request):
    return request.getfixturevalue(request.param)


def primaries(server):
    return server.primaries() if hasattr(server, "primaries") else [server]


def strings(server, pattern):
    return [(node, name) for node in primaries(server) for name in node.run("keys", pattern).split()]


def write(tier, label, count):
    keys = [random.randbytes(56) + label for _ in range(count)]
    assert all(tier.write(keys, [VALUE] * count))
    return keys


def test_an_erasure_takes_halves_too_and_counts_only_whole_chunks(server, prefix, open_tier):
    tier = open_tier(server.config(prefix=prefix))
    alices, bobs = write(tier, ALICE, 60), write(tier, BOB, 3)
    assert {node for node, _ in strings(server, f"{prefix}*{ALICE.hex()}*")} == set(primaries(server))
    for key, half in zip(alices, ["head", "head", "body"], strict=False):
        ((node, name),) = strings(server, f"{prefix}{{{key.hex()}}}:{half}")
        node.run("del", name)
    assert tier.clear_tenant(b"", ALICE.hex()) == 57
    assert (len(strings(server, f"{prefix}*")), tier.contains(bobs)) == (6, [True] * 3)
    assert tier.clear(b"") == 3


def test_a_listing_goes_page_by_page_and_repeats_no_key(valkey, prefix, open_tier, monkeypatch):
    tier, pages, ask = open_tier(valkey.config(prefix=prefix)), [], module._ask
    keys = write(tier, ALICE, 100)

    def repeat_earlier_pages(*arguments):
        cursor, names = ask(*arguments)
        pages.append(names)
        return cursor, [name for page in pages for name in page]

    monkeypatch.setattr(module, "_PAGE_KEYS", 10)
    monkeypatch.setattr(module, "_ask", repeat_earlier_pages)
    listing = tier.keys()
    first = next(listing)
    assert sum(map(len, pages)) < 50
    assert sorted([first, *listing]) == sorted(keys)


def test_reading_a_header_is_no_use_of_the_chunk(server, prefix, open_tier):
    tier = open_tier(server.config(prefix=prefix))
    keys = write(tier, ALICE, 1)
    ((node, name),) = strings(server, f"{prefix}*:head")
    node.run(
        "eval", "redis.call('restore', KEYS[1], 0, redis.call('dump', KEYS[1]), 'replace', 'idletime', 900)", 1, name
    )
    assert tier.read(keys, [[memoryview(bytearray(4096))]]) == [4096]
    assert int(node.run("object", "idletime", name)) >= 900
    assert tier.read(keys, [[memoryview(bytearray(4096)), memoryview(bytearray(7))]]) == [4103]
    assert int(node.run("object", "idletime", name)) < 900


def test_headers_are_read_where_the_server_refuses_no_touch(valkey, prefix, open_tier):
    valkey.run("acl", "setuser", "older", "on", ">secret", "~*", "+@all", "-client|no-touch")
    tier = open_tier({"type": "valkey", "url": f"redis://older:secret@127.0.0.1:{valkey.port}", "prefix": prefix})
    keys = [*write(tier, ALICE, 1), b"absent"]
    assert tier.read(keys, [[memoryview(bytearray(4096))] for _ in keys]) == [4096, None]
