"""What `kvplug bench` finds."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    shape: str
    fragment_bytes: int
    tier: str
    executor: str
    operation: str
    gb_per_second: float
    limit: str | None
    limit_gb_per_second: float | None
    matmul_slowdown: float | None = None
    """How many times as long a matmul on the engine's stream takes meanwhile."""
    gb_per_second_beside_matmul: float | None = None


@dataclass(frozen=True)
class Step:
    """One step in setting up a pool, or a copy that runs before the set-up has ended."""

    name: str
    seconds: float
    gb_per_second: float
    worst_launch_seconds: float | None = None
    """On a GPU, the longest that launching a kernel took meanwhile."""
    stalled_share: float | None = None
    """The share of the time in which a launch was held up."""


@dataclass
class Report:
    device: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    kernel_below: int | None = None
    """The value to give `copy.kernel_below`."""
    steps: list[Step] = field(default_factory=list)
    pinning_gpu_bytes_per_gib: int | None = None
    """The GPU memory that each GiB of a pinned pool takes."""


def best_threshold(rows: list[Row]) -> int | None:
    """The `copy.kernel_below` that is fastest over all the measured fragment sizes, with equal bytes of each."""
    rivals = [row for row in rows if row.executor in ("kernel", "dma")]

    def seconds(below: int) -> float:
        return sum(
            1 / row.gb_per_second for row in rivals if (row.fragment_bytes < below) == (row.executor == "kernel")
        )

    if {row.executor for row in rivals} != {"kernel", "dma"}:
        return None
    return min(sorted({0, *(row.fragment_bytes + 1 for row in rivals)}), key=seconds)
