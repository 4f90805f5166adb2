"""Moves chunks between a tier and the engine's blocks through staging buffers, and verifies them on the way."""

import mmap
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from kvplug.assembly import WorkerTierChoice, close_tier, decoders, set_tenant_share
from kvplug.client.connections.base import Connection
from kvplug.client.copiers import Copy
from kvplug.client.paths import Selection
from kvplug.client.worker_io.batch import AbandonedError, Batch
from kvplug.client.worker_io.buffers import StagingBuffers
from kvplug.config import Choice
from kvplug.core import calls
from kvplug.core.backing.names import Names
from kvplug.core.envelope import (
    HEADER_BYTES,
    NO_CODEC,
    DamagedError,
    ExpiredError,
    Header,
    Origin,
    UnknownFormatError,
    check_age,
    check_not_encrypted,
    checked_header,
    read_header,
    unseal,
    write_header,
)
from kvplug.core.errors import UnavailableError
from kvplug.core.faults import Faults, starting
from kvplug.core.threads import Threads
from kvplug.core.tiers import BackingLimits, WorkerIOReport, WorkerReadTier
from kvplug.plugins import Kind, Plugins

# Each stuck transfer keeps its threads and their buffers, so only this many are allowed.
_MAX_STUCK_TRANSFERS = 2


@dataclass(frozen=True)
class StagedChunk:
    key: bytes
    size: int
    copy: Copy


