"""What a scheduler and its workers tell each other. Engines may carry these by pickle or by msgspec."""

from collections.abc import Sequence
from typing import TypeAlias, overload

import msgspec

from kvplug.client.hosts.messages import HostAnswer, HostCall
from kvplug.core.keys import DIGEST_BYTES
from kvplug.core.layout import Rank
from kvplug.core.ranges import Ranges, from_ranges

RequestId: TypeAlias = str | int


class JoinedDigests(Sequence[bytes]):
    """A sequence of digests in one string of bytes. It cuts them out on demand, since a job uses few of them."""

    def __init__(self, joined: bytes) -> None:
        self._joined, self._starts = joined, range(0, len(joined), DIGEST_BYTES)

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            return [self._joined[at : at + DIGEST_BYTES] for at in self._starts[index]]
        return self._joined[(at := self._starts[index]) : at + DIGEST_BYTES]


class Job(msgspec.Struct, frozen=True, array_like=True):
    """A load or a save of the tokens [start, end), which every rank runs."""

    id: int
    request: RequestId
    is_load: bool
    start: int
    end: int
    joined_digests: bytes
    ranges: dict[str, Ranges]
    after: int | None = None
    """The id of the load that this save depends on. A rank on which that load was incomplete skips the save."""
    tail_tokens: int = 0
    """How many tokens another load adds after `end`. A window moves on by as many, so its first blocks are skipped."""
    group_starts: dict[str, int] = {}
    """For some groups, a token before which a load fills no block."""
    tenant: str = ""
    """The tenant's label, never the salt."""

    @property
    def digests(self) -> list[bytes]:
        return JoinedDigests(self.joined_digests)[:]

    @property
    def blocks(self) -> dict[str, list[int | None]]:
        """The request's blocks in each group, with None for the blocks before the job's first chunk."""
        return {group: from_ranges(ranges) for group, ranges in self.ranges.items()}


class Step(msgspec.Struct, frozen=True, array_like=True):
    """What the scheduler sends to every worker in one step of the engine."""

    jobs: tuple[Job, ...] = ()
    cancelled: tuple[int, ...] = ()
    """The ids of loads that are no longer needed, and of this step's saves that must not run.

    Workers report them too.
    """
    hosts: tuple[tuple[Rank, ...], ...] = ()
    """The ranks of each server. It is set only in the first step of an engine that uses several servers."""
    host_calls: tuple[HostCall, ...] = ()

    @property
    def loads(self) -> list[Job]:
        return [job for job in self.jobs if job.is_load]

    @property
    def saves(self) -> list[Job]:
        return [job for job in self.jobs if not job.is_load]


class Finished(msgspec.Struct, frozen=True, array_like=True):
    """A job that has ended, and no longer touches any block. The tokens [job.start, end) were loaded or saved."""

    job: Job
    end: int

    @property
    def complete(self) -> bool:
        return self.end == self.job.end


class Report(msgspec.Struct, frozen=True, array_like=True):
    """What workers send to the scheduler.

    Reports can be added with `+`. `ends` has a pair for each rank that has finished a job: the job's id, and the token
    that the rank reached.
    """

    ends: tuple[tuple[int, int], ...] = ()
    answers: tuple[HostAnswer, ...] = ()

    @classmethod
    def of(cls, finished: list[Finished]) -> "Report":
        return cls(tuple((item.job.id, item.end) for item in finished))

    def __add__(self, other: "Report") -> "Report":
        return Report(self.ends + other.ends, self.answers + other.answers)
