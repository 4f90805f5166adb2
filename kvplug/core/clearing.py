"""The handlers that clear tiers, erase tenants, and list what is there."""

from kvplug.core import calls
from kvplug.core.contents import Cleared, Listing, Tally, TierCleared
from kvplug.core.errors import InputError, UnavailableError, suggestion
from kvplug.core.namespace import model_prefix
from kvplug.core.state import State
from kvplug.core.steps import Steps


def clear(state: State, call: calls.Clear) -> Steps[Cleared]:
    served, tiers = _served_as(state, call.model), _reload_count(state)
    results: dict[str, TierCleared] = {}
    for prefix in _prefixes(call.model, served):
        for tier in (yield from _clear_prefix(state, call, prefix)).tiers:
            results[tier.tier] = _summed(results[tier.tier], tier) if tier.tier in results else tier
    if _reload_count(state) != tiers:
        raise UnavailableError("the tiers were reloaded meanwhile, and may not be clear; clear them again")
    return Cleared(list(results.values()), served)


def list_chunks(state: State, call: calls.ListChunks) -> Steps[Listing]:
    listing = Listing([])
    for prefix in _prefixes(call.model, _served_as(state, call.model)):
        part = yield from _list_prefix(state, call, prefix)
        listing.counts.extend(part.counts)
        listing.errors.update(part.errors)
    return listing


def _reload_count(state: State) -> int | None:
    """How often the backing tiers have been reloaded. None while there are none."""
    return state.backing.in_use.reloads if state.backing else None


def _clear_prefix(state: State, call: calls.Clear, prefix: bytes) -> Steps[Cleared]:
    index, backing, names = state.pool.index, state.backing, _chosen_tiers(state, call.tier)
    if call.dry_run or call.tenant is not None:
        return (yield from _erase_or_count(state, call, names, prefix))
    if backing is None:
        results = [TierCleared(index.name, state.pool.clears.clear(prefix))]
    else:
        # This also clears the pool, at a moment when no tier can read a chunk back into it.
        yield (cleared := backing.admin.clear(names, prefix))
        results = cleared.result()
    yield from state.pool.clears.free_all()
    return Cleared(results)


def _list_prefix(state: State, call: calls.ListChunks, prefix: bytes) -> Steps[Listing]:
    index, names = state.pool.index, _chosen_tiers(state, call.tier)
    yield from state.pool.catch_up()
    tally, origins = Tally(index.name), index.origins
    for namespace, chunks in index.in_slices(prefix) if index.name in names else ():
        identity = index.identities[namespace]
        for at in chunks.values():
            tally.add(
                (identity.name, identity.revision, origins.tenant_at(at)),
                index.tier.footprint_of(at),
                origins.time_at(at),
            )
        yield None
    if state.backing is None:
        return Listing(list(tally.counts.values()))
    yield (listed := state.backing.admin.list_chunks(names, prefix, call.tenant))
    return Listing([*tally.counts.values(), *listed.result().counts], listed.result().errors)


def _erase_or_count(state: State, call: calls.Clear, names: list[str], prefix: bytes) -> Steps[Cleared]:
    """Erases one tenant, or only counts chunks. Unlike a whole clear, this holds up no other tenant."""
    index = state.pool.index

    def steps() -> Steps[Cleared]:
        results = [(yield from _erase_or_count_in_pool(state, call, prefix))] if index.name in names else []
        if state.backing:
            yield (erased := state.backing.admin.erase(names, prefix, call.tenant, call.dry_run))
            results += erased.result()
        return Cleared(results)

    if call.dry_run or call.tenant is None:
        return (yield from steps())
    with state.pool.erasures.running(call.tenant):
        index.discard_reservations(prefix, call.tenant)
        if not call.tenant:
            state.recorder.journal.forget_notes(prefix)
        return (yield from steps())


def _erase_or_count_in_pool(state: State, call: calls.Clear, prefix: bytes) -> Steps[TierCleared]:
    index, removed, unlabelled = state.pool.index, 0, 0
    for namespace, chunks in index.in_slices(prefix):
        tenants = list(map(index.origins.tenant_at, chunks.values()))
        keys = [namespace + digest for digest, its in zip(chunks, tenants, strict=True) if call.tenant in (None, its)]
        removed, unlabelled = removed + len(keys), unlabelled + (tenants.count("") if call.tenant else 0)
        if not call.dry_run:
            index.remove(keys)
            state.recorder.removed(index.name, keys, were_evicted=False)
        yield None
    return TierCleared(index.name, removed, unlabelled)


def _chosen_tiers(state: State, tier: str | None) -> list[str]:
    names = [state.pool.index.name, *(it.name for it in (state.backing.in_use.tiers if state.backing else ()))]
    if tier is not None and tier not in names:
        raise InputError(f"there is no tier {tier!r}; {suggestion(tier, names)}")
    return names if tier is None else [tier]


def _served_as(state: State, model: str | None) -> list[str]:
    return [] if model is None else [name for name in state.registry.names_served_as(model) if name != model]


def _prefixes(model: str | None, served: list[str]) -> list[bytes]:
    """The key prefixes to cover. `model` itself is included: it may also be the stored name of older chunks."""
    return [b""] if model is None else [model_prefix(name) for name in (*served, model)]


def _summed(first: TierCleared, second: TierCleared) -> TierCleared:
    def total(one: int | None, other: int | None) -> int | None:
        return None if one is None or other is None else one + other

    unlabelled = total(first.unlabelled_chunks, second.unlabelled_chunks)
    return TierCleared(first.tier, total(first.chunks, second.chunks), unlabelled, first.error or second.error)
