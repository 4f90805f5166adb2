"""The two roles of a tier."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Protocol, TypeAlias

import msgspec
from msgspec import Meta

from kvplug.core.status import PinningState

Location: TypeAlias = bytes
"""Where a chunk lies in the pool. Only that tier reads it. No two live locations are equal."""

Buffers: TypeAlias = Sequence[memoryview]
"""One value, in pieces. They are valid until the call returns or raises, and then get a new owner."""


class BlockCopy(Protocol):
    """A copy of some chunks of one group, of which the engine's side is settled."""

    def run(self, memory: Any, chunks: Sequence[Sequence[tuple[int, int]]]) -> None:
        """Copy to or from a `kvplug.HostMemory`, in which each chunk has the given (offset, length) extents."""


class PinningContext(Protocol):
    """What a `Mover` needs of its worker to pin memory without harming the engine. No method blocks or raises."""

    @property
    def min_free_gpu_bytes(self) -> int:
        """Pinning takes GPU memory, and should stop when less than this is free."""

    def report(self, device: str, pinned_bytes: int, state: PinningState) -> None:
        """Shows this worker's progress in `status` and the metrics."""

    def count_workers(self, state: PinningState | None = None) -> int:
        """The pool's GPU workers, or those in one state, as of the last report. They share the driver. At least 1."""

    def is_serving(self) -> bool:
        """False once the cache is closing: from then on somebody waits for the unpinning, so it should not pause."""


class Mover(ABC):
    """The half of the pool that lives in an engine's worker and moves the bytes."""

    @abstractmethod
    def prepare(self, device: str) -> None:
        """KV on this torch device will be copied. Begin any slow set-up, and do not wait for it."""

    def pin(self, device: int, context: PinningContext) -> None:  # noqa: B027
        """Optional. Called after `prepare` for a CUDA device. Begin pinning, and do not wait for it."""

    @abstractmethod
    def move(self, copy: BlockCopy, locations: Sequence[Location]) -> None:
        """Block until the copy is over, and raise if it failed. Called from several threads at once."""

    def close(self) -> None:  # noqa: B027
        """No copy is running, and none will follow."""


class PoolTier(ABC):
    """A tier that hands out locations. The service calls it from one thread at a time; nothing may block."""

    @property
    @abstractmethod
    def capacity(self) -> int: ...

    @abstractmethod
    def footprint(self, size: int) -> int:
        """The room that a chunk of `size` bytes takes."""

    @abstractmethod
    def allocate(self, footprint: int) -> Location:
        """Must succeed whenever the live locations leave that much of the capacity, in whatever pieces."""

    @abstractmethod
    def footprint_of(self, location: Location) -> int: ...

    @abstractmethod
    def free(self, location: Location) -> None: ...

    @abstractmethod
    def mover(self) -> Mover:
        """The worker's half, for this process."""

    @abstractmethod
    def share(self) -> list[int]:
        """File descriptors from which its provider's `attach` makes the worker's half in another process."""

    @abstractmethod
    def buffers(self, location: Location, size: int) -> Buffers:
        """A chunk's `size` bytes, for backing tiers to write out or read into. Any thread may call this."""

    @abstractmethod
    def memory(self) -> memoryview:
        """What all of `buffers` lie in."""

    def memory_descriptor(self) -> int | None:
        """Optional. The file that `memory` is a shared mapping of, from its first byte. It stays open until `close`."""
        return None

    @abstractmethod
    def details(self) -> dict[str, int]:
        """Figures of its own, for the status."""

    @abstractmethod
    def close(self) -> None:
        """No copy is running, and none will follow."""


class Usage(msgspec.Struct, frozen=True, kw_only=True):
    """How full a backing tier is, as far as it knows."""

    capacity_bytes: int | None = None
    used_bytes: int | None = None
    chunks: int | None = None
    largest_tenants: dict[str, int] = {}
    """The bytes of at most ten tenants, by label. The label of chunks that have no tenant is ""."""


class BackingLimits(msgspec.Struct, frozen=True, kw_only=True):
    """The config's `backing` table, which applies to each backing tier."""

    threads: Annotated[int, Meta(ge=1, le=256)] = 4
    call_seconds: Annotated[float, Meta(gt=0, le=3600)] = 5.0
    write_queue: Annotated[int, Meta(ge=1)] = 65536
    find_unlabelled: bool = True


