"""Every call that the service takes, with its answer. They reach it alike in one process and over a socket.

`service.py` names the handler of each. Calls from one client start in the order in which they were made.
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

import msgspec
from msgspec import Meta

from kvplug.core.contents import Cleared, Listing
from kvplug.core.events import Changes, ChunkNote
from kvplug.core.keys import DIGEST_BYTES, LABEL_BYTES
from kvplug.core.namespace import Registration
from kvplug.core.status import Status, WorkerStatus
from kvplug.core.terms import Seconds, Terms
from kvplug.core.tiers import Location, WorkerIOReport

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Digest: TypeAlias = Annotated[bytes, Meta(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]
Digests: TypeAlias = Sequence[Digest]
Tenant: TypeAlias = Annotated[str, Meta(pattern=rf"^([0-9a-f]{{{2 * LABEL_BYTES}}})?\Z")]
"""A tenant's label, or "" for none."""

Presence: TypeAlias = dict[str, list[bool]]
"""By group, a flag for each chunk of a span."""

MAX_STORED_CHUNKS = 512
"""In the span of one `Reserve`. A client cuts a longer store into several."""


class Context(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a request carries beside its chunks. Every field has a default."""

    tenant: Tenant = ""
    age_seconds: Annotated[float, Meta(ge=0)] = 0
    """How long ago a store was asked for. If its tenant has been erased since, it keeps nothing."""


class Span(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive chunks of one prompt, on the rank that makes the call. This is the unit of every load and store."""

    digests: Digests
    chunks: dict[str, list[int]]
    """By group, which of them the call is about, as rising indices into `digests`."""
    first: Count = 0
    """The position of `digests[0]` in the prompt."""
    previous: Digest | None = None
    """The digest of the chunk before the span."""
    is_prompt: bool = True
    """False for keys that stand each by itself, as in `put` and `get`."""
    context: Context = Context()


class Found(msgspec.Struct, frozen=True, array_like=True):
    """A hit ends at token `end`. Unless it is empty, the hold `ticket` keeps its chunks."""

    end: int
    ticket: int | None = None
    is_put_off: bool = False
    """There may be a hit, but not yet the room or a tier's time for all of it. Nothing is held."""
    is_cut_short: bool = False
    """The tiers have more than there was room for."""
    sources: dict[int, str] = {}
    """By position in the prompt, the backing tier that a chunk comes from."""
    pool: str = ""
    """The name of the tier that the other chunks come from."""


class Lease(msgspec.Struct, frozen=True, array_like=True):
    """Places in the pool that a worker may copy from or to, until it ends the ticket."""

    ticket: int
    locations: dict[str, dict[int, Location]]
    """By group and index in the span. What was asked for and not granted is left out."""
    other_rank_writes: bool = False
    """Whether some of the offered chunks are replicated, and are being written by another rank."""
    clears: int = 0
    """How often the model has been cleared. A store of several spans gives up when this changes."""
    is_too_long: bool = False
    """Whether chunks were refused because the prompt is too long for the pool. `ReservePassage` can take them."""
    sources: dict[int, str] = {}
    """By index in the span, the backing tier from which a `Read` has fetched a chunk."""


class Passage(msgspec.Struct, frozen=True, array_like=True):
    """As a `Lease`, for chunks that only pass through the pool."""

    ticket: int
    locations: dict[str, dict[int, Location]]
    stop: int
    """Each of the span's chunks before this index has a location here, or needs no copy: the pool has it."""
    clears: int


class WorkerWrite(msgspec.Struct, frozen=True, array_like=True):
    ticket: int
    """A clear waits until the worker has released it."""
    distrusted: list[bytes]
    """Keys to write even if the tier has them."""
    busy: list[bytes]
    """Keys not to write: another worker is writing them, or their tenant has been erased."""


class Call(msgspec.Struct, frozen=True, array_like=True, tag=str.lower):
    answer: ClassVar[Any] = None
    """The type of the result."""


class OwnerCall(Call, frozen=True):
    owner: Count
    """The number under which the calling rank is registered. Its holds and leases end when it unregisters."""


class Register(OwnerCall, frozen=True):
    registration: Registration


class Unregister(OwnerCall, frozen=True):
    """Ends all that an owner has; its chunks stay cached. Its copies must be over, or its process dead."""


class Lookup(OwnerCall, frozen=True):
    """Finds the longest prefix that every group on every rank can restore from token `start` on, and holds it.

    A scheduler makes it when a request arrives. It is the only call that looks at all ranks and the whole prompt.
    """

    answer = Found
    digests: Digests
    start: Count
    seconds: Seconds = 0
    """How long the backing tiers may take. With 0 they are not asked."""
    pooled: bool = False
    """Whether to fetch into the pool also what workers could read from a tier themselves."""
    tail: Count = 0
    """The tokens after the last whole chunk, for the statistics."""
    request: Count | None = None
    """Lookups with the same number count as one request, when `CountRequest` comes."""
    context: Context = Context()
    terms: Terms = Terms()
    group_starts: dict[str, Count] = {}
    """For some groups, a token before which the request needs nothing of that group."""
    is_counted: bool = True
    """False for a prefetch, which is no request."""


class CountRequest(OwnerCall, frozen=True):
    """The request will not be looked up again, so its hits and misses can be counted."""

    request: Count
    tail_tokens: Count = 0
    """What it loads of a tail, after its hit. Lookups of tails are not counted themselves."""
    end: Count | None = None
    """Where its hit ended, if another host had less than this one."""
    is_counted: bool = True
    """False if another host counts it."""


class CountLoad(OwnerCall, frozen=True):
    """Tokens have arrived in an engine's memory. Only one of the engine's processes says so."""

    tokens_by_tier: dict[str, Count]
    """The empty name stands for the pool."""
    prefill_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    """What computing them would have taken, if the engine has measured its prefill."""


class Claim(OwnerCall, frozen=True):
    """Turns a hold into a lease, which does not expire. The answer is False if the hold has already ended."""

    answer = bool
    ticket: Count


class Release(OwnerCall, frozen=True):
    """Ends a hold or a lease, and discards what it had reserved. Releasing twice is harmless."""

    ticket: Count


class Exists(OwnerCall, frozen=True):
    """Says which chunks of one of this rank's groups are in some tier. It neither holds nor touches them."""

    answer = list[bool]
    digests: Digests
    group: str
    seconds: Seconds = 0
    as_lookup: bool = False
    """Whether to count the leading chunks that are found as hits, and the rest as misses."""
    context: Context = Context()


class Read(OwnerCall, frozen=True):
    """Leases those of a span's chunks that are cached. A worker makes it just before it copies them."""

    answer = Lease
    span: Span
    found_by_lookup: bool = False
    """Whether a lookup has found them. They then survive a clear for as long as its hit is held."""
    seconds: Seconds = 0
    """How long the backing tiers may take to deliver the others."""


class Reserve(OwnerCall, frozen=True):
    """Leases room, head first, for those of a span's chunks that are neither cached nor being written.

    The answer is None if the service must see the rest of the prompt: the part of the pool that is not held is smaller
    than the prompt, or the pool lacks the chunk before the span. The worker then asks again, with `earlier`.
    """

    answer = Lease | None
    span: Span
    earlier: Digests | None = None
    """The digests of all the chunks before the span."""


class Commit(OwnerCall, frozen=True):
    """Makes what was written under a lease visible, and says which chunks of its span this rank has in the pool now."""

    answer = Presence
    ticket: Count


class ReservePassage(OwnerCall, frozen=True):
    """Leases some room for those of a span's chunks that the pool lacks. None if the tiers cannot take them."""

    answer = Passage | None
    span: Span
    is_first: bool
    """Of its store. It then waits for the writes that are queued."""
    seconds: Seconds
    prompt: Digests = ()
    """From the first rank, once for each store: the prompt up to the store's end, to be marked as used."""


class WritePassage(OwnerCall, frozen=True):
    """Writes what was copied under a passage to the backing tiers, and ends it. True if some tier has all of it."""

    answer = bool
    ticket: Count
    clears: Count
    """As in the store's first passage. After a clear nothing more is written."""
    seconds: Seconds


class Touch(OwnerCall, frozen=True):
    """Marks this rank's chunks as just used, with the first as the most recent."""

    digests: Digests


class BeginWorkerWrite(OwnerCall, frozen=True):
    """A worker is about to write these keys to a tier itself."""

    answer = WorkerWrite
    keys: list[bytes]
    context: Context = Context()


class Retain(OwnerCall, frozen=True):
    """Keeps a prompt's longest prefix in the pool, as far as `retain_share` allows, and says how many tokens that is.

    With a `name` that is in use, it adds to that retention, and never shortens it.
    """

    answer = int
    digests: Digests
    name: str
    keep_seconds: Seconds
    context: Context = Context()


class StopRetaining(OwnerCall, frozen=True):
    name: str
    context: Context = Context()


class ReportWorkerIO(Call, frozen=True):
    report: WorkerIOReport


class ReportPinning(Call, frozen=True):
    """The answer is every worker's progress, by which they pace themselves."""

    answer = list[WorkerStatus]
    worker: WorkerStatus
    client: Count = 0
    """Filled in by a server."""


class ForgetWorker(Call, frozen=True):
    """A server's client has gone, and its report of pinning with it."""

    client: Count


class CountPooled(OwnerCall, frozen=True):
    """Says how many of a prompt's tokens every rank could restore from the pool. It holds and counts nothing."""

    answer = int
    digests: Digests


class TakeChanges(OwnerCall, frozen=True):
    answer = Changes


class LeaveNotes(OwnerCall, frozen=True):
    notes: list[ChunkNote]


class Flush(Call, frozen=True):
    """Waits for the writes to backing tiers that are queued now."""


class Clear(Call, frozen=True):
    """Removes the chunks of one model or all, from one tier or all, and discards the stores under way."""

    answer = Cleared
    model: str | None = None
    tier: str | None = None
    tenant: Tenant | None = None
    """Only this tenant's, or with "" only those that have none."""
    dry_run: bool = False


class ListChunks(Call, frozen=True):
    answer = Listing
    model: str | None = None
    tier: str | None = None
    tenant: Tenant | None = None
    """Other tenants' chunks need not be listed, which saves reading their headers."""


class GetStatus(Call, frozen=True):
    answer = Status
