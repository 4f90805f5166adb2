"""The client's `PinningContext`."""

import os
from collections.abc import Callable
from concurrent.futures import Future

from kvplug.client.links.base import Link
from kvplug.config import CopyConfig
from kvplug.core import calls
from kvplug.core.errors import ProtocolError
from kvplug.core.status import PinningState, WorkerStatus


class PinningReporter:
    def __init__(self, link: Link, config: CopyConfig, is_serving: Callable[[], bool]) -> None:
        self.min_free_gpu_bytes: int = config.min_free_gpu_memory
        self.is_serving = is_serving
        self._link, self._server_takes_reports = link, True
        self._workers: list[WorkerStatus] = []

    def report(self, device: str, pinned_bytes: int, state: PinningState) -> None:
        worker = WorkerStatus(process=os.getpid(), device=device, pinned_bytes=pinned_bytes, state=state)
        if self._server_takes_reports:
            self._link.submit(calls.ReportPinning(worker)).add_done_callback(self._learn)

    def count_workers(self, state: PinningState | None = None) -> int:
        return sum(state in (None, worker.state) for worker in self._workers) or 1

    def _learn(self, answer: "Future[list[WorkerStatus]]") -> None:
        self._server_takes_reports = not isinstance(answer.exception(), ProtocolError)  # it is an older one
        if not answer.exception():
            self._workers = answer.result()
