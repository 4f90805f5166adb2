"""Which NUMA nodes the pool lies on."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import kvplug
from kvplug import _native

log = logging.getLogger("kvplug")

_NODES = Path("/sys/devices/system/node")


def place(pool: kvplug.HostMemory, nodes: Sequence[int]) -> None:
    """Sets the pool's NUMA policy. Call it before any page is touched.

    With no `nodes`, the pool is interleaved over all nodes, since GPUs on every socket copy from it.
    """
    if nodes:
        return _bind(pool, sorted(set(nodes)))
    try:
        # A policy that the operator has set, as with numactl, stays.
        if not _native.has_memory_policy():
            _native.interleave_over_nodes(pool)
    except RuntimeError as error:
        if len(_node_sizes()) > 1:
            log.warning("the pool is not interleaved over the NUMA nodes (%s); a container needs CAP_SYS_NICE", error)


def _bind(pool: kvplug.HostMemory, nodes: list[int]) -> None:
    sizes = _node_sizes()
    if unknown := [node for node in nodes if node not in sizes]:
        raise kvplug.ConfigError(f"numa_nodes names {unknown}, but the nodes with memory are {sorted(sizes)}")
    if pool.size > (room := sum(sizes[node] for node in nodes)):
        size, limit = kvplug.format_size(pool.size), kvplug.format_size(room)
        raise kvplug.ConfigError(f"a size of {size} exceeds the {limit} of numa_nodes {nodes}")
    try:
        _native.bind_to_nodes(pool, nodes)
    except RuntimeError as error:
        remedy = "the process's cpuset must allow them, and a container needs CAP_SYS_NICE"
        raise kvplug.ConfigError(f"cannot bind the pool to numa_nodes {nodes} ({error}); {remedy}") from None


def _node_sizes() -> dict[int, int]:
    tables = "".join(file.read_text() for file in _NODES.glob("node*/meminfo"))
    return {int(node): 1024 * int(size) for node, size in re.findall(r"Node (\d+) MemTotal: +([1-9]\d*)", tables)}
