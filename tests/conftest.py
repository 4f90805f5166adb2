import gc
import sys
import textwrap
import threading
import types
from contextlib import ExitStack

import pytest
from hypothesis import settings

import kvplug
from kvplug.client.copiers import Copy
from kvplug.config.schema import TOP_LEVEL_KEYS
from kvplug.testing import MockTier, ServerProcess, assert_idle

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Otherwise every full garbage collection walks all the objects of torch and transformers.
    gc.freeze()


@pytest.fixture(autouse=True)
def no_ambient_config(monkeypatch):
    for key in ("config", *TOP_LEVEL_KEYS):
        monkeypatch.delenv(f"KVPLUG_{key.upper()}", raising=False)


@pytest.fixture
def open_cache():
    """Caches with chunks of 8 tokens, which for the default mock engine take 4 KiB. Each must end up idle."""
    caches = []

    def open_cache(size="4MiB", faults=False, **config):
        cache = kvplug.Cache({"tiers": [{"type": "cpu", "size": size}], "chunk_tokens": 8, **config})
        caches.append((cache, faults))
        return cache

    yield open_cache
    for cache, faults_expected in caches:
        with cache:
            assert_idle(cache)
            assert bool(cache.status().faults) == faults_expected, cache.status().faults


@pytest.fixture
def cache(open_cache):
    return open_cache()


@pytest.fixture
def start_server():
    with ExitStack() as servers:

        def start(size="4MiB", below=(), **config):
            tiers = [{"type": "cpu", "size": size}, *(tier.config for tier in below)]
            return servers.enter_context(ServerProcess({"tiers": tiers, "chunk_tokens": 8, **config}))

        yield start


@pytest.fixture
def tier(tmp_path):
    tier = MockTier(tmp_path / "tier")
    yield tier
    tier.misbehave()


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a distribution with one entry point, as pip would. Returns its module's name."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    modules = []

    def install(name, source, attribute=None):
        module = f"acme_{name}_{len(modules)}"
        modules.append(module)
        (site / f"{module}.py").write_text("import kvplug, msgspec\n" + textwrap.dedent(source))
        metadata = site / f"{module}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        target = f"{module}:{attribute}" if attribute else module
        (metadata / "entry_points.txt").write_text(f"[kvplug]\n{name} = {target}\n")
        monkeypatch.syspath_prepend(site)
        return module

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def pause_copies(monkeypatch):
    """Stops every copy just before it moves its bytes, until `resume` is set."""
    gate = types.SimpleNamespace(reached=threading.Event(), resume=threading.Event())
    run = Copy.run

    def paused(*arguments):
        gate.reached.set()
        assert gate.resume.wait(30)
        run(*arguments)

    def begin():
        monkeypatch.setattr(Copy, "run", paused)
        return gate

    yield begin
    gate.resume.set()
