"""Staging buffers, kept from one chunk to the next: making, pinning and registering one is slow."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvplug.client.copiers import Copier
from kvplug.client.copiers.staging import Buffer

_RETRY_SECONDS = 60


class StagingBuffers:
    def __init__(self, before_freeing: Callable[[Buffer], None]) -> None:
        self._before_freeing = before_freeing
        self._idle: dict[tuple[Copier, bool], list[Buffer]] = defaultdict(list)
        self._lock = threading.Lock()
        self._try_again_at = time.monotonic() + _RETRY_SECONDS

    @contextmanager
    def lent(self, copier: Copier, size: int, on_device: bool) -> Iterator[Buffer]:
        with self._lock:
            idle = self._idle[copier, on_device]
            buffer = idle.pop() if idle else None
        if buffer and (buffer.size < size or (on_device and buffer.view is not None and self._may_try_again())):
            self._free(buffer)
            buffer = None
        buffer = buffer or copier.buffer(size, on_device=on_device)
        try:
            buffer.make_current()
            yield buffer
        finally:
            with self._lock:
                idle.append(buffer)

    def _may_try_again(self) -> bool:
        """Whether it is time to try again for device memory, after a buffer had to be made on the host."""
        if is_due := time.monotonic() >= self._try_again_at:
            self._try_again_at = time.monotonic() + _RETRY_SECONDS
        return is_due

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, defaultdict(list)
        for buffer in (buffer for buffers in idle.values() for buffer in buffers):
            self._free(buffer)

    def _free(self, buffer: Buffer) -> None:
        buffer.make_current()
        self._before_freeing(buffer)
        buffer.free()
