"""Pins a worker's mapping of the pool for its GPU, in the background and without harm to the engine."""

import logging
import threading
import time
from collections.abc import Callable

import kvplug
from kvplug import _native
from kvplug.builtin.cpu.mapping import PIECE_BYTES, PoolMapping

log = logging.getLogger("kvplug")

# Pinning holds a driver lock that kernel launches need. All workers together hold it for this share of the time.
_LOCKED_SHARE = 1 / 3
# One slow call, as behind a long kernel, says little about the next, so the pause after it is limited.
_LONGEST_PAUSE_SECONDS = 1.0
# A dead server's pool takes its memory until the last worker has unpinned it, and the next server needs that memory.
_MAX_PACED_UNPINNING_SECONDS = 30.0
_POLL_SECONDS = 0.02
_REPORT_SECONDS = 0.5
_RETRY_SECONDS = 10.0


class Pinner:
    """Pins the pool piece by piece. Until a piece is pinned, the copier passes its bytes through a pinned buffer."""

    def __init__(self, mapping: PoolMapping, device: int, context: kvplug.PinningContext) -> None:
        self._mapping, self._device, self._context = mapping, device, context
        self._state: kvplug.PinningState = "pinning"
        self._warned_of: set[kvplug.PinningState] = set()
        self._next_report = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvplug pinning", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stops, and unpins. No copy may be running."""
        self._stopping.set()
        self._thread.join()
        memory, hurry_at = self._mapping.memory, time.monotonic() + _MAX_PACED_UNPINNING_SECONDS
        while memory.pinned_bytes:
            pause = _paced(memory.unpin_last_piece, self._context.count_workers())
            if self._context.is_serving() and time.monotonic() < hurry_at:
                time.sleep(pause)

    def _run(self) -> None:
        memory, pause = self._mapping.memory, 0.0
        while memory.pinned_bytes < memory.size and not self._stopping.wait(pause):
            self._report(self._state)
            try:
                pause = self._pin_next_piece()
            except RuntimeError as error:
                pause = self._retry_later("failed", str(error))
        if memory.pinned_bytes == memory.size:
            self._report("pinned")

    def _pin_next_piece(self) -> float:
        """Returns how many seconds to wait before the next piece."""
        mapping, memory, floor = self._mapping, self._mapping.memory, self._context.min_free_gpu_bytes
        # Faulting in first keeps that work out from under the driver's lock.
        if mapping.faulted_bytes < min(memory.pinned_bytes + PIECE_BYTES, memory.size) and not mapping.has_failed:
            return _POLL_SECONDS
        # The GPU's page tables for the pool lie in its own memory, of which the engine has left little.
        if (free := _native.free_gpu_memory(self._device)) < floor:
            return self._retry_later(
                "low_gpu_memory",
                f"the GPU has {kvplug.format_size(free)} free, and copy.min_free_gpu_memory is "
                f"{kvplug.format_size(floor)}. Leave it more, as with vLLM's --gpu-memory-utilization",
            )
        pause = _paced(lambda: memory.pin_next_piece(self._device), self._context.count_workers("pinning"))
        self._report("pinning")
        return pause

    def _retry_later(self, state: kvplug.PinningState, reason: str) -> float:
        if state not in self._warned_of:
            self._warned_of.add(state)
            memory = self._mapping.memory
            log.warning(
                "pinning the pool stopped at %s of %s on cuda:%d, and is tried again every %g s. "
                "Meanwhile, copies of the rest are slower. The cause: %s",
                *map(kvplug.format_size, (memory.pinned_bytes, memory.size)),
                self._device,
                _RETRY_SECONDS,
                reason,
            )
        self._report(state)
        return _RETRY_SECONDS

    def _report(self, state: kvplug.PinningState) -> None:
        if state != self._state or time.monotonic() >= self._next_report:
            self._state, self._next_report = state, time.monotonic() + _REPORT_SECONDS
            self._context.report(f"cuda:{self._device}", self._mapping.memory.pinned_bytes, state)


def _paced(call: Callable[[], None], workers: int) -> float:
    """Makes a call that takes the driver's lock, and returns the pause that must follow it."""
    began = time.monotonic()
    call()
    return min((time.monotonic() - began) * (workers / _LOCKED_SHARE - 1), _LONGEST_PAUSE_SECONDS)
