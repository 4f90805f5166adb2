"""A worker's part: it checks the rotation, and moves segments between the cache and the engine's blocks.

Its tensor work runs on the engine's thread and stream, after a step's forward pass is queued. One batch of loads and
one of saves are in flight at a time, which bounds the memory that this takes beside vLLM's.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch

import kvplug
from kvplug.segments import Batch, Piece, Rotation, SegmentStore, find_rotations
from kvplug_vllm.messages import Results
from kvplug_vllm.segments.messages import Check, Copy, SegmentPlan
from kvplug_vllm.segments.slots import Slots

log = logging.getLogger("kvplug")


class _Queue:
    """The waiting loads, or the waiting saves. A long piece is copied in several batches."""

    def __init__(self) -> None:
        self.waiting: deque[Piece] = deque()
        self.batch: Batch | None = None
        self.copies: dict[int, Copy] = {}
        self._reached: dict[int, int] = {}

    def add(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            self.waiting.append(copy.piece)
            self.copies[copy.piece.id], self._reached[copy.piece.id] = copy, copy.piece.start

    def record(self, parts: Sequence[Piece], ends: Sequence[int]) -> list[tuple[int, int]]:
        """Records a batch's outcome. Returns each finished piece's id, and the token up to which it has no hole."""
        over = []
        for part, end in zip(parts, ends, strict=True):
            if self._reached[part.id] == part.start:
                self._reached[part.id] = end
            if part.end == self.copies[part.id].piece.end:
                del self.copies[part.id]
                over.append((part.id, self._reached.pop(part.id)))
        return over


class SegmentWorker:
    def __init__(self, model: kvplug.Model, slots: Slots, frequencies: Callable[[], list[torch.Tensor]]) -> None:
        self._slots, self._frequencies = slots, frequencies
        self._store = SegmentStore(model, *slots.layout)
        self._rotations: list[Rotation] = []
        self._loads, self._saves = _Queue(), _Queue()
        self._results: Results | None = None

    def end_step(self, plan: SegmentPlan | None) -> None:
        if plan:
            self._loads.add(plan.loads)
            self._saves.add(plan.saves)
            if plan.check:
                self._report(Results(checks=(self._check(plan.check),)))
        self._advance(wait=False)

    def results(self) -> Results | None:
        results, self._results = self._results, None
        return results

    def drop_memory(self) -> None:
        """Finishes all copies before vLLM unmaps the blocks."""
        with torch.inference_mode():
            while self._loads.copies or self._saves.copies:
                self._advance(wait=True)

    def _advance(self, *, wait: bool) -> None:
        for queue in self._loads, self._saves:
            if queue.batch and (wait or queue.batch.done()):
                self._finish_batch(queue)
            if queue.waiting and not queue.batch:
                self._start_batch(queue)

    def _start_batch(self, queue: _Queue) -> None:
        parts, device = self._store.take_batch(queue.waiting), self._slots.device
        try:
            if queue is self._loads:
                queue.batch = self._store.load(parts, device)
            else:
                layers = self._slots.read(self._slots_of(queue, parts))
                queue.batch = self._store.save(parts, layers, self._rotations, device)
        except (torch.OutOfMemoryError, kvplug.KVPlugError) as error:
            self._fail(queue, parts, error)

    def _finish_batch(self, queue: _Queue) -> None:
        batch, queue.batch = queue.batch, None
        assert batch
        try:
            # Tokens that did not arrive are written too. They are computed afterwards, as a gap.
            if queue is self._loads:
                self._slots.write(batch.layers(self._rotations), self._slots_of(queue, batch.pieces))
        except torch.OutOfMemoryError as error:
            self._fail(queue, batch.pieces, error)
        else:
            self._report(Results(pieces=tuple(queue.record(batch.pieces, batch.ends()))))

    def _fail(self, queue: _Queue, parts: Sequence[Piece], error: Exception) -> None:
        log.warning("a copy of segments failed: %s", error)
        self._report(Results(errors=1, pieces=tuple(queue.record(parts, [part.start for part in parts]))))

    def _slots_of(self, queue: _Queue, parts: Sequence[Piece]) -> torch.Tensor:
        slots, size = [], self._slots.block_size
        for part in parts:
            whole, blocks = queue.copies[part.id]
            slots.append(
                self._slots.of(blocks[part.start // size - whole.start // size :], range(part.start, part.end))
            )
        return torch.cat(slots)

    def _check(self, check: Check) -> str | None:
        """Learns the model's rotations. Returns why its KV cannot be moved, or None if it can."""
        slots = [self._slots.of([block], run) for block, run in zip(check.blocks, check.runs, strict=True)]
        positions = [position for run in check.runs for position in run]
        try:
            self._slots.learn_order(check.scratch_block)
            self._rotations = find_rotations(self._slots.read(torch.cat(slots)), positions, self._frequencies())
        except Exception as error:  # noqa: BLE001 - any backend's and model's code runs here, and must not end the engine
            return f"this model failed the check that its KV can be moved: {error}"
        return None

    def _report(self, results: Results) -> None:
        self._results = self._results.aggregate(results) if self._results else results
