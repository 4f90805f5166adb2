"""What the service tells observers."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import msgspec

from kvplug.core.status import Cause, Status


class ChunksStored(msgspec.Struct, frozen=True, tag=True):
    """These chunks became visible in a tier."""

    tier: str
    keys: list[bytes]


class ChunksRemoved(msgspec.Struct, frozen=True, tag=True):
    """These chunks were evicted, erased or deleted from a tier."""

    tier: str
    keys: list[bytes]


class ChunksCleared(msgspec.Struct, frozen=True, tag=True):
    """A tier was cleared of all keys that begin with `prefix`."""

    tier: str
    prefix: bytes


class LookedUp(msgspec.Struct, frozen=True, kw_only=True):
    """The hits and misses of one request. There is one event, however often the request was looked up."""

    model: str
    hit_tokens: dict[str, int]
    """By the name of the tier that had them."""
    missed_tokens: dict[Cause, int]
    seconds: float
    keys: list[bytes]
    """The keys of the prompt's whole chunks, for one group on one rank."""
    chunk_tokens: int
    tenant: str = ""
    """The `tenant_label` of the request's salt, or "" if it has none."""


class Transferred(msgspec.Struct, frozen=True):
    """One call to a backing tier, or one copy by a worker to or from the pool.

    A worker's copy is timed from its lease to its release. `bytes` is the size before encoding.
    """

    tier: str
    operation: Literal["read", "write"]
    bytes: int
    seconds: float


class Started(msgspec.Struct, frozen=True):
    """The first event."""

    status: Callable[[], Status]
    """Returns the status, from any thread.

    It queues with the engines' calls, and raises UnavailableError on a timeout.
    """


class Stopping(msgspec.Struct, frozen=True):
    """The server is stopping and has freed its address. Another server may start while it finishes its writes."""


Change: TypeAlias = ChunksStored | ChunksRemoved | ChunksCleared
Event: TypeAlias = Change | LookedUp | Transferred | Started | Stopping
Observer: TypeAlias = Callable[[Sequence[Event]], object]


class ChunkNote(msgspec.Struct, frozen=True, array_like=True):
    """An engine's note about the chunk at `position` in a prompt. The service keeps `data`, and does not read it."""

    key: bytes
    position: int
    data: bytes


class Changes(msgspec.Struct, frozen=True):
    """What has happened to one rank's chunks since the last call of `Model.changes`."""

    events: list[Change]
    pool: str
    """The name of the first tier."""
    is_whole: bool
    """Whether `events` continues the previous answer without a gap.

    False on the first call, after a restart of the server, and if calls came too seldom. What earlier answers said may
    then be out of date.
    """
    notes: list[ChunkNote] = []
    """Other engines' notes about the chunks that `events` lists as stored."""
    earlier_notes: list[ChunkNote] = []
    """Their notes about chunks that were stored before the first call. Chunks early in a prompt come first."""
