"""What the two halves send each other, through vLLM."""

import socket
from collections import Counter
from dataclasses import dataclass, field

import kvplug
from kvplug.connector import Report, Step
from kvplug_vllm import internals
from kvplug_vllm.session import Identity


@dataclass
class Hello(internals.HandshakeMetadata):
    """From each worker, at start-up."""

    identity: Identity
    rank: kvplug.Rank
    layouts: dict[str, kvplug.Layout]
    blocks: int
    host: str = field(default_factory=socket.gethostname)


@dataclass
class StayingOff(internals.HandshakeMetadata):
    """In place of `Hello`, from a worker that has found reuse to be unsound."""

    reason: str


@dataclass
class Plan(internals.Metadata):
    step: Step
    earlier_saves: tuple[int, ...] = ()
    """Saves of requests that finished before this step. The engine may have slept since."""
    tails: "Plan | None" = None


@dataclass
class Results(internals.WorkerMetadata):
    report: Report
    errors: int = 0
    tails: Report = field(default_factory=Report)

    def aggregate(self, other: "Results") -> "Results":
        return Results(self.report + other.report, self.errors + other.errors, self.tails + other.tails)


COUNTERS = {
    "loaded_tokens": "Tokens that kvplug loaded in place of computing them.",
    "saved_tokens": "Tokens that kvplug saved, or found to be cached already.",
    "failed_loads": "Loads from kvplug that failed.",
    "uncached_requests": "Requests whose KV kvplug could not name.",
    "errors": "Faults of kvplug in this engine's processes.",
}


class Stats(internals.Stats):
    """For vLLM's log line."""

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
