"""One process's mapping of the pool, faulted in in the background."""

import logging
import os
import threading

import kvplug
from kvplug._native import allocate_huge_pages, map_aligned
from kvplug.memory import free_memory

log = logging.getLogger("kvplug")

PIECE_BYTES = 32 * 1024**2
"""How much one call to the driver page-locks. No copy crosses from one piece into the next."""

_STEP_BYTES = 8 * 1024**2
_MAX_THREADS = 8
# How far a client stays behind the server. The server's threads finish out of order, so its pages have gaps at the
# front.
_CLIENT_DISTANCE_BYTES = 2 * _MAX_THREADS * _STEP_BYTES
_CHECK_MEMORY_BYTES, _MAX_RESERVE_BYTES = 16 * _STEP_BYTES, 8 * 1024**3
_POLL_SECONDS = 0.02


class PoolMapping:
    """The mapping can be used at once. Copies to parts that are not yet faulted in are only slower.

    The descriptor must stay open until `close`.
    """

    def __init__(self, descriptor: int) -> None:
        self.memory = kvplug.HostMemory(map_aligned(descriptor, os.fstat(descriptor).st_size), PIECE_BYTES)
        self.faulted_bytes = 0
        """How many bytes are faulted in, counted from the front, where the allocator begins."""
        self.has_failed = False
        self._descriptor = descriptor
        self._steps = iter(range(0, self.memory.size, _STEP_BYTES))
        self._finished_early: set[int] = set()
        self._tries_huge_pages = True
        self._last_allocated = 0
        self._has_warned = False
        self._checking_memory = threading.Lock()
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def fault_in(self, *, allocate: bool, threads: int | None = None) -> None:
        """Starts the threads that fault the pool in. Later calls do nothing.

        The process that touches a page first is charged for its memory. So only the server may `allocate`, and a client
        touches only pages that the server has allocated.
        """
        count = threads or (min(len(os.sched_getaffinity(0)), _MAX_THREADS) if allocate else 1)
        with self._lock:
            for _ in range(0 if self._threads or self._stopping.is_set() else count):
                thread = threading.Thread(target=self._run, args=[allocate], name="kvplug faulting in", daemon=True)
                thread.start()
                self._threads.append(thread)

    def close(self) -> None:
        """No copy may be running, and nothing may be pinned."""
        with self._lock:
            self._stopping.set()
        for thread in self._threads:
            thread.join()
        # The last reference unmaps it.
        del self.memory

    def _run(self, allocate: bool) -> None:
        try:
            for offset in self._steps:
                length = min(_STEP_BYTES, self.memory.size - offset)
                if allocate:
                    self._wait_for_free_memory(offset)
                else:
                    self._wait_for_the_server(offset + length)
                if self._stopping.is_set() or self.has_failed:
                    return
                # Huge pages speed up pinning and direct I/O. Once there are none, each try makes the kernel search.
                if allocate and self._tries_huge_pages and not allocate_huge_pages(self.memory, offset, length):
                    self._tries_huge_pages = False
                self.memory.fault_in(offset, length)
                self._count(offset)
        except RuntimeError as error:
            self.has_failed = True
            log.warning("faulting in the pool stopped, so some copies will be slower: %s", error)

    def _wait_for_free_memory(self, offset: int) -> None:
        """Waits while memory is short.

        Workers may still map a dead server's pool, and running out would kill an engine.
        """
        reserve = min(self.memory.size // 20, _MAX_RESERVE_BYTES)
        with self._checking_memory:  # which holds back the other threads too
            while offset % _CHECK_MEMORY_BYTES == 0 and (free := free_memory()) < reserve:
                if not self._has_warned:
                    self._has_warned = True
                    log.warning("faulting in the pool waits, since only %s of memory is free", kvplug.format_size(free))
                if self._stopping.wait(10 * _POLL_SECONDS):
                    return

    def _wait_for_the_server(self, end: int) -> None:
        needed = min(end + _CLIENT_DISTANCE_BYTES, self.memory.size)
        while (allocated := os.fstat(self._descriptor).st_blocks * 512) < needed:
            # Without `prefault`, or once the server has stopped, there is no need to keep a distance.
            if end <= allocated == self._last_allocated or self._stopping.wait(_POLL_SECONDS):
                return
            self._last_allocated = allocated

    def _count(self, offset: int) -> None:
        with self._lock:
            self._finished_early.add(offset)
            while self.faulted_bytes in self._finished_early:
                self._finished_early.remove(self.faulted_bytes)
                self.faulted_bytes = min(self.faulted_bytes + _STEP_BYTES, self.memory.size)