class BackingTier(ABC):
    """A tier that the service writes and reads, through the pool.

    Methods block, run on several threads at once, and may raise. It keeps to its own size limit and may forget
    anything. It need check no value: the service verifies what it reads.

    No byte may move into or out of a call's buffers after the call has ended, even if it failed or timed out. The
    service then gives those pages to another chunk, and does not verify the pool again. If a transfer cannot be
    cancelled, block until it is over. The service waits only until its deadline, but keeps the pages for the call.
    """

    default_codec: str = "lz4"
    """For a config that names no `codec`."""

    @abstractmethod
    def contains(self, keys: Sequence[bytes]) -> list[bool]: ...

    @abstractmethod
    def read(self, keys: Sequence[bytes], into: Sequence[Buffers]) -> list[int | None]:
        """For each key, the number of bytes read, or None if it is absent. A longer value is cut off."""

    @abstractmethod
    def write(self, keys: Sequence[bytes], values: Sequence[Buffers]) -> list[bool]:
        """Each write is all or nothing, and replaces what was there. Meanwhile the key may be absent."""

    @abstractmethod
    def delete(self, keys: Sequence[bytes]) -> None: ...

    @abstractmethod
    def clear(self, prefix: bytes) -> int | None:
        """Delete every key that begins with `prefix`. It may return how many there were."""

    def clear_tenant(self, prefix: bytes, tenant: str) -> int | None:
        """Optional. Delete every key that begins with `prefix` and whose `kvplug.tenant_of` is `tenant`, even "".

        Delete also what is left of half-written or half-evicted values. It may return how many keys there were.
        A tier that has this method gets a tenant's chunks under longer keys: the usual 56 bytes, and 16 of its label.
        """
        raise NotImplementedError

    def set_tenant_share(self, share: float | None) -> None:  # noqa: B027
        """Optional. From now on, evict first from the tenants that hold more than this share of the tier's size.

        Chunks without a tenant count as one tenant's. None, as at the start, turns that off. It must not block.
        """

    def touch(self, keys: Sequence[bytes]) -> None:  # noqa: B027
        """Optional. These chunks of one prompt, head first, were hit or stored. It may get some later, or never."""

    def keys(self) -> Iterable[bytes]:
        """Optional, for `kvplug verify`, `kvplug ls`, expiry and erasure. Every key that it has.

        One thread goes through them, perhaps for minutes, and deletes some on its way. Other calls go on meanwhile.
        """
        raise NotImplementedError

    def usage(self) -> Usage:
        """Optional. Asked about once a second, so it must be cheap."""
        return Usage()

    def evicted(self) -> Sequence[bytes]:
        """Optional, for events and metrics. What it has evicted since the last call, which is about once a second."""
        return ()

    def check_settings(self) -> Sequence[tuple[str, str]]:
        """Optional, for `kvplug doctor`. Each setting of its store that will cost hits later, as (problem, remedy)."""
        return ()

    def register_memory(self, pool: memoryview) -> None:  # noqa: B027
        """Optional, for RDMA. Called once, at the start: `pool` holds all but headers and encoded chunks."""

    def share_pool(self, pool: memoryview, descriptor: int) -> None:  # noqa: B027
        """Optional, for a tier whose bytes another process moves. That process can map `descriptor` to see `pool`.

        Called once, after `register_memory`, if the pool is a file. The descriptor is lent until `close`.
        """

    def close(self) -> None:  # noqa: B027
        """Optional. Calls that hang may still be running. Drop any view of the pool, so that it is freed."""


def implements(tier: BackingTier, method: str) -> bool:
    """Whether a tier has an optional method of its own. One that is only registered with the class inherits none."""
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
        """None if it is on a GPU, which is then the calling thread's current device."""


class WorkerReadTier(BackingTier):
    """A backing tier that workers read themselves, past the pool. As the first tier, they write it too.

    Each worker makes one of its own, with its provider's `in_worker`. The client supplies threads, deadlines, buffers
    and checksums. A value is the header and then the payload, as for `read` and `write`.
    """

    @abstractmethod
    def prepare(self, device: str) -> None:
        """KV on this torch device will be copied. Raise ConfigError if a setting cannot be met there."""

    @abstractmethod
    def takes_device_memory(self) -> bool:
        """Whether the next calls should get buffers on the GPU. They may get host memory all the same."""

    @abstractmethod
    def read_staged(self, key: bytes, header: memoryview, payload: Staging, size: int) -> int | None:
        """Read at most `size` bytes of payload. Gives the bytes read in all, or None if the key is absent."""

    @abstractmethod
    def write_staged(self, key: bytes, header: memoryview, payload: Staging, size: int) -> bool: ...

    @abstractmethod
    def describe(self) -> str:
        """Which way the bytes take, and why."""

    def is_ready(self) -> bool:
        """Optional. False while it takes a slower way than it may later."""
        return True

    def on_hang(self) -> None:
        """Optional. A call is overdue, and has been left behind with its buffer."""

    def forget(self, staging: Staging) -> None:
        """Optional. This buffer is about to be freed."""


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
    """Head first."""
    tenant: str = ""
    expired: list[bytes] = []


# The names of the first release.
DirectTier = PoolTier
DirectBackingTier = WorkerReadTier


class Codec(ABC):
    """A lossless encoding of chunks for backing tiers. Methods run on several threads at once."""

    @abstractmethod
    def encode(self, chunk: Buffers, dtype: str, into: memoryview) -> int | None:
        """Fill the start of `into`, which is as long as the chunk, and say how much. None: store it as it is."""

    @abstractmethod
    def decode(self, encoded: memoryview, into: Buffers) -> None:
        """Fill `into` exactly, or raise. Whatever decoding needs must be in `encoded`."""
