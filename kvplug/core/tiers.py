"""The contracts of tiers and codecs.

A `PoolTier` is the memory that workers copy KV to and from. A `BackingTier` is a slower store behind the pool.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Protocol, TypeAlias

import msgspec
from msgspec import Meta

from kvplug.core.status import PinningState

Location: TypeAlias = bytes
"""Where a chunk lies in the pool. Only the `PoolTier` interprets it. No two allocated locations are equal."""

Buffers: TypeAlias = Sequence[memoryview]
"""One value, in pieces. The pieces are valid only until the call ends: their memory is then reused."""


class BlockCopy(Protocol):
    """A prepared copy of some chunks of one group.

    The engine's blocks are known, and a `Mover` adds the pool's side.
    """

    def run(self, memory: Any, chunks: Sequence[Sequence[tuple[int, int]]]) -> None:
        """Copy to or from a `kvplug.HostMemory`, in which each chunk has the given (offset, length) extents."""


class PinningContext(Protocol):
    """What a `Mover` needs from its worker to page-lock memory without harming the engine.

    No method blocks or raises.
    """

    @property
    def min_free_gpu_bytes(self) -> int:
        """Pinning takes GPU memory, and should stop when less than this is free."""

    def report(self, device: str, pinned_bytes: int, state: PinningState) -> None:
        """Shows this worker's progress in `status` and the metrics."""

    def count_workers(self, state: PinningState | None = None) -> int:
        """How many GPU workers use the pool, or how many of them are in `state`, as of the last report. At least 1.

        They all share the driver's lock, so each should pin more slowly when there are more.
        """

    def is_serving(self) -> bool:
        """False once the cache is closing. The close waits for the unpinning, which should then make no pauses."""


class Mover(ABC):
    """The worker's side of a `PoolTier`. It lives in an engine's process, and copies the bytes."""

    @abstractmethod
    def prepare(self, device: str) -> None:
        """Called when KV on this torch device is registered.

        Start any slow set-up, and return without waiting for it.
        """

    def pin(self, device: int, context: PinningContext) -> None:  # noqa: B027
        """Optional. Called after `prepare` for a CUDA device. Begin pinning, and do not wait for it."""

    @abstractmethod
    def move(self, copy: BlockCopy, locations: Sequence[Location]) -> None:
        """Run `copy` on the chunks at `locations`. Block until it has ended, and raise if it failed.

        Several threads may call this at once.
        """

    def close(self) -> None:  # noqa: B027
        """Called once, when no copy is running and none will follow."""


class PoolTier(ABC):
    """The first tier: memory that workers copy to and from, and in which it allocates a location for each chunk.

    The service calls it from one thread at a time. No method may block.
    """

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The pool's size in bytes."""

    @abstractmethod
    def footprint(self, size: int) -> int:
        """How many bytes of the capacity a chunk of `size` bytes takes, with its padding."""

    @abstractmethod
    def allocate(self, footprint: int) -> Location:
        """Allocate `footprint` bytes. This must succeed whenever that many are free, however fragmented they are."""

    @abstractmethod
    def footprint_of(self, location: Location) -> int:
        """The footprint with which this location was allocated."""

    @abstractmethod
    def free(self, location: Location) -> None: ...

    @abstractmethod
    def mover(self) -> Mover:
        """A `Mover` for workers in this same process."""

    @abstractmethod
    def share(self) -> list[int]:
        """The file descriptors from which the provider's `attach` makes a `Mover` in another process."""

    @abstractmethod
    def buffers(self, location: Location, size: int) -> Buffers:
        """Views of a chunk's `size` bytes, which backing tiers write from and read into. Any thread may call this."""

    @abstractmethod
    def memory(self) -> memoryview:
        """The whole pool. Every view from `buffers` lies within it."""

    def memory_descriptor(self) -> int | None:
        """Optional. The descriptor of the file that `memory` maps from its first byte. It stays open until `close`."""
        return None

    @abstractmethod
    def details(self) -> dict[str, int]:
        """The tier's own figures, which appear in `TierStatus.details`."""

    @abstractmethod
    def close(self) -> None:
        """Called once, when no copy is running and none will follow."""


