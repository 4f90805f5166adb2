"""Deletes one tier's chunks when they expire. Readers check a chunk's age themselves, so deleting may be late."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from kvplug.core.backing.inventory import HEADERS_IN_A_READ, pages
from kvplug.core.backing.sealed import SealedTier
from kvplug.core.envelope import Header, UnknownFormatError, has_expired
from kvplug.core.faults import Faults
from kvplug.core.keys import KEY_BYTES
from kvplug.core.tiers import implements

log = logging.getLogger("kvplug")

_TICK_SECONDS = 0.25
_SWEEPS_IN_A_LIFETIME, _MIN_SWEEP_GAP_SECONDS = 4, 1.0
_RETRY_SECONDS = 2.0
# About two million chunks.
_MAX_REMEMBERED_BYTES = 128 * 1024**2


class Sweeper:
    """A sweep reads every chunk's header, and remembers those that will expire before the next sweep.

    The sweeper also remembers this service's own writes. If a tier cannot list its chunks, those are the only ones that
    it knows.
    """

    def __init__(
        self, name: str, sealed: SealedTier, faults: Faults, on_expired: Callable[[list[bytes]], None]
    ) -> None:
        assert sealed.max_age_seconds
        self._sealed, self._on_expired = sealed, on_expired
        self._contained = faults.contained(f"deleting expired chunks of tier {name!r}")
        self._max_age = sealed.max_age_seconds
        self._gap = max(self._max_age / _SWEEPS_IN_A_LIFETIME, _MIN_SWEEP_GAP_SECONDS)
        self._slot_seconds = min(max(self._max_age / 1000, _TICK_SECONDS), 600)
        # A length byte and then the name, for each name; a list would take twice the memory.
        self._names_by_slot: dict[int, bytearray] = {}
        self._remembered_bytes = 0
        self._added: deque[tuple[bytes, float]] = deque()
        self._can_list = implements(sealed.tier, "keys")
        self._sweep_at = 0.0 if self._can_list else math.inf
        self._closed = threading.Event()
        if not self._can_list:
            log.warning(
                "tier %r cannot list its chunks, so of those that expire it deletes only what this process wrote, or "
                "what a request asks for; none is served",
                name,
            )
        self._thread = threading.Thread(target=self._run, name=f"kvplug expiring {name}", daemon=True)
        self._thread.start()

    def add(self, names_and_times: Iterable[tuple[bytes, float]]) -> None:
        """Remembers chunks, each given as its name and the time when it was stored. Any thread may call this."""
        self._added.extend(names_and_times)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_TICK_SECONDS)

    def _run(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            pause = _RETRY_SECONDS
            with self._contained:
                self._delete_due()
                if time.monotonic() >= self._sweep_at:
                    self._sweep()
                pause = _TICK_SECONDS
        self._names_by_slot.clear()  # a server may never collect a tier that a reload has replaced

    def _sweep(self) -> None:
        began = rested_at = checked_at = time.monotonic()
        for page in pages(self._sealed.tier.keys(), HEADERS_IN_A_READ):
            self._try_to_delete_expired(page)
            if time.monotonic() > checked_at + _TICK_SECONDS:
                self._delete_due()
                checked_at = time.monotonic()
            # Resting half of the time leaves the tier and the GIL to requests.
            if self._closed.wait(min(time.monotonic() - rested_at, _TICK_SECONDS)):
                return
            rested_at = time.monotonic()
        self._sweep_at = max(began + self._gap, time.monotonic() + _MIN_SWEEP_GAP_SECONDS)

    def _delete_due(self) -> None:
        while self._added:
            self._remember(*self._added.popleft())
        now = time.time() // self._slot_seconds
        for slot in sorted(slot for slot in self._names_by_slot if slot <= now):
            for page in pages(dict.fromkeys(_unpacked(self._names_by_slot[slot])), HEADERS_IN_A_READ):
                if self._closed.is_set():
                    return
                self._try_to_delete_expired(page)
            self._remembered_bytes -= len(self._names_by_slot.pop(slot))

    def _try_to_delete_expired(self, names: list[bytes]) -> None:
        """If the tier fails, these names are retried soon, and the sweep goes on with the others."""
        with self._contained:
            return self._delete_expired(names)
        for name in names:
            self._remember(name, time.time() + _RETRY_SECONDS - self._max_age)
        self._closed.wait(_TICK_SECONDS)

    def _delete_expired(self, names: list[bytes]) -> None:
        """Reads the headers again before it deletes, since a chunk may have been stored again meanwhile."""
        expired = []
        for name, found in zip(names, self._sealed.read_headers(names), strict=True):
            stored_at = found.origin.stored_at if isinstance(found, Header) else 0
            if not has_expired(stored_at, self._max_age):
                self._remember(name, stored_at)
            elif not (found is None or isinstance(found, UnknownFormatError)):
                expired.append(name)
        if expired and not self._closed.is_set():
            self._sealed.tier.delete(expired)
            self._on_expired([name[:KEY_BYTES] for name in expired])

    def _remember(self, name: bytes, stored_at: float) -> None:
        now = time.time()
        seconds_left = stored_at + self._max_age - now
        if (
            seconds_left <= max(1.5 * self._gap, 2 * _RETRY_SECONDS) or not self._can_list
        ) and self._remembered_bytes < _MAX_REMEMBERED_BYTES:
            slot = int((now + max(seconds_left, 0)) // self._slot_seconds) + 1
            self._names_by_slot.setdefault(slot, bytearray()).extend(bytes([len(name)]) + name)
            self._remembered_bytes += 1 + len(name)


def _unpacked(names: bytearray) -> Iterator[bytes]:
    at = 0
    while at < len(names):
        yield bytes(names[at + 1 : (at := at + 1 + names[at])])
