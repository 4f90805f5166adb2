"""Fixtures for the tests of Valkey and S3, which each folder's conftest.py imports."""

import os
import secrets
from contextlib import ExitStack, closing

import pytest
from stores import AWS, SeaweedS3, Valkey, ValkeyCluster

from kvplug.config import Choice
from kvplug.plugins import Kind, Plugins


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group("stores"))  # so that each server starts once
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "s3" in item.fixturenames or parameters.get("store") == "s3":
        item.add_marker(pytest.mark.slow)  # SeaweedFS takes 20 s to start


@pytest.fixture(autouse=True)
def only_the_tests_credentials(monkeypatch):
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "VALKEY_")) or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)


def server_fixture(kind):
    @pytest.fixture(scope="session")
    def server():
        with closing(kind()) as started:
            yield started

    return server


valkey, cluster, s3 = map(server_fixture, (Valkey, ValkeyCluster, SeaweedS3))


@pytest.fixture(params=["valkey", "cluster", "s3"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def prefix():
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def open_tier():
    with ExitStack() as stack:

        def open_tier(config):
            options = {name: value for name, value in config.items() if name not in ("type", "codec")}
            return stack.enter_context(closing(Plugins().create(Kind.TIER, Choice(config["type"], options))))

        yield open_tier
