"""The handlers of loads and stores. Each works on one rank's span. Only `_look_at_whole_prompt` looks beyond it."""

import time
from collections.abc import Sequence
from itertools import compress
from operator import not_

from kvplug.core import calls
from kvplug.core.backing.search import KeySearch
from kvplug.core.calls import Lease, Presence, Span
from kvplug.core.errors import InputError
from kvplug.core.fair_share import chunks_that_fit, fits_in_worst_case
from kvplug.core.observe.loads import tiers_of_chunks
from kvplug.core.pass_through import is_too_long
from kvplug.core.pool.pool import Pool
from kvplug.core.pool.tickets import PendingStore
from kvplug.core.prompt import Prompt, ShardsByKey
from kvplug.core.registry import Registered, Shard
from kvplug.core.state import State
from kvplug.core.steps import SLICE_KEYS, Steps, slices
from kvplug.core.tiers import Location


def read(state: State, call: calls.Read) -> Steps[Lease]:
    pool, span = state.pool, call.span
    registered = state.registry.get(call.owner)
    registered.check(span)
    if pool.index.ages:
        yield from pool.catch_up()
        state.registry.get(call.owner)  # raises if the owner unregistered during a pause
    sources: dict[int, str] = {}
    if state.backing and call.seconds:
        wanted = _head_first(registered, span)
        if not all(map(pool.index.location_of, wanted)):
            with pool.lease_for_search(call.owner) as ticket:
                search = KeySearch(
                    wanted, span.context.tenant, fetch=True, owner=call.owner, ticket=ticket, seconds=call.seconds
                )
                yield from state.backing.search(search)
                shards = [registered.shards[group] for group in span.chunks]
                sources = yield from tiers_of_chunks(search.sources, shards, span.digests)
            state.registry.get(call.owner)  # raises if the owner unregistered during the search

    ticket = pool.open_lease(call.owner)
    find = pool.clears.find_also_cleared if call.found_by_lookup else pool.index.find
    granted: dict[str, dict[int, Location]] = {}
    for group, chunks in span.chunks.items():
        shard, granted[group] = registered.shards[group], {}
        for first in range(0, len(chunks), SLICE_KEYS):
            part = chunks[first : first + SLICE_KEYS]
            found = find(shard.namespace, map(span.digests.__getitem__, part))
            granted[group].update(compress(zip(part, found, strict=True), found))  # type: ignore[arg-type]
            pool.pin(ticket, shard, list(filter(None, found)), is_copied=True)
            yield None
    if not call.found_by_lookup:  # otherwise the lookup has already marked them as used
        yield from touch(state, calls.Touch(call.owner, span.digests))
    return Lease(ticket, granted, sources=sources)


def touch(state: State, call: calls.Touch) -> Steps[None]:
    shards = list(state.registry.get(call.owner).shards.values())
    for part in reversed(list(slices(0, len(call.digests), len(shards)))):
        state.pool.index.touch(shards, call.digests[part])
        yield None


def reserve(state: State, call: calls.Reserve) -> Steps[Lease | None]:
    pool, span = state.pool, call.span
    tenant, asked_at = span.context.tenant, time.monotonic() - span.context.age_seconds
    yield from pool.catch_up()
    registered = state.registry.get(call.owner)
    registered.check(span)
    if len(span.digests) > calls.MAX_STORED_CHUNKS:
        raise InputError(f"a span to store has at most {calls.MAX_STORED_CHUNKS} chunks")
    shards = registered.deployment.shards
    fitting, previous = len(span.digests), span.previous
    has_gap = previous is not None and span.is_prompt and not _is_stored_or_on_its_way(pool, shards, previous)
    if has_gap or not fits_in_worst_case(registered.deployment, span, pool.room_for(tenant)):
        if span.first and call.earlier is None:
            return None
        fitting, previous = yield from _look_at_whole_prompt(pool, registered, span, call.earlier or ())

    while True:
        state.registry.get(call.owner)  # raises if the owner unregistered during a pause
        is_erased = pool.erasures.forbid(tenant, asked_at)
        missing, other_rank_writes = ({}, False) if is_erased else _missing_chunks(pool, registered, span)
        wanted = (
            missing if fitting >= len(span.digests) else {chunk: missing[chunk] for chunk in missing if chunk < fitting}
        )
        if reserved := pool.reserve(call.owner, PendingStore(registered, span, previous or span.previous), wanted):
            break
        yield None
    ticket, granted = reserved
    is_short = sum(map(len, granted.values())) < sum(map(len, missing.values()))
    if is_short:
        refused = [
            (shard, chunk) for chunk, own in missing.items() for shard in own if chunk not in granted[shard.group]
        ]
        state.recorder.dropped([shard.namespace + span.digests[chunk] for shard, chunk in refused])
    return Lease(
        ticket,
        granted,
        other_rank_writes,
        pool.clears.count_for(shards[0].namespace),
        is_short and is_too_long(state, registered, span),
    )