class TierAccess:
    def __init__(
        self, choice: WorkerTierChoice, limits: BackingLimits, plugins: Plugins, faults: Faults, connection: Connection
    ) -> None:
        self._name, self._connection = choice.name, connection
        own = Choice(choice.name, choice.options, place=f"tier {choice.name!r}")
        self._tier: WorkerReadTier = plugins.create(Kind.TIER, own, "in_worker")
        self._limits, self._faults, self._decoder = limits, faults, decoders(plugins)
        self._threads, self._buffers = (
            Threads(f"kvplug {choice.name}", max_idle=3 * limits.threads),
            StagingBuffers(self._tier.forget),
        )
        self._names, self._max_age = Names(self._tier, find_unlabelled=True), choice.max_age_seconds
        if choice.tenant_share:
            set_tenant_share(self._tier, choice.tenant_share)
        self._stuck: list[threading.Event] = []

    def prepare(self, device: str) -> None:
        with starting(f"preparing tier {self._name!r} for {device}"):
            self._tier.prepare(device)
            self._connection.start(calls.ReportWorkerIO(WorkerIOReport(self._tier.describe())))

    def is_ready(self) -> bool:
        return self._tier.is_ready()

    def load(self, chunks: Sequence[StagedChunk], tenant: str) -> set[bytes]:
        """Loads the chunks, and returns the keys of those that arrived."""
        arrived, report, began = set(), WorkerIOReport("", tenant=tenant), time.monotonic()

        def load(batch: Batch, chunk: StagedChunk) -> None:
            try:
                names = dict.fromkeys([*self._names.of([chunk.key], tenant), chunk.key])
                if any(self._load(batch, chunk, name, self._tier.takes_device_memory()) for name in names):
                    arrived.add(chunk.key)
                else:
                    report.vanished.append(chunk.key)
            except OSError:
                report.vanished.append(chunk.key)  # so that it is not promised again, and is rewritten
                raise
            except ExpiredError:
                report.expired.append(chunk.key)
            except DamagedError as error:
                self._faults.record(f"verifying a chunk of tier {self._name!r}", error)
                (report.vanished if isinstance(error, UnknownFormatError) else report.damaged).append(chunk.key)

        report.hung = not self._run("reading", load, chunks)
        report.read, report.seconds = len(arrived), time.monotonic() - began
        report.moved_bytes = sum(chunk.size for chunk in chunks if chunk.key in arrived)
        self._report(report)
        return set(arrived)

    def store(self, selection: Selection, chunks: Sequence[StagedChunk], used: list[bytes]) -> set[bytes]:
        """Stores the chunks, and returns the keys that the tier has now. `used` has all the prompt's keys, in order."""
        owner, tenant, asked_at = selection.owner, selection.tenant, selection.asked_at
        writing = self._connection.call(calls.BeginWorkerWrite(owner, [it.key for it in chunks], selection.context()))
        identity = selection.registration.identity
        origin = Origin(time.time(), tenant, identity.name, identity.revision)
        kept, distrusted, report = set(), set(writing.distrusted), WorkerIOReport("", used=used, tenant=tenant)
        busy, deadline = set(writing.busy), asked_at + self._limits.call_seconds

        def store(batch: Batch, chunk: StagedChunk) -> None:
            (name,) = self._names.of([chunk.key], tenant)
            if chunk.key not in distrusted and self._tier.contains([name])[0] and self._is_fresh(name, chunk.key):
                kept.add(chunk.key)
            # The engine keeps the blocks meanwhile, so a tier that cannot keep up loses writes.
            elif chunk.key not in busy and time.monotonic() < deadline and self._store(batch, chunk, name, origin):
                kept.add(chunk.key)
                report.written.append(chunk.key)

        with self._faults.contained(f"tending tier {self._name!r}"):
            self._tier.touch(self._names.of(used, tenant))
        report.hung = not self._run(
            "writing", store, chunks, partial(self._connection.start, calls.Release(owner, writing.ticket))
        )
        report.dropped = len({chunk.key for chunk in chunks} - kept - busy)
        written, report.seconds = set(report.written), time.monotonic() - asked_at
        report.moved_bytes = sum(chunk.size for chunk in chunks if chunk.key in written)
        self._report(report)
        return set(kept)

    def close(self) -> None:
        def free() -> None:
            with self._faults.contained(f"closing tier {self._name!r}"):
                self._buffers.close()
            freed.set()

        # Not on the caller's thread, whose current device would change, and which must not hang.
        freed = threading.Event()
        with suppress(RuntimeError):  # Python is shutting down
            self._threads.start(free)
            freed.wait(self._limits.call_seconds)
        self._threads.close()
        close_tier(self._name, self._tier, self._faults)

    def _run(
        self,
        doing: str,
        move: Callable[[Batch, StagedChunk], None],
        chunks: Sequence[StagedChunk],
        when_ended: Callable[[], object] = lambda: None,
    ) -> bool:
        """Calls `move` for each chunk. Returns False if the tier hangs."""
        source, ended, seconds = f"{doing} tier {self._name!r}", threading.Event(), self._limits.call_seconds

        def work(position: int) -> None:
            with self._faults.contained(source), suppress(AbandonedError):
                move(batch, chunks[position])

        def on_ended() -> None:
            ended.set()
            when_ended()

        batch, self._stuck = Batch(len(chunks), on_ended), [other for other in self._stuck if not other.is_set()]
        with self._faults.contained(source):
            if len(self._stuck) >= _MAX_STUCK_TRANSFERS:
                when_ended()
                raise UnavailableError("earlier calls still hang")
            if not batch.run(work, self._threads, max(min(self._limits.threads, len(chunks)), 1), seconds):
                self._stuck.append(ended)
                self._tier.on_hang()
                raise TimeoutError(f"no answer within {seconds} s")
            return True
        return False

    def _is_fresh(self, name: bytes, key: bytes) -> bool:
        """Whether a chunk that the tier has is within `max_age_seconds`."""
        if self._max_age is None:
            return True
        with suppress(DamagedError):
            (length,) = self._tier.read([name], [[header := _new_header()]])
            check_age(read_header(header, key, length or 0), self._max_age)
            return True
        return False

    def _load(self, batch: Batch, chunk: StagedChunk, name: bytes, on_device: bool) -> bool:
        header, copier = _new_header(), chunk.copy.copier
        with self._buffers.lent(copier, chunk.size, on_device) as buffer:
            if (length := self._tier.read_staged(name, header, buffer, chunk.size)) is None:
                return False
            found = checked_header(header, chunk.key, length, chunk.size)
            check_age(found, self._max_age)
            check_not_encrypted(found)
            if (view := buffer.view) is not None:
                unseal(found, [view[: chunk.size]], self._decoder, _scratch)
            elif found.codec != NO_CODEC:  # another tier wrote it, and only a CPU can decode it
                return self._load(batch, chunk, name, on_device=False)
            elif copier.checksum(buffer, chunk.size, to_host=False) != found.checksum:
                raise DamagedError("its payload is damaged")
            with batch.touching_blocks():
                chunk.copy.run(buffer.memory, [[(0, chunk.size)]])
        return True

    def _store(self, batch: Batch, chunk: StagedChunk, name: bytes, origin: Origin) -> bool:
        header, copier = _new_header(), chunk.copy.copier
        with self._buffers.lent(copier, chunk.size, self._tier.takes_device_memory()) as buffer:
            with batch.touching_blocks():
                chunk.copy.run(buffer.memory, [[(0, chunk.size)]])
                checksum = copier.checksum(buffer, chunk.size, to_host=True)
            write_header(header, chunk.key, Header(NO_CODEC, chunk.size, chunk.size, checksum, origin))
            return self._tier.write_staged(name, header, buffer, chunk.size)

    def _report(self, report: WorkerIOReport) -> None:
        """Reports to the service and waits for it, so that the next lookup does not promise a damaged chunk again."""
        with self._faults.contained(f"reporting on tier {self._name!r}"):
            report.io_path = self._tier.describe()
            self._connection.call(calls.ReportWorkerIO(report))


def _new_header() -> memoryview:
    return memoryview(mmap.mmap(-1, HEADER_BYTES))  # aligned, for direct I/O


def _scratch(size: int) -> memoryview:
    return memoryview(bytearray(size))
