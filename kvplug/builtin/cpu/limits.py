"""How much memory this process may have."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def memory_limit(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's memory, or the tightest limit of a control group that the process is in."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for file in _limit_files(membership, root):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(membership: Path, root: Path) -> Iterator[Path]:
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        # A parent's limit binds too, and in a container only the root may be visible.
        for folder in (group, *group.parents):
            if not controllers:
                yield root / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "memory" / folder / "memory.limit_in_bytes"
