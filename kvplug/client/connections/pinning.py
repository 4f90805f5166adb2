"""The client's `PinningContext`, which reports this worker's progress in pinning the pool and learns the others'."""

import os
from collections.abc import Callable

from kvplug.client.connections.base import Connection
from kvplug.config import CopyConfig
from kvplug.core import calls
from kvplug.core.errors import KVPlugError
from kvplug.core.status import PinningState, WorkerStatus


class PinningReporter:
    def __init__(self, connection: Connection, config: CopyConfig, is_serving: Callable[[], bool]) -> None:
        self.min_free_gpu_bytes: int = config.min_free_gpu_memory
        self.is_serving = is_serving
        self._connection = connection
        self._workers: list[WorkerStatus] = []

    def report(self, device: str, pinned_bytes: int, state: PinningState) -> None:
        worker = WorkerStatus(process=os.getpid(), device=device, pinned_bytes=pinned_bytes, state=state)
        self._connection.start(calls.ReportPinning(worker), self._learn)

    def count_workers(self, state: PinningState | None = None) -> int:
        return sum(state in (None, worker.state) for worker in self._workers) or 1

    def _learn(self, answer: list[WorkerStatus] | KVPlugError) -> None:
        if not isinstance(answer, KVPlugError):
            self._workers = answer
