import pytest

import kvplug
from kvplug.testing import assert_idle


@pytest.fixture
def cache():
    with kvplug.Cache({"chunk_tokens": 16, "tiers": [{"type": "cpu", "size": "64MiB"}]}) as cache:
        yield cache
        assert_idle(cache)
        assert not cache.status().faults
