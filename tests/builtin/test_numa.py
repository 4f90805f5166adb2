"""Where the pool's pages may lie, as the kernel reports it. One node is enough to see the policy."""

import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import kvplug
from kvplug import _native
from kvplug.builtin.cpu import numa

BIND_THIS_PROCESS = """
import ctypes, os, platform
set_mempolicy = {"x86_64": 238, "aarch64": 237}[platform.machine()]
assert ctypes.CDLL(None).syscall(set_mempolicy, 2, ctypes.byref(ctypes.c_ulong(1)), ctypes.c_ulong(64)) == 0
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
"""


def can_set_policies():
    try:
        return not _native.has_memory_policy()
    except RuntimeError:
        return False


needs_policies = pytest.mark.skipif(not can_set_policies(), reason="this process may not set NUMA policies, or has one")


def policies(process, name):
    """Of a process's mappings whose line has this name."""
    return {line.split()[1] for line in Path(f"/proc/{process}/numa_maps").read_text().splitlines() if name in line}


def server_of(cache):
    credentials = cache._runtime.service.connection().socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("3i", credentials)[0]


@needs_policies
@pytest.mark.parametrize(("options", "expected"), [({}, "interleave:0"), ({"numa_nodes": [0]}, "bind:0")])
def test_the_pool_is_interleaved_or_bound(start_server, options, expected):
    server = start_server(tiers=[{"type": "cpu", "size": "4MiB", **options}])
    with kvplug.Cache(server.config):
        (policy,) = policies(server.process.pid, "kvplug-pool")
    assert policy.startswith(expected)


@needs_policies
@pytest.mark.parametrize("private_server", ["numa", None])
def test_a_private_server_does_not_inherit_its_starters_node_and_an_embedded_pool_does(private_server):
    config = {"tiers": [{"type": "cpu", "size": "4MiB"}]}
    opening = f"import kvplug; cache = kvplug.Cache({config}, private_server={private_server!r})"
    code = f"{BIND_THIS_PROCESS}{opening}; print(); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        if private_server:
            with kvplug.Cache(config, private_server=private_server) as cache:
                server = server_of(cache)
                assert (policies(server, "stack"), os.sched_getaffinity(server) >= os.sched_getaffinity(0)) == (
                    {"default"},
                    True,
                )
                assert policies(server, "kvplug-pool").pop().startswith("interleave")
        else:
            assert policies(rank.pid, "kvplug-pool") == {"bind:0"}
        rank.communicate(b"\n")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([0, 7], r"names \[7\], but the nodes with memory are \[0, 1\]"),
        ([2], r"names \[2\]"),
        ([1], "4 MiB exceeds the 2 MiB"),
    ],
)
def test_nodes_that_cannot_hold_the_pool_are_refused(tmp_path, monkeypatch, nodes, cause):
    for node, kibibytes in enumerate([8192, 2048, 0]):
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}/meminfo").write_text(
            f"Node {node} MemTotal:   {kibibytes} kB\nNode {node} MemFree: 1 kB\n"
        )
    monkeypatch.setattr(numa, "_NODES", tmp_path)
    with pytest.raises(kvplug.ConfigError, match=rf"tiers\[0\].*{cause}"):
        kvplug.Cache({"tiers": [{"type": "cpu", "size": "4MiB", "numa_nodes": nodes}]})


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_container_that_forbids_policies_starts_and_warns_if_it_matters(monkeypatch, caplog, nodes):
    def forbidden():
        raise RuntimeError("Operation not permitted")

    monkeypatch.setattr(_native, "has_memory_policy", forbidden)
    monkeypatch.setattr(numa, "_node_sizes", lambda: dict.fromkeys(range(nodes), 2**30))
    kvplug.Cache({"tiers": [{"type": "cpu", "size": "4MiB"}]}).close()
    assert ("CAP_SYS_NICE" in caplog.text) == (nodes > 1)
