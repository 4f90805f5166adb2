import mmap
import os
import secrets
from contextlib import ExitStack, closing

import pytest
from mooncake_store import MooncakeStore

import kvplug
from kvplug._native import create_sealed_memory
from kvplug.config import Choice
from kvplug.plugins import Kind, Plugins
from kvplug.testing import assert_idle


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def store():
    # The master does not drop a node that a test has stopped.
    with MooncakeStore("--client_ttl=600") as store:
        yield store


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def settings(store):
    """The tier's entry in `tiers`, with a prefix that is this test's own."""
    return store.config(prefix=f"test.{secrets.token_hex(4)}")


@pytest.fixture
def open_tier(cleanup):
    def open_tier(settings, **more):
        options = {name: value for name, value in settings.items() if name != "type"} | more
        return cleanup.enter_context(closing(Plugins().create(Kind.TIER, Choice("mooncake", options))))

    return open_tier


@pytest.fixture
def open_cache(cleanup):
    def open_cache(settings, **more):
        tiers = [{"type": "cpu", "size": "1MiB"}, settings | more]
        cache = cleanup.enter_context(kvplug.Cache({"tiers": tiers, "chunk_tokens": 8, "lookup_seconds": 20}))
        cleanup.callback(assert_idle, cache, 30)
        return cache

    return open_cache


@pytest.fixture
def no_copies(monkeypatch):
    """Mooncake moves even short pieces straight from and to the pool, as it does long ones."""
    monkeypatch.setattr("kvplug_storage_mooncake.tier._MIN_TCP_PIECE_BYTES", 0)


@pytest.fixture
def give_pool(cleanup):
    """Gives a tier a pool of 32 MiB, as the service does, and returns it."""

    def give_pool(tier):
        cleanup.callback(os.close, descriptor := create_sealed_memory("pool", 2**25))
        tier.share_pool(pool := memoryview(mmap.mmap(descriptor, 0)), descriptor)
        return pool

    return give_pool
