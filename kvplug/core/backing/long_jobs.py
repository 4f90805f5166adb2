"""Runs a job that has no deadline, such as an erasure, for as long as it makes progress."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvplug.core.errors import ClosedError, KVPlugError, UnavailableError
from kvplug.core.faults import Faults

T = TypeVar("T")


async def run_long_job(what: str, work: Callable[[Callable[[float], None]], T], max_wait: float, faults: Faults) -> T:
    """Runs `work` on a new thread.

    It gets a `JobProgress.progress`, and must call it at least every `max_wait` seconds.

    Any failure raises UnavailableError. If the job times out or is cancelled, `work` stops when it next reports
    progress.
    """
    outcome: Future[T | UnavailableError] = Future()
    outcome.set_running_or_notify_cancel()
    deadline, is_abandoned = time.monotonic() + max_wait, False

    def progress(extra_seconds: float) -> None:
        nonlocal deadline
        if is_abandoned:
            raise ClosedError("the job was given up")
        deadline = time.monotonic() + max_wait + extra_seconds

    def run() -> None:
        try:
            outcome.set_result(work(progress))
        except BaseException as error:  # noqa: BLE001 (a plugin's code)
            if not is_abandoned:
                faults.record(what, error)
            outcome.set_result(UnavailableError(str(error) if isinstance(error, KVPlugError) else repr(error)))

    threading.Thread(target=run, name=f"kvplug {what}", daemon=True).start()
    waited = asyncio.wrap_future(outcome)
    try:
        while not waited.done() and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait([waited], timeout=left)
        if not waited.done():
            faults.record(what, error := UnavailableError(f"no answer within {max_wait:g} s"))
            raise error
    finally:
        is_abandoned = True
        waited.cancel()
    if isinstance(result := outcome.result(), UnavailableError):
        raise result
    return result
