"""How the service's handlers keep from holding up other clients.

A handler that may be long is a generator, which the service runs under the pool's lock. It yields one of three things:

- Nothing, after a slice of its work. The service may then release the lock and serve other calls, so whatever the
  handler has not pinned may be gone when it goes on.
- A future. The handler goes on when that is done, and other calls are served meanwhile.
- `AnswerNow`. The caller gets its answer, and the handler runs to its end without a pause.
"""

from collections.abc import Generator, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

SLICE_KEYS = 2048
"""How many keys a handler works on between two yields."""


class AnswerNow(NamedTuple):
    value: object


Steps: TypeAlias = Generator["AnswerNow | Future[Any] | None", None, T]


def slices(start: int, stop: int, keys_per_chunk: int = 1) -> Iterator[slice]:
    """Cuts the chunks [start, stop) into slices of about `SLICE_KEYS` keys."""
    size = max(SLICE_KEYS // keys_per_chunk, 1)
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def without_pauses(steps: Steps[T]) -> T:
    """Runs steps to their end, and returns their result. They must not yield a future."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
