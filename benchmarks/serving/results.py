"""What a run records. The report and the plot are made from this alone."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec


@dataclass
class Answer:
    text: str
    logprobs: list[float]


@dataclass
class Tokens:
    """Prompt tokens, by where their KV came from."""

    computed: int = 0
    own_cache: int = 0
    loaded: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.computed + other.computed, self.own_cache + other.own_cache, self.loaded + other.loaded)

    def __sub__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.computed - other.computed, self.own_cache - other.own_cache, self.loaded - other.loaded)


@dataclass
class Round:
    """One run of `vllm bench serve` against one side."""

    first_token_seconds: list[float]  # one for each request
    answers: list[str]
    seconds: float
    tokens: Tokens = field(default_factory=Tokens)
    failed_loads: int = 0
    bytes_read_from_disk: int = 0
    # Only where the CPU time is measured: this side's time, and what no connector did with the same requests.
    cpu_seconds: float = 0
    baseline_cpu_seconds: float = 0
    baseline_answers: list[str] = field(default_factory=list)


@dataclass
class SideResult:
    """One side in one workload."""

    version: str = ""
    rounds: list[Round] = field(default_factory=list)
    # The untimed answer to a prompt when it was new, and again after the rounds, with the tokens of that repeat.
    cold_answer: Answer | None = None
    repeated_answer: Answer | None = None
    repeated_tokens: Tokens = field(default_factory=Tokens)
    failure: str | None = None


@dataclass
class Results:
    machine: str
    workloads: dict[str, dict[str, SideResult]] = field(default_factory=dict)  # by workload, then by side
    seconds: float = 0

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)))

    @classmethod
    def load(cls, path: Path) -> "Results":
        return msgspec.json.decode(path.read_bytes(), type=cls)