class Usage(msgspec.Struct, frozen=True, kw_only=True):
    """How full a backing tier is, as far as it knows."""

    capacity_bytes: int | None = None
    used_bytes: int | None = None
    chunks: int | None = None
    largest_tenants: dict[str, int] = {}
    """By label, the bytes of the ten largest tenants. Chunks without a tenant count under the empty label."""


class BackingLimits(msgspec.Struct, frozen=True, kw_only=True):
    """The config's `backing` table, which applies to each backing tier."""

    threads: Annotated[int, Meta(ge=1, le=256)] = 4
    call_seconds: Annotated[float, Meta(gt=0, le=3600)] = 5.0
    write_queue: Annotated[int, Meta(ge=1)] = 65536
    find_unlabelled: bool = True


class BackingTier(ABC):
    """A key-value store behind the pool. The service writes the pool's chunks to it, and reads them back into the pool.

    Methods may block and may raise, and run on several threads at once. The tier enforces its own size limit, and may
    drop any value at any time. It need not check values: the service verifies what it reads.

    No byte may move into or out of a call's buffers after the call has ended, even if it failed or timed out. The
    service then gives those pages to another chunk, and does not verify the pool again. If a transfer cannot be
    cancelled, block until it is over. The service stops waiting at its deadline, but keeps the pages until the call
    ends.
    """

    default_codec: str = "lz4"
    """The codec to use if the config names none."""

    @abstractmethod
    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """For each key, whether the tier has it."""

    @abstractmethod
    def read(self, keys: Sequence[bytes], into: Sequence[Buffers]) -> list[int | None]:
        """Read each key's value into its buffers, and return the number of bytes read, or None if the key is absent.

        A value that is longer than its buffers is cut off.
        """

    @abstractmethod
    def write(self, keys: Sequence[bytes], values: Sequence[Buffers]) -> list[bool]:
        """Store each value under its key, and return for each key whether that worked.

        A write stores the whole value or nothing, and replaces any earlier value. While it runs, the key may be absent.
        """

    @abstractmethod
    def delete(self, keys: Sequence[bytes]) -> None:
        """Delete these keys. A key that is absent is no error."""

    @abstractmethod
    def clear(self, prefix: bytes) -> int | None:
        """Delete every key that begins with `prefix`. Return how many there were, or None if that is not known."""

    def clear_tenant(self, prefix: bytes, tenant: str) -> int | None:
        """Optional. Delete every key that begins with `prefix` and whose `kvplug.tenant_of` is `tenant`.

        An empty `tenant` means the keys that have no label. Also delete the remains of half-written or half-evicted
        values. Return how many keys there were, or None if that is not known.

        If a tier has this method, a tenant's keys have 72 bytes: the usual 56, and then the 16 of the tenant's label.
        """
        raise NotImplementedError

    def set_tenant_share(self, share: float | None) -> None:  # noqa: B027
        """Optional. From now on, evict first from the tenants that hold more than this share of the tier's size.

        Chunks without a tenant count as one tenant's. A share of None, which is the initial state, turns this off. The
        method must not block.
        """

    def touch(self, keys: Sequence[bytes]) -> None:  # noqa: B027
        """Optional. Mark these chunks of one prompt, head first, as used: they were just hit or stored.

        Some of the keys may be written only later, or never.
        """

    def keys(self) -> Iterable[bytes]:
        """Optional, for `kvplug verify`, `kvplug ls`, expiry and erasure. Yield every key that the tier has.

        One thread iterates over the result, perhaps for minutes, and deletes some keys meanwhile. Other calls go on
        too.
        """
        raise NotImplementedError

    def usage(self) -> Usage:
        """Optional. How full the tier is. The service asks about once a second, so this must be cheap."""
        return Usage()

    def evicted(self) -> Sequence[bytes]:
        """Optional, for events and metrics. The keys evicted since the last call. It is called about once a second."""
        return ()

    def check_settings(self) -> Sequence[tuple[str, str]]:
        """Optional, for `kvplug doctor`. A (problem, remedy) pair for each setting of the store that will cost hits."""
        return ()

    def register_memory(self, pool: memoryview) -> None:  # noqa: B027
        """Optional, for RDMA.

        Called once at the start. All buffers lie in `pool`, except headers and encoded chunks.
        """

    def share_pool(self, pool: memoryview, descriptor: int) -> None:  # noqa: B027
        """Optional, for a tier whose bytes another process moves. That process can map `descriptor` to reach `pool`.

        Called once, after `register_memory`, if the pool is a file. The descriptor is valid until `close`. Do not close
        it.
        """

    def close(self) -> None:  # noqa: B027
        """Optional. Drop every view of the pool, so that its memory is freed. Calls that hang may still be running."""


