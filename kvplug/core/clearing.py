"""The handlers that clear tiers, erase tenants, and list what is there."""

from collections.abc import Iterator

from kvplug.core import calls
from kvplug.core.contents import Cleared, Listing, Tally, TierCleared
from kvplug.core.errors import InputError, suggestion
from kvplug.core.namespace import model_prefix
from kvplug.core.pool.index import Index
from kvplug.core.state import State
from kvplug.core.steps import Steps
from kvplug.core.tiers import Location

_KEYS_IN_A_STEP = 256


def clear(state: State, call: calls.Clear) -> Steps[Cleared]:
    index, backing = state.pool.index, state.backing
    names, prefix = _chosen_tiers(state, call.tier), _prefix(call.model)
    if call.dry_run or call.tenant is not None:
        return (yield from _go_through_tiers(state, call, names, prefix))
    if backing is None:
        results = [TierCleared(index.name, index.clear(prefix))]
    else:
        # It clears the pool too, at a moment when no tier can bring anything back.
        yield (cleared := backing.clear(names, prefix))
        results = cleared.result()
    yield from index.free_cleared()
    return Cleared(results)


def list_chunks(state: State, call: calls.ListChunks) -> Steps[Listing]:
    index, names, prefix = state.pool.index, _chosen_tiers(state, call.tier), _prefix(call.model)
    yield from state.pool.catch_up()
    tally, origins = Tally(index.name), index.origins
    for namespace, chunks in _in_slices(index, prefix) if index.name in names else ():
        identity = index.identities[namespace]
        for at in chunks.values():
            tally.add(
                (identity.name, identity.revision, origins.tenant_at(at)),
                index.tier.footprint_of(at),
                origins.stored_at[at],
            )
        yield None
    if state.backing is None:
        return Listing(list(tally.counts.values()))
    yield (listed := state.backing.list_chunks(names, prefix))
    return Listing([*tally.counts.values(), *listed.result().counts], listed.result().errors)


def _go_through_tiers(state: State, call: calls.Clear, names: list[str], prefix: bytes) -> Steps[Cleared]:
    """Unlike a whole clear, this holds up nobody but the tenant that is being erased."""
    index = state.pool.index

    def steps() -> Steps[Cleared]:
        results = [(yield from _go_through_pool(state, call, prefix))] if index.name in names else []
        if state.backing:
            yield (erased := state.backing.erase(names, prefix, call.tenant, call.dry_run))
            results += erased.result()
        return Cleared(results)

    if call.dry_run or call.tenant is None:
        return (yield from steps())
    with state.pool.erasures.running(call.tenant):
        index.discard_reservations(prefix, call.tenant)
        if not call.tenant:
            state.recorder.journal.forget_notes(prefix)
        return (yield from steps())


def _go_through_pool(state: State, call: calls.Clear, prefix: bytes) -> Steps[TierCleared]:
    index, removed, unlabelled = state.pool.index, 0, 0
    for namespace, chunks in _in_slices(index, prefix):
        tenants = list(map(index.origins.tenant_at, chunks.values()))
        keys = [namespace + digest for digest, its in zip(chunks, tenants, strict=True) if call.tenant in (None, its)]
        removed, unlabelled = removed + len(keys), unlabelled + (tenants.count("") if call.tenant else 0)
        if not call.dry_run:
            index.remove(keys)
            state.recorder.removed(index.name, keys, were_evicted=False)
        yield None
    return TierCleared(index.name, removed, unlabelled)


def _in_slices(index: Index, prefix: bytes) -> Iterator[tuple[bytes, dict[bytes, Location]]]:
    """Namespaces and some of their chunks, by digest. The caller may pause between two slices."""
    for namespace in [namespace for namespace in index.identities if namespace.startswith(prefix)]:
        digests = index.digests_in(namespace)
        for first in range(0, len(digests), _KEYS_IN_A_STEP):
            some = digests[first : first + _KEYS_IN_A_STEP]
            found = zip(some, index.find(namespace, some), strict=True)
            if chunks := {digest: location for digest, location in found if location}:
                yield namespace, chunks


def _chosen_tiers(state: State, tier: str | None) -> list[str]:
    names = [state.pool.index.name, *(state.backing.names if state.backing else ())]
    if tier is not None and tier not in names:
        raise InputError(f"there is no tier {tier!r}; {suggestion(tier, names)}")
    return names if tier is None else [tier]


def _prefix(model: str | None) -> bytes:
    return b"" if model is None else model_prefix(model)
