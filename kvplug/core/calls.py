"""Every call that the service takes, with its answer. The calls are the same within one process and over a socket.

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

STORED_SPAN_CHUNKS = 256
"""How many chunks a client stores at a time. The service evicts for all of them without a pause."""
MAX_STORED_CHUNKS = 512
"""The most chunks in the span of one `Reserve`. Clients of older releases store that many at a time."""


class Context(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a request carries beside its chunks. Every field has a default."""

    tenant: Tenant = ""
    age_seconds: Annotated[float, Meta(ge=0)] = 0
    """How long ago the engine asked for this store. If the tenant has been erased since then, nothing is stored."""


class Span(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive chunks of one prompt, on the rank that makes the call. This is the unit of every load and store."""

    digests: Digests
    chunks: dict[str, list[int]]
    """By group, the chunks that the call is about, as rising indices into `digests`."""
    first: Count = 0
    """The position of `digests[0]` in the prompt."""
    previous: Digest | None = None
    """The digest of the chunk before the span."""
    is_prompt: bool = True
    """False if the keys are independent of each other, as in `put` and `get`."""
    context: Context = Context()


class Found(msgspec.Struct, frozen=True, array_like=True):
    """The answer to a `Lookup`. The hit ends at token `end`. Unless it is empty, the hold `ticket` keeps its chunks."""

    end: int
    ticket: int | None = None
    is_put_off: bool = False
    """True if the caller should look again later: the pool has no room, or a tier no time, for the whole hit yet.

    Nothing is held.
    """
    is_cut_short: bool = False
    """True if the backing tiers have more of the prompt than the pool had room for."""
    sources: dict[int, str] = {}
    """By position in the prompt, the backing tier that a chunk comes from."""
    pool: str = ""
    """The name of the tier that the other chunks come from."""


class Lease(msgspec.Struct, frozen=True, array_like=True):
    """Locations in the pool that a worker may copy from or to, until it commits or releases the ticket."""

    ticket: int
    locations: dict[str, dict[int, Location]]
    """By group and by index in the span. Chunks that were asked for and not granted are left out."""
    other_rank_writes: bool = False
    """Whether some of the offered chunks are replicated, and are being written by another rank."""
    clears: int = 0
    """How often the model has been cleared. A store of several spans gives up when this changes."""
    is_too_long: bool = False
    """Whether chunks were refused because the prompt is too long for the pool. `ReservePassage` can take them."""
    sources: dict[int, str] = {}
    """By index in the span, the backing tier from which a `Read` has fetched a chunk."""


class Passage(msgspec.Struct, frozen=True, array_like=True):
    """Like a `Lease`, but for chunks that only pass through the pool on their way to the backing tiers."""

    ticket: int
    locations: dict[str, dict[int, Location]]
    stop: int
    """The passage covers the span's chunks before this index. Each has a location here, or is already in the pool."""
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
    """Adds a rank. It must come before the owner's other calls."""

    registration: Registration


class Unregister(OwnerCall, frozen=True):
    """Ends an owner's holds, leases and retentions. Its chunks stay cached.

    The owner's copies must have ended, or its process must be dead.
    """


class Lookup(OwnerCall, frozen=True):
    """Finds the longest prefix that every group on every rank can restore from token `start` on, and holds it.

    A scheduler makes this call when a request arrives. It is the only call that looks at all ranks and the whole
    prompt.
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
    """Identifies a request that may be looked up again. Its lookups are counted once, at its `CountRequest`."""
    context: Context = Context()
    terms: Terms = Terms()
    group_starts: dict[str, Count] = {}
    """For some groups, the first token that the request needs of that group."""
    is_counted: bool = True
    """False for a prefetch, which the statistics leave out."""


class CountRequest(OwnerCall, frozen=True):
    """The request will not be looked up again, so its hits and misses can be counted."""

    request: Count
    tail_tokens: Count = 0
    """How many tokens of a cached tail the request loads after its hit. The lookup of a tail is not counted itself."""
    end: Count | None = None
    """Where the request's hit ended, if another host had less of it than this host."""
    is_counted: bool = True
    """False if another host counts it."""


class CountLoad(OwnerCall, frozen=True):
    """Reports that tokens were loaded into an engine. Only one of the engine's processes makes this call."""

    tokens_by_tier: dict[str, Count]
    """The empty name stands for the pool."""
    prefill_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    """How long computing the tokens would have taken, if the engine has measured its prefill."""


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
    """Leases those of a span's chunks that are cached. A worker makes this call just before it loads them."""

    answer = Lease
    span: Span
    found_by_lookup: bool = False
    """Whether a lookup has found the chunks. If so, they can be read after a clear, for as long as the hit is held."""
    seconds: Seconds = 0
    """How long the backing tiers may take to deliver the chunks that the pool lacks."""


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
    """Leases room for some leading chunks of a prompt that is too long for the pool, to pass them to the backing tiers.

    The answer is None if the tiers cannot take them.
    """

    answer = Passage | None
    span: Span
    is_first: bool
    """Whether this is the store's first passage. The first waits until the queued writes have ended."""
    seconds: Seconds
    prompt: Digests = ()
    """The prompt up to the store's end, to be marked as used. Only the first rank sends it, once for each store."""


class WritePassage(OwnerCall, frozen=True):
    """Writes what was copied under a passage to the backing tiers, and ends it. True if some tier has all of it."""

    answer = bool
    ticket: Count
    clears: Count
    """The `clears` of the store's first passage. If there has been a clear since, nothing is written."""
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
    """Ends the retention with this name, if there is one."""

    name: str
    context: Context = Context()


class ReportWorkerIO(Call, frozen=True):
    """Reports what a worker has read from or written to a `WorkerReadTier`."""

    report: WorkerIOReport


class ReportPinning(Call, frozen=True):
    """Reports how much of the pool a worker has page-locked. The answer is every worker's progress, for pacing."""

    answer = list[WorkerStatus]
    worker: WorkerStatus
    client: Count = 0
    """Filled in by a server."""


class ForgetWorker(Call, frozen=True):
    """A client of the server has gone, so its report of pinning is dropped."""

    client: Count


class CountPooled(OwnerCall, frozen=True):
    """Says how many of a prompt's tokens every rank could restore from the pool. It holds and counts nothing."""

    answer = int
    digests: Digests


class TakeChanges(OwnerCall, frozen=True):
    """Returns what has happened to this rank's chunks since its last `TakeChanges`."""

    answer = Changes


class LeaveNotes(OwnerCall, frozen=True):
    """Attaches an engine's notes to chunks, for other engines to get through `TakeChanges`."""

    notes: list[ChunkNote]


class Flush(Call, frozen=True):
    """Waits for the writes to backing tiers that are queued now."""


class Clear(Call, frozen=True):
    """Removes the chunks of one model or all, from one tier or all, and discards the stores under way."""

    answer = Cleared
    model: str | None = None
    tier: str | None = None
    tenant: Tenant | None = None
    """Clear only this tenant's chunks. An empty string means the chunks that have no tenant."""
    dry_run: bool = False


class ListChunks(Call, frozen=True):
    answer = Listing
    model: str | None = None
    tier: str | None = None
    tenant: Tenant | None = None
    """If set, a tier may leave out other tenants' chunks, which saves reading their headers."""


class GetStatus(Call, frozen=True):
    answer = Status
