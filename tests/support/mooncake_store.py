"""A real Mooncake Store: a master, and data nodes that give it memory.

Mooncake's clients listen on all interfaces, so this starts only in a network namespace, as engines/loopback.sh makes.
"""

import ctypes.util
import http.client
import importlib.util
import os
import socket
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from stores import Process, free_port

HOST = "127.0.0.1"


def is_in_a_network_namespace():
    """One with only loopback, which has no route."""
    return not Path("/proc/self/net/route").read_text().splitlines()[1:]


def skip_without_mooncake():
    if not importlib.util.find_spec("mooncake"):
        pytest.skip("Mooncake is not installed; it has no wheel for Python 3.14")
    if not all(map(ctypes.util.find_library, ("ibverbs", "numa", "curl"))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Mooncake needs libibverbs1, libnuma1 and libcurl4")


def _program(name):
    assert is_in_a_network_namespace(), "Mooncake listens on all interfaces; run this under engines/loopback.sh"
    skip_without_mooncake()
    return str(Path(sys.executable).parent / name)


class Master(Process):
    def __init__(self, *flags):
        self.port, self._metrics_port = free_port(), free_port()
        self.address = f"{HOST}:{self.port}"
        self.http_address = f"{HOST}:{self._metrics_port}"
        own = f"--rpc_address={HOST} --rpc_port={self.port} --metrics_host={HOST} --metrics_port={self._metrics_port}"
        super().__init__([_program("mooncake_master"), *own.split(), *flags])
        self.start()

    def start(self):
        super().start()
        self.wait(self._accepts)

    def data_nodes(self):
        """How many give it memory now."""
        return len(self._get("/get_all_segments").split())

    def _get(self, path):
        with closing(http.client.HTTPConnection(HOST, self._metrics_port, timeout=30)) as connection:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.read().decode() if reply.status == 200 else ""

    def _accepts(self):
        with suppress(OSError), socket.create_connection((HOST, self.port), timeout=1):
            return self.data_nodes() >= 0


class DataNode(Process):
    def __init__(self, master, size, metadata_server):
        flags = f"--host={HOST} --port={free_port()} --master_server_address={master.address}"
        flags += f" --metadata_server={metadata_server} --global_segment_size={size}"
        super().__init__([_program("mooncake_client"), *flags.split()])
        before = master.data_nodes()
        self.start()
        self.wait(lambda: master.data_nodes() > before)


class MooncakeStore:
    """`master` and each of `nodes` have `pause`, `resume`, `kill` and `start`."""

    def __init__(self, *master_flags, nodes=1, size="256MB", metadata_server="P2PHANDSHAKE"):
        with ExitStack() as cleanup:
            self.master = cleanup.enter_context(closing(Master(*master_flags)))
            self.nodes = [
                cleanup.enter_context(closing(DataNode(self.master, size, metadata_server))) for _ in range(nodes)
            ]
            self._cleanup = cleanup.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    def config(self, **options):
        """Its entry in `tiers`."""
        return {"type": "mooncake", "master": self.master.address, "master_http": self.master.http_address, **options}