def commit(state: State, call: calls.Commit) -> Presence:
    store = state.pool.commit(call.owner, call.ticket)
    index, registered, span = state.pool.index, store.registered, store.span
    own, siblings = list(registered.shards.values()), registered.deployment.shards
    if span.is_prompt:
        index.link(own, store.previous, span.digests)
    # The chunk before the span tells the policy which prompt the span continues.
    digests = [store.previous, *span.digests] if store.previous and span.is_prompt else span.digests
    if index.order.policy_learns:  # the other ranks' keys tell the policy which shards form one engine
        index.touch(own, digests[2:], after=index.cached_keys(siblings, digests[:2]))
    else:
        index.touch(own, digests)
    if state.backing:
        state.backing.stored(store)
    return {
        group: list(map(bool, index.find(registered.shards[group].namespace, span.digests))) for group in span.chunks
    }


def _is_stored_or_on_its_way(pool: Pool, shards: Sequence[Shard], digest: bytes) -> bool:
    """A reserved chunk counts too: a worker on a GPU reserves a span while it still copies the one before."""
    index = pool.index
    return index.has_chunk(shards, digest) or any(index.is_reserved(shard.namespace + digest) for shard in shards)


def _head_first(registered: Registered, span: Span) -> ShardsByKey:
    places = sorted((chunk, group) for group, chunks in span.chunks.items() for chunk in chunks)
    return {
        registered.shards[group].namespace + span.digests[chunk]: registered.shards[group] for chunk, group in places
    }


def _missing_chunks(pool: Pool, registered: Registered, span: Span) -> tuple[dict[int, list[Shard]], bool]:
    """The offered chunks that are neither cached nor reserved, by rising index. A repeated key counts once.

    Also returns whether another rank is writing some chunk that this rank shares with it.
    """
    missing: dict[int, list[Shard]] = {}
    other_rank_writes = False
    for group, chunks in span.chunks.items():
        shard = registered.shards[group]
        first_of = dict(zip(map(span.digests.__getitem__, reversed(chunks)), reversed(chunks), strict=True))
        absent = compress(first_of.items(), map(not_, pool.index.find(shard.namespace, first_of)))
        for digest, chunk in reversed(list(absent)):
            if not pool.index.is_reserved(shard.namespace + digest):
                missing.setdefault(chunk, []).append(shard)
            elif shard.layout.ranks_with_same_bytes(registered.registration.rank.tp_size) > 1:
                other_rank_writes = True
    return dict(sorted(missing.items())), other_rank_writes


def _look_at_whole_prompt(
    pool: Pool, registered: Registered, span: Span, earlier: Sequence[bytes]
) -> Steps[tuple[int, bytes | None]]:
    """Returns how many of the span's chunks may be stored, and the digest of the last cached chunk before the span."""
    if len(earlier) != span.first:
        raise InputError(f"{span.first} chunks come before the span, not {len(earlier)}")
    prompt = Prompt(registered, [*earlier, *span.digests])
    yield from prompt.find_in(pool.index)
    fitting = yield from chunks_that_fit(prompt, span, pool.room_for(span.context.tenant), pool.index.pins)
    if not span.is_prompt:
        return max(fitting - span.first, 0), None
    cached = list(compress(earlier, map(any, zip(*prompt.locations.values(), strict=True))))
    return max(fitting - span.first, 0), cached[-1] if cached else None
