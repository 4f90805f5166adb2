import time
from contextlib import ExitStack

import pytest

import kvplug
from kvplug.testing import assert_idle


@pytest.fixture
def disk(tmp_path):
    return {"type": "disk", "path": str(tmp_path / "disk"), "size": "64MiB", "min_free": 0}


@pytest.fixture
def files(tmp_path):
    return lambda: sorted((tmp_path / "disk").rglob("*.kv"))


@pytest.fixture
def start():
    """Opens a cache above these tiers, after closing the one before. A chunk is 8 tokens, and 4 KiB on each rank."""
    with ExitStack() as running:

        def start(*tiers, size="4MiB", **config):
            running.close()
            settings = {"tiers": [{"type": "cpu", "size": size}, *tiers], "chunk_tokens": 8, "lookup_seconds": 20}
            cache = running.enter_context(kvplug.Cache(settings | config))
            running.callback(assert_idle, cache)
            return cache

        yield start


@pytest.fixture
def clock(monkeypatch):
    """Moves the wall clock on, for everything in this process."""
    real, ahead = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: real() + ahead[0])

    def advance(seconds):
        ahead[0] += seconds

    return advance
