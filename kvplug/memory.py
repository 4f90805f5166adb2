"""How much of the host's memory this process may have, and how much of that is free."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class _ControlGroup(NamedTuple):
    limit: int
    used: int
    """Leaves out the page cache, which the kernel drops when it needs room. A model's weights fill much of it."""


def memory_limit(proc: Path = _PROC, cgroups: Path = _CGROUPS) -> int:
    """The machine's memory, or the tightest limit of a control group that the process is in."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(group.limit for group in _control_groups(proc, cgroups))])


def free_memory(proc: Path = _PROC, cgroups: Path = _CGROUPS) -> int:
    """What the process can still take: the machine's available memory, or what a control group has left if less."""
    machine = 1024 * _sum_of("MemAvailable:", (proc / "meminfo").read_text())
    return min([machine, *(max(group.limit - group.used, 0) for group in _control_groups(proc, cgroups))])


def _control_groups(proc: Path, cgroups: Path) -> Iterator[_ControlGroup]:
    """The process's control groups that limit memory, of version 2 or version 1."""
    with suppress(OSError):
        for line in (proc / "self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                root, limit_file, used_file, cached = cgroups, "memory.max", "memory.current", "(?:in)?active_file"
            elif "memory" in controllers.split(","):
                root, limit_file, used_file = cgroups / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
                cached = "total_(?:in)?active_file"
            else:
                continue
            group = Path(path.lstrip("/"))
            # A parent's limit binds too, and in a container only the root may be visible.
            for folder in (root / each for each in (group, *group.parents)):
                with suppress(OSError, ValueError):  # not mounted here, or "max"
                    limit, used = int((folder / limit_file).read_text()), 0
                    with suppress(OSError):  # sandboxes may show only the limit
                        used = int((folder / used_file).read_text())
                        used -= _sum_of(cached, (folder / "memory.stat").read_text())
                    yield _ControlGroup(limit, used)


def _sum_of(name_pattern: str, table: str) -> int:
    return sum(map(int, re.findall(rf"(?m)^{name_pattern}\s+(\d+)", table)))
