import logging
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import kvplug
from kvplug.client import transfers
from kvplug.testing import ServerProcess, wait_until
from kvplug_vllm.releases import RELEASE

# The engines' own processes import these helpers too.
sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("vllm_process", "vllm_standin")
# vLLM's version is in every key, and the first release of kvplug ran on 0.35 only.
collect_ignore = ["test_released_keys.py"] if RELEASE != 35 else []
# With this handler, kvplug's messages skip vLLM's logger, where `caplog` may miss or repeat them.
logging.getLogger("kvplug").addHandler(logging.NullHandler())


@pytest.fixture
def closing():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def server(closing):
    server = closing(ServerProcess({"tiers": [{"type": "cpu", "size": "512MiB"}]}))
    # On a busy machine, a server can take longer to start than a client waits by default.
    wait_until(Path(server.address.removeprefix("ipc://")).exists, 60)
    return server


@pytest.fixture
def cache(server, closing):
    return closing(kvplug.Cache(server.config))


@pytest.fixture
def standin(server, closing):
    from vllm_process import transfer
    from vllm_standin import StandIn

    def start(extra=None, connector=None, **settings):
        return closing(StandIn(transfer({**server.config, **(extra or {})}, **connector or {}), **settings))

    return start


@pytest.fixture
def copies(monkeypatch):
    """Replace `before_store` or `before_load` to delay or fail those copies."""

    class Copies:
        before_store = before_load = staticmethod(lambda: None)

    def delayed(kind, name):
        run = kind.run
        monkeypatch.setattr(kind, "run", lambda *args: (getattr(Copies, name)(), run(*args))[1])

    delayed(transfers.Store, "before_store")
    delayed(transfers.Retrieve, "before_load")
    return Copies
