"""Tracks the scheduler's loads and saves until every rank has reported them."""

import itertools
from collections.abc import Mapping
from typing import Any

from kvplug.client.blocks import Blocks
from kvplug.client.model import Model
from kvplug.connector.messages import Finished, Job, Report, RequestId, Step
from kvplug.core.errors import InputError
from kvplug.core.keys import Keys, as_list
from kvplug.core.ranges import Ranges, to_ranges


class Jobs:
    def __init__(self, model: Model, tracked: bool) -> None:
        self._layouts = {layout.engine_group(name): layout for name, layout in model.layouts.items()}
        self._rank, self._chunk_tokens = model.rank, model.chunk_tokens
        self._tracked = tracked
        self._ids = itertools.count(1)
        self._running: dict[int, tuple[Job, list[int]]] = {}  # job id -> the job, and the ends reported so far
        self._new: list[Job] = []
        self._cancelled: list[int] = []

    @property
    def any_open(self) -> bool:
        return bool(self._running or self._new or self._cancelled)

    @property
    def loads_can_end_anywhere(self) -> bool:
        """Whether the first part of a load is of use without the rest.

        A window or a state is valid for only one end of a load, and another pipeline stage may have such a group.
        """
        return self._rank.pp_size == 1 and all(layout.kind == "full" for layout in self._layouts.values())

    def add(
        self,
        request: RequestId,
        keys: Keys,
        blocks: Blocks,
        start: int,
        end: int,
        is_load: bool,
        after: Job | None = None,
        tail_tokens: int = 0,
        group_starts: Mapping[str, int] | None = None,
    ) -> Job:
        by_group: Mapping[str, Any] = blocks if isinstance(blocks, Mapping) else dict.fromkeys(self._layouts, blocks)
        if not self._layouts.keys() <= by_group.keys():
            raise InputError(
                f"blocks are given for the groups {list(by_group)}, but the model has {list(self._layouts)}"
            )
        ranges = {
            group: self._ranges(group, as_list("blocks", ids, end), start, end) for group, ids in by_group.items()
        }
        digests = b"".join(keys.digests[: -(-end // self._chunk_tokens)])
        earlier, starts = after.id if after else None, dict(group_starts or {})
        job = Job(
            next(self._ids), request, is_load, start, end, digests, ranges, earlier, tail_tokens, starts, keys.tenant
        )
        self._new.append(job)
        if self._tracked:
            self._running[job.id] = (job, [])
        return job

    def cancel(self, load: Job) -> None:
        self._cancelled.append(load.id)

    def of(self, request: RequestId) -> list[Job]:
        return [job for job, _ in self._running.values() if job.request == request]

    def take(self) -> Step:
        step = Step(tuple(self._new), tuple(self._cancelled))
        self._new, self._cancelled = [], []
        return step

    def update(self, report: Report) -> list[Finished]:
        finished = []
        for job_id, end in report.ends:
            if job_id not in self._running:
                continue
            job, ends = self._running[job_id]
            ends.append(end)
            if len(ends) == self._rank.world_size:
                del self._running[job_id]
                useless = job.is_load and min(ends) < job.end and not self.loads_can_end_anywhere
                finished.append(Finished(job, job.start if useless else min(ends)))
        return finished

    def _ranges(self, group: str, ids: list[int | None], start: int, end: int) -> Ranges:
        """Packs only the blocks that the job copies, since the engine must keep every block that a job names."""
        if group not in self._layouts:  # the group is another pipeline stage's, so its block size is unknown
            return to_ranges(ids)
        size = self._layouts[group].block_size
        first, stop = (start - start % self._chunk_tokens) // size, end // size
        if len(ids) < stop:
            raise InputError(f"too few blocks in group {group!r}: {end} tokens need {stop}, not {len(ids)}")
        return [(None, first)] * bool(first) + to_ranges(ids[first:stop])