def implements(tier: BackingTier, method: str) -> bool:
    """Whether a tier overrides this optional method. A virtual subclass, made with `register`, may lack it entirely."""
    default = getattr(BackingTier, method)
    return getattr(type(tier), method, default) is not default


class Staging(Protocol):
    """A worker's buffer for one chunk. It begins on a page boundary."""

    @property
    def address(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def view(self) -> memoryview | None:
        """The buffer in host memory. None if it is on a GPU, which is then the calling thread's current device."""


class WorkerReadTier(BackingTier):
    """A backing tier that workers read directly, without the pool. If it is the first tier, they also write it.

    Each worker makes its own instance, with the provider's `in_worker`. The client supplies threads, deadlines, buffers
    and checksums. A value is the header and then the payload, as for `read` and `write`.
    """

    @abstractmethod
    def prepare(self, device: str) -> None:
        """Called when KV on this torch device is registered. Raise ConfigError if a setting cannot be met there."""

    @abstractmethod
    def takes_device_memory(self) -> bool:
        """Whether the tier wants its next buffers on the GPU. It must also accept buffers in host memory."""

    @abstractmethod
    def read_staged(self, key: bytes, header: memoryview, payload: Staging, size: int) -> int | None:
        """Read the header, and at most `size` bytes of payload. Return the total read, or None if the key is absent."""

    @abstractmethod
    def write_staged(self, key: bytes, header: memoryview, payload: Staging, size: int) -> bool:
        """Write the header and `size` bytes of payload as the key's value. Return whether that worked."""

    @abstractmethod
    def describe(self) -> str:
        """A phrase for `kvplug status` that says which I/O path the tier uses, and why."""

    def is_ready(self) -> bool:
        """Optional. False while the tier is still trying out a faster I/O path, and uses a slower one meanwhile."""
        return True

    def on_hang(self) -> None:
        """Optional. Called when a call has passed its deadline. The client abandons that call, and its buffer."""

    def forget(self, staging: Staging) -> None:
        """Optional. Called before this buffer is freed."""


class WorkerIOReport(msgspec.Struct, array_like=True):
    """What a worker did with a `WorkerReadTier`."""

    io_path: str
    read: int = 0
    dropped: int = 0
    hung: bool = False
    moved_bytes: int = 0
    seconds: float = 0
    written: list[bytes] = []
    damaged: list[bytes] = []
    vanished: list[bytes] = []
    used: list[bytes] = []
    """The keys to mark as used, head first."""
    tenant: str = ""
    expired: list[bytes] = []


# The names of the first release.
DirectTier = PoolTier
DirectBackingTier = WorkerReadTier


class Codec(ABC):
    """A lossless encoding of chunks for backing tiers. Methods run on several threads at once."""

    @abstractmethod
    def encode(self, chunk: Buffers, dtype: str, into: memoryview) -> int | None:
        """Encode `chunk` into the start of `into`, which is as long as the chunk, and return the encoded length.

        Return None to have the chunk stored without encoding.
        """

    @abstractmethod
    def decode(self, encoded: memoryview, into: Buffers) -> None:
        """Fill all of `into` with the decoded chunk, or raise. `encoded` must hold all that decoding needs."""
