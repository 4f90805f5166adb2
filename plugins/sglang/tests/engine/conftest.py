import logging
import sys
from contextlib import ExitStack
from contextlib import closing as closed
from pathlib import Path

import pytest

import kvplug
import kvplug_sglang
from kvplug.testing import ServerProcess

sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("sglang_process", "sglang_pools")
# With this handler, kvplug's messages skip SGLang's logger, where `caplog` may miss or repeat them.
logging.getLogger("kvplug").addHandler(logging.NullHandler())


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def server(closing, tmp_path):
    disk = {"type": "disk", "path": str(tmp_path / "kv"), "size": "1GiB"}
    return closing(ServerProcess({"tiers": [{"type": "cpu", "size": "256MiB"}, disk]}))


@pytest.fixture
def cache(server, closing):
    return closing(kvplug.Cache(server.config))


@pytest.fixture
def backend(server, closing):
    from sglang_pools import attach

    return lambda pools, config=None, **more: closing(
        closed(attach({**server.config, **(config or {})}, pools, **more))
    )


@pytest.fixture(scope="session")
def hooks():
    """kvplug's plugin, as SGLang's launcher loads it."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    kvplug_sglang.register()
    HookRegistry.apply_hooks()
