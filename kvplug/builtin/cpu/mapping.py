"""One process's mapping of the pool, made ready in the background."""

import atexit
import logging
import mmap
import threading
from collections.abc import Callable

import kvplug

log = logging.getLogger("kvplug")

_FAULT_IN_BYTES = 8 * 1024**2
_PIECE_BYTES = 32 * 1024**2
# Pinning holds a driver lock that the engine's launches need; the pause lets them through.
_PINNING_PAUSE_SECONDS = 0.002


class PoolMapping:
    """Usable at once. Copies to parts that are not yet faulted in or pinned are only slower."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.memory = kvplug.HostMemory(mmap.mmap(descriptor, size), _PIECE_BYTES)
        self.faulted_bytes = 0
        self.pinned_bytes = 0
        self._stopping = threading.Event()
        self._threads: dict[str, threading.Thread] = {}
        self._lock = threading.Lock()
        self._in_background("faulting in", self._fault_in)

    def pin(self, device: int) -> None:
        """Once pinned, memory is pinned for every GPU, so only the first call counts."""
        self._in_background("pinning", lambda: self._pin(device))

    def close(self) -> None:
        """No copy may be running."""
        self._stop()
        self.memory.unpin()
        # The last reference unmaps it.
        del self.memory

    def _fault_in(self) -> None:
        # From the front, which is where the allocator begins.
        while self.faulted_bytes < self.memory.size and not self._stopping.is_set():
            length = min(_FAULT_IN_BYTES, self.memory.size - self.faulted_bytes)
            self.memory.fault_in(self.faulted_bytes, length)
            self.faulted_bytes += length

    def _pin(self, device: int) -> None:
        while self.pinned_bytes < self.memory.size and not self._stopping.wait(_PINNING_PAUSE_SECONDS):
            # Faulting in first keeps that work out from under the driver's lock.
            ahead = self.faulted_bytes - self.pinned_bytes
            if ahead >= _PIECE_BYTES or not self._threads["faulting in"].is_alive():
                self.memory.pin_next_piece(device)
                self.pinned_bytes = self.memory.pinned_bytes

    def _in_background(self, task: str, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except RuntimeError as error:
                log.warning("%s the pool stopped, so some copies will be slower: %s", task, error)
            finally:
                atexit.unregister(stop)

        def stop() -> None:
            self._stop()

        with self._lock:
            if task not in self._threads and not self._stopping.is_set():
                # A daemon thread that is inside the extension when Python shuts down would abort the process.
                atexit.register(stop)
                self._threads[task] = threading.Thread(target=run, name=f"kvplug {task}", daemon=True)
                self._threads[task].start()

    def _stop(self) -> None:
        with self._lock:
            self._stopping.set()
        for thread in self._threads.values():
            thread.join()
