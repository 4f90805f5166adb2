"""The machine's memory, as control groups limit it."""

import mmap
import os

import pytest

from kvplug.memory import free_memory, memory_limit

MACHINE, AVAILABLE = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, 20 * 1024
VERSION_1 = {
    "memory/a/memory.limit_in_bytes": "6000",
    "memory/a/memory.usage_in_bytes": "5000",
    "memory/a/memory.stat": "active_file 1\ntotal_active_file 100\ntotal_inactive_file 200",
}
VERSION_2 = {
    "a/b/memory.max": "max",
    "a/memory.max": "7000",
    "a/memory.current": "6500",
    "a/memory.stat": "anon 9\nfile 5000\nshmem 2000\ninactive_file 1000\nactive_file 2000",
}


@pytest.mark.parametrize(
    ("membership", "files", "limit", "free"),
    [
        ("0::/a/b", VERSION_2, 7000, 3500),
        ("0::/a/b", {**VERSION_2, "a/b/memory.max": "9000", "a/b/memory.current": "8900"}, 7000, 100),
        ("0::/outside", {"memory.max": "5000"}, 5000, 5000),
        ("0::/", {"memory.max": "50000", "memory.current": "10"}, 50000, AVAILABLE),
        ("3:cpu:/\n4:memory:/a", VERSION_1, 6000, 1300),
        ("0::/", {}, MACHINE, AVAILABLE),
    ],
)
def test_control_groups_limit_memory(tmp_path, membership, files, limit, free):
    machine = "MemFree: 1 kB\nMemAvailable:     20 kB"
    for name, text in {**files, "self/cgroup": membership, "meminfo": machine}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (memory_limit(tmp_path, tmp_path), free_memory(tmp_path, tmp_path)) == (limit, free)
