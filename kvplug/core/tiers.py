"""The two roles of a tier."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

Location: TypeAlias = bytes
"""Where a chunk lies in a direct tier. Only that tier reads it. No two live locations are equal."""

Buffers: TypeAlias = Sequence[memoryview]
"""One value, in pieces. They are valid until the call returns."""


class BlockCopy(Protocol):
    """A copy of some chunks of one group, of which the engine's side is settled."""

    def run(self, memory: Any, chunks: Sequence[Sequence[tuple[int, int]]]) -> None:
        """Copy to or from a `kvplug.HostMemory`, in which each chunk has the given (offset, length) extents."""


class Mover(ABC):
    """The half of a direct tier that lives in an engine's worker and moves the bytes."""

    @abstractmethod
    def prepare(self, device: str) -> None:
        """KV on this torch device will be copied. Begin any slow set-up, and do not wait for it."""

    @abstractmethod
    def move(self, copy: BlockCopy, locations: Sequence[Location]) -> None:
        """Block until the copy is over, and raise if it failed. Called from several threads at once."""


class DirectTier(ABC):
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
    def details(self) -> dict[str, int]:
        """Figures of its own, for the status."""

    @abstractmethod
    def close(self) -> None:
        """No copy is running, and none will follow."""


class BackingTier(ABC):
    """A tier that the service writes and reads, through the pool.

    Methods block, run on several threads at once, and may raise. It keeps to its own size limit and may forget
    anything.
    """

    @abstractmethod
    def contains(self, keys: Sequence[bytes]) -> list[bool]: ...

    @abstractmethod
    def read(self, keys: Sequence[bytes], into: Sequence[Buffers]) -> list[int | None]:
        """For each key, the number of bytes read, or None if it is absent."""

    @abstractmethod
    def write(self, keys: Sequence[bytes], values: Sequence[Buffers]) -> list[bool]:
        """Each write is all or nothing, and replaces what was there."""

    @abstractmethod
    def delete(self, keys: Sequence[bytes]) -> None: ...

    @abstractmethod
    def clear(self, prefix: bytes) -> None:
        """Delete every key that begins with `prefix`."""


class Codec(ABC):
    """A lossless encoding of chunks for backing tiers. Methods run on several threads at once."""

    @abstractmethod
    def encode(self, chunk: Buffers, dtype: str) -> Buffers: ...

    @abstractmethod
    def decode(self, encoded: Buffers, into: Buffers) -> None:
        """Fill `into` exactly, or raise. Whatever decoding needs must be in `encoded`."""
