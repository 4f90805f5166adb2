"""The room for extra rows in one step."""

from collections import deque

from kvplug_vllm.segments.messages import Row


class RowBudget:
    def __init__(self, rows: int, tokens: int) -> None:
        self._rows, self._tokens = rows, tokens
        self.taken: list[Row] = []

    def take(self, waiting: deque[Row]) -> None:
        """Takes rows from the front of `waiting` while they fit, and may cut the last in two.

        The order matters, since a row attends to the rows before it.
        """
        while waiting and len(self.taken) < self._rows and self._tokens > 0:
            row = waiting.popleft()
            if (cut := row.start + self._tokens) < row.end:
                waiting.appendleft(row._replace(start=cut))
                row = row._replace(end=cut)
            self.taken.append(row)
            self._tokens -= row.end - row.start
