"""The scheduler's part of the check that the model's KV can be moved to another position.

It has one repeated token computed at near and far positions, and the workers compare the results.
"""

from collections import deque
from collections.abc import Iterable

from kvplug.segments import probe_starts
from kvplug_vllm.internals import BlockPool
from kvplug_vllm.segments.messages import Check, Row
from kvplug_vllm.segments.rows import RowBudget
from kvplug_vllm.segments.support import Settings

_FAR_RUN_TOKENS = 8


class Probe:
    """The check runs once, when the first request asks for segments."""

    def __init__(self, pool: BlockPool, settings: Settings, block_size: int, ranks: int) -> None:
        self._pool, self._settings, self._block_size, self._ranks = pool, settings, block_size, ranks
        self._rows: deque[Row] = deque()
        self._check: Check | None = None
        self._resets = 0
        self._verdicts: list[str | None] = []
        self.is_with_workers = self.is_over = False
        self.failure: str | None = None

    @property
    def has_begun(self) -> bool:
        return self._check is not None

    def take_rows(self, budget: RowBudget) -> Check | None:
        """Adds as many of the check's rows to the step as fit.

        Returns the `Check` once, in the step of the last row.
        """
        if self.is_over or self.is_with_workers or not (self._check or self._begin()):
            return None
        budget.take(self._rows)
        self.is_with_workers = not self._rows
        return self._check if self.is_with_workers else None

    def update(self, verdicts: Iterable[str | None]) -> None:
        self._verdicts += verdicts
        if len(self._verdicts) == self._ranks:
            self._pool.give_back()
            # After a reset vLLM may have slept, which empties the blocks. Then the probe runs again.
            if self._pool.resets == self._resets:
                self.is_over, self.failure = True, next(filter(None, self._verdicts), None)
            self._check, self._verdicts, self.is_with_workers = None, [], False

    def _begin(self) -> bool:
        size, longest = self._block_size, self._settings.longest_prompt
        far = probe_starts(max(longest, size), size)[1:]
        runs = [range(min(size, longest - 1)), *(range(at, at + min(_FAR_RUN_TOKENS, size - 1)) for at in far)]
        if (borrowed := self._pool.borrow(len(runs) + 1)) is None:
            return False
        scratch, *blocks = borrowed
        tokens = [self._settings.probe_token] * (runs[-1].stop + 1)
        # The repeated token has the same values everywhere, so the first run's block can stand for all the tokens
        # before a far run.
        for run, block in zip(runs, blocks, strict=True):
            self._rows.append(Row(tokens, [blocks[0]] * (run.start // size) + [block], run.start, run.stop))
        self._check, self._resets = Check(runs, blocks, scratch), self._pool.resets
        return True
