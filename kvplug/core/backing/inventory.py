"""Jobs that go through all of a tier's chunks: erasing a tenant, counting and listing. Each may block for minutes."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from kvplug.core.backing.sealed import ReadResult, SealedTier
from kvplug.core.contents import ChunkCount, Tally, TierCleared
from kvplug.core.envelope import HEADER_BYTES, Header, Origin
from kvplug.core.errors import UnavailableError
from kvplug.core.keys import KEY_BYTES, tenant_of
from kvplug.core.namespace import MODEL_PREFIX_BYTES
from kvplug.core.tiers import implements

UNKNOWN_MODEL = "unknown "
HEADERS_IN_A_READ = 32
_PAGE_NAMES = 1000
_RETRY_PAUSES_SECONDS = 0.05, 0.5

T = TypeVar("T")


class JobProgress(NamedTuple):
    """The callbacks by which a job reports progress. Either may raise, which stops the job."""

    progress: Callable[[float], None] = lambda extra_seconds: None
    """Called after each step. The argument is how many extra seconds the next step may take."""
    removed: Callable[[list[bytes]], None] = lambda keys: None


def clear(
    tier: str, sealed: SealedTier, prefix: bytes, tenant: str | None, dry_run: bool, job: JobProgress
) -> TierCleared:
    """Removes the chunks with a prefix: all of them, or one tenant's. An empty `tenant` means those that have none."""
    if tenant is not None:
        return _erase(tier, sealed, prefix, tenant, dry_run, job)
    if dry_run:
        can_list = implements(sealed.tier, "keys")
        return TierCleared(tier, sum(1 for _ in _names(sealed, prefix, job)) if can_list else None)
    count = sealed.tier.clear(prefix)
    return TierCleared(tier, count if type(count) is int else None)


def _erase(tier: str, sealed: SealedTier, prefix: bytes, tenant: str, dry_run: bool, job: JobProgress) -> TierCleared:
    plugin, has_labels, began = sealed.tier, sealed.names.have_labels, time.monotonic()
    if not implements(plugin, "keys"):
        if not has_labels:
            raise UnavailableError(
                "it cannot erase by tenant, since its plugin has neither `clear_tenant` nor `keys`; "
                "clear the whole tier instead"
            )
        return TierCleared(tier, None if dry_run else plugin.clear_tenant(prefix, tenant), None if tenant else 0)

    removed = unlabelled = 0

    def tenants_names() -> Iterator[bytes]:
        nonlocal unlabelled
        for name, its_tenant in _with_tenants(sealed, prefix, job):
            if its_tenant == tenant:
                yield name
            elif not its_tenant:
                unlabelled += 1

    for page in pages(tenants_names(), _PAGE_NAMES):
        removed += len(page)
        if not dry_run:
            plugin.delete(page)
            if not has_labels and any(plugin.contains(page)):
                raise UnavailableError("it still has chunks that it was told to delete")
            job.removed([name[:KEY_BYTES] for name in page])
    if has_labels and not dry_run:
        job.progress(2 * (time.monotonic() - began))  # it may list everything again
        removed += plugin.clear_tenant(prefix, tenant) or 0
    return TierCleared(tier, removed, unlabelled)


def list_chunks(tier: str, sealed: SealedTier, prefix: bytes, tenant: str | None, job: JobProgress) -> list[ChunkCount]:
    """Counts the chunks with a prefix. If `tenant` is given, other tenants' chunks may be left out."""
    if not implements(sealed.tier, "keys"):
        raise UnavailableError("its plugin cannot list its chunks")
    tally, names = Tally(tier), _names(sealed, prefix, job)
    if tenant is not None and sealed.names.have_labels:
        names = (name for name in names if tenant_of(name) == tenant)
    for name, found in _with_headers(sealed, names, job):
        origin, size = (found.origin, found.payload_bytes) if isinstance(found, Header) else (Origin(), 0)
        model = origin.model or UNKNOWN_MODEL + name[:MODEL_PREFIX_BYTES].hex()
        tally.add((model, origin.revision, origin.tenant or tenant_of(name)), HEADER_BYTES + size, origin.stored_at)
    return list(tally.counts.values())


def with_retries(call: Callable[[], T]) -> T:
    """Retries a call that fails. A job makes thousands of calls, and a busy store fails a few of them."""
    for pause in _RETRY_PAUSES_SECONDS:
        with suppress(Exception):
            return call()
        time.sleep(pause)
    return call()


def pages(names: Iterable[bytes], size: int) -> Iterator[list[bytes]]:
    left = iter(names)
    while page := list(islice(left, size)):
        yield page


def _names(sealed: SealedTier, prefix: bytes, job: JobProgress) -> Iterator[bytes]:
    for page in pages(sealed.tier.keys(), _PAGE_NAMES):
        job.progress(0)
        yield from (name for name in page if name.startswith(prefix))


def _with_headers(sealed: SealedTier, names: Iterable[bytes], job: JobProgress) -> Iterator[tuple[bytes, ReadResult]]:
    for page in pages(names, HEADERS_IN_A_READ):
        headers = with_retries(partial(sealed.read_headers, page))
        job.progress(0)
        yield from ((name, found) for name, found in zip(page, headers, strict=True) if found is not None)


def _with_tenants(sealed: SealedTier, prefix: bytes, job: JobProgress) -> Iterator[tuple[bytes, str]]:
    if sealed.names.have_labels:
        return ((name, tenant_of(name)) for name in _names(sealed, prefix, job))
    with_headers = _with_headers(sealed, _names(sealed, prefix, job), job)
    return ((name, found.origin.tenant if isinstance(found, Header) else "") for name, found in with_headers)
