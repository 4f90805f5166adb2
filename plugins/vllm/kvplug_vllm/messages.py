"""The messages that vLLM carries between the adapter's scheduler half and its worker halves."""

from collections import Counter
from dataclasses import dataclass, field

import kvplug
from kvplug.connector import Job, Report, Step
from kvplug_vllm import internals
from kvplug_vllm.segments.messages import SegmentPlan, TokenLayout
from kvplug_vllm.session import Identity


@dataclass
class Hello(internals.HandshakeMetadata):
    """What each worker tells the scheduler at start-up."""

    identity: Identity
    rank: kvplug.Rank
    layouts: dict[str, kvplug.Layout]
    blocks: int
    server: str
    """The worker's `Cache.server_id`."""
    segments: TokenLayout | str = ""
    """The layout that segments need, or the reason why this worker cannot use segments."""


@dataclass
class StayingOff(internals.HandshakeMetadata):
    """Sent in place of `Hello` by a worker that has found that reusing KV would be wrong for this model."""

    reason: str


@dataclass
class Plan(internals.Metadata):
    """What the scheduler sends to the workers in each step."""

    step: Step
    earlier_saves: tuple[int, ...] = ()
    """Saves of requests that finished before this step. The engine may have slept since."""
    tails: "Plan | None" = None
    segments: SegmentPlan | None = None
    by_layer: Job | None = None


@dataclass
class Results(internals.WorkerMetadata):
    """What a worker sends back to the scheduler after a step."""

    report: Report = field(default_factory=Report)
    errors: int = 0
    tails: Report = field(default_factory=Report)
    pieces: tuple[tuple[int, int], ...] = ()
    """For each rank that has ended a copy of a segment, the piece's id and the token that it reached."""
    checks: tuple[str | None, ...] = ()
    """For each rank that has checked the rotation, why the check failed, or None if it passed."""

    def aggregate(self, other: "Results") -> "Results":
        return Results(**{name: value + getattr(other, name) for name, value in vars(self).items()})


COUNTERS = {
    "loaded_tokens": "Tokens that kvplug loaded in place of computing them.",
    "approximate_tokens": "Those of the loaded tokens that came from segments.",
    "saved_tokens": "Tokens that kvplug saved, or found to be cached already.",
    "failed_loads": "Loads from kvplug that failed.",
    "uncached_requests": "Requests whose KV kvplug could not name.",
    "errors": "Faults of kvplug in this engine's processes.",
}


class Stats(internals.Stats):
    """The counts that vLLM shows in its log and its metrics."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return {f"kvplug_{name}": self.data.get(name, 0) for name in COUNTERS}

    def is_empty(self) -> bool:
        return not any(self.data.values())
