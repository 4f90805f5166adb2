"""Several requests at once."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def in_parallel(
    width: int, work: Callable[..., Any], *arguments: Any, should_stop: Callable[[], bool] = lambda: False
) -> list[Any]:
    """Like `map`, on up to `width` threads.

    It raises only after all calls have ended, since they may be writing to the caller's buffers. Each thread ends when
    `should_stop` returns True, and work that was never begun gives None.

    An executor cannot do this: it refuses work while Python exits, which is when the last chunks are written.
    """
    left = deque(enumerate(zip(*arguments, strict=True)))
    results: list[Any] = [None] * len(left)
    errors: list[BaseException] = []

    def run() -> None:
        while not errors and not should_stop():
            try:
                position, its_arguments = left.popleft()
            except IndexError:
                return
            try:
                results[position] = work(*its_arguments)
            except BaseException as error:  # noqa: BLE001 (it is raised below)
                errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # no more threads can be had
        for _ in range(min(width, len(left)) - 1):
            (helper := threading.Thread(target=run, name="kvplug s3", daemon=True)).start()
            helpers.append(helper)
    run()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results
