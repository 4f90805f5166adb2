"""The service's methods as typed messages, which reach it alike in one process and over a socket."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

import msgspec
from msgspec import Meta

from kvplug.core.changes import Changes
from kvplug.core.keys import DIGEST_BYTES
from kvplug.core.namespace import Registration
from kvplug.core.service import Found, Lease, Presence, Service, Writing
from kvplug.core.status import Status, WorkerStatus
from kvplug.core.tiers import Moved

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=86400)]
Digests: TypeAlias = Sequence[Annotated[bytes, Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]]


class Call(msgspec.Struct, frozen=True, array_like=True, tag=str.lower):
    """Its tag names a method of `Service`, and its fields are the arguments."""

    answer: ClassVar[Any] = None
    """The type of the result."""

    def on(self, service: Service) -> Any:
        return getattr(service, str(self.__struct_config__.tag))(*msgspec.structs.astuple(self))


class OwnerCall(Call, frozen=True):
    owner: Count


class Register(OwnerCall, frozen=True):
    registration: Registration


class Unregister(OwnerCall, frozen=True):
    pass


class Lookup(OwnerCall, frozen=True):
    answer = Found
    digests: Digests
    start: Count
    seconds: Seconds
    pooled: bool = False
    tail: Count = 0
    request: Count | None = None


class Settle(OwnerCall, frozen=True):
    request: Count


class Claim(OwnerCall, frozen=True):
    answer = bool
    ticket: Count


class Release(OwnerCall, frozen=True):
    ticket: Count


class Exists(OwnerCall, frozen=True):
    answer = list[bool]
    digests: Digests
    group: str
    seconds: Seconds
    as_lookup: bool = False


class Read(OwnerCall, frozen=True):
    answer = Lease
    digests: Digests
    wanted: dict[str, list[int]]
    promised: bool
    seconds: Seconds


class Reserve(OwnerCall, frozen=True):
    answer = Lease
    digests: Digests
    offered: dict[str, list[int]]


class Commit(OwnerCall, frozen=True):
    answer = Presence
    digests: Digests
    offered: dict[str, list[int]]
    ticket: Count


class BeginWrite(OwnerCall, frozen=True, tag="begin_write"):
    answer = Writing
    keys: list[bytes]


class Note(Call, frozen=True):
    moved: Moved


class ReportPinning(Call, frozen=True, tag="report_pinning"):
    answer = list[WorkerStatus]
    worker: WorkerStatus


class TakeChanges(OwnerCall, frozen=True, tag="changes"):
    answer = Changes


class Flush(Call, frozen=True):
    pass


class Clear(Call, frozen=True):
    answer = int
    model: str | None
    tier: str | None


class GetStatus(Call, frozen=True, tag="status"):
    answer = Status
