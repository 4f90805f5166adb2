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
    """These chunks left a tier."""

    tier: str
    keys: list[bytes]


class ChunksCleared(msgspec.Struct, frozen=True, tag=True):
    """A tier was cleared of all keys that begin with `prefix`."""

    tier: str
    prefix: bytes


class LookedUp(msgspec.Struct, frozen=True, kw_only=True):
    """What one request found, however often it was looked up while it waited."""

    model: str
    hit_tokens: dict[str, int]
    """By the tier that they came from."""
    missed_tokens: dict[Cause, int]
    seconds: float
    keys: list[bytes]
    """Of the prompt's whole chunks, in one group."""
    chunk_tokens: int
    tenant: str = ""
    """The `tenant_label` of the request's salt, or "" if it has none."""


class Transferred(msgspec.Struct, frozen=True):
    """One call to a backing tier, or one worker's copy from its lease to its release. Bytes count before encoding."""

    tier: str
    operation: Literal["read", "write"]
    bytes: int
    seconds: float


class Started(msgspec.Struct, frozen=True):
    """The first event."""

    status: Callable[[], Status]
    """For any thread. It waits in line with the engines' requests, and raises UnavailableError if it gets no turn."""


class Stopping(msgspec.Struct, frozen=True):
    """A server has freed its address, and a successor may start while it finishes its writes."""


Change: TypeAlias = ChunksStored | ChunksRemoved | ChunksCleared
Event: TypeAlias = Change | LookedUp | Transferred | Started | Stopping
Observer: TypeAlias = Callable[[Sequence[Event]], object]


class ChunkNote(msgspec.Struct, frozen=True, array_like=True):
    """What an engine says of the chunk at `position` in a prompt. The service does not read `data`."""

    key: bytes
    position: int
    data: bytes


class Changes(msgspec.Struct, frozen=True):
    """What has happened to one rank's chunks since it last asked."""

    events: list[Change]
    pool: str
    """The name of the first tier."""
    is_whole: bool
    """False the first time, after a restart of the server, and after asking too seldom: earlier news may be stale."""
    notes: list[ChunkNote] = []
    """What other engines have said of the chunks that `events` list as stored."""
    earlier_notes: list[ChunkNote] = []
    """The same, for chunks that were there before the first call. Prompts' first chunks come first."""
