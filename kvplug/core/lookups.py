"""The handlers of lookups, and of the holds that lookups take."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from kvplug.core import calls
from kvplug.core.backing.search import KeySearch, PrefixSearch, Search
from kvplug.core.observe.accounts import LookupRecord, RequestKey
from kvplug.core.observe.loads import tiers_of_chunks
from kvplug.core.pool.pool import Pool
from kvplug.core.prompt import Prompt
from kvplug.core.registry import Shard
from kvplug.core.state import State
from kvplug.core.steps import AnswerNow, Steps, slices, without_pauses
from kvplug.core.tiers import Location

# A prompt of at most this many keys is found and pinned in one step, so its answer need not wait for the pinning.
MAX_KEYS_IN_ONE_STEP = 8192


def lookup(state: State, call: calls.Lookup) -> Steps[calls.Found]:
    return _lookup(state, call, None) if call.request is None else _lookup_of(state, call, (call.owner, call.request))


def _lookup_of(state: State, call: calls.Lookup, request: RequestKey) -> Steps[calls.Found]:
    state.recorder.begin_lookup(request)
    try:
        return (yield from _lookup(state, call, request))
    finally:
        state.recorder.end_lookup(request)


def _lookup(state: State, call: calls.Lookup, request: RequestKey | None) -> Steps[calls.Found]:
    began, pool, registered = time.monotonic(), state.pool, state.registry.get(call.owner)
    prompt, search = Prompt(registered, call.digests, group_starts=call.group_starts), None
    yield from pool.catch_up()
    is_new = call.is_counted and not state.recorder.has_seen(request)

    could_grow = False
    if state.backing and call.seconds and registered.has_all_ranks:
        yield from prompt.find_in(pool.index)
        could_grow = prompt.could_grow(call.start)
    if could_grow:
        if is_new:  # before the fetch evicts anything
            yield from _announce_to_policy(pool, prompt)
        with pool.lease_for_search(call.owner) as ticket:
            search, is_new = PrefixSearch(prompt, call, ticket), False
            yield from _fetch_from_backing_tiers(state, call, prompt, search)
            sources = yield from tiers_of_chunks(search.sources, prompt.shards, prompt.digests)
            found = yield from _hold_the_hit(state, call, prompt, search, sources)
    else:
        found = yield from _hold_the_hit(state, call, prompt, None, {})
    seconds = time.monotonic() - began
    record = LookupRecord(
        call.owner, prompt, call.start, found.end, seconds, search, call.tail, request, found.is_put_off
    )
    record.tenant, record.is_counted = call.context.tenant, call.is_counted
    if is_new:
        yield from _announce_to_policy(pool, prompt)
    yield from _mark_as_used(state, record)
    yield from state.recorder.looked_up(record)
    return found


def exists(state: State, call: calls.Exists) -> Steps[list[bool]]:
    began, pool, registered = time.monotonic(), state.pool, state.registry.get(call.owner)
    shard, search = registered.shard(call.group), None
    prompt = Prompt(registered, call.digests, [shard])
    yield from pool.catch_up()
    if call.as_lookup:
        yield from _announce_to_policy(pool, Prompt(registered, call.digests))
    yield from prompt.find_in(pool.index)
    if state.backing and call.seconds and not all(prompt.present[shard]):
        keys = dict.fromkeys(shard.keys(call.digests), shard)
        search = KeySearch(keys, call.context.tenant, fetch=False, owner=call.owner, ticket=0, seconds=call.seconds)
        yield from state.backing.search(search)
        yield from prompt.find_in(pool.index, elsewhere=search.tiers_with_key)
    found = list(map(bool, prompt.present[shard]))
    if call.as_lookup:
        end = [*found, False].index(False) * prompt.chunk_tokens
        record = LookupRecord(None, prompt, 0, end, time.monotonic() - began, search, needs_all_ranks=False)
        record.tenant = call.context.tenant
        yield from state.recorder.looked_up(record)
    return found


def count_request(state: State, call: calls.CountRequest) -> None:
    state.recorder.count_request(call)


def count_load(state: State, call: calls.CountLoad) -> None:
    registration = state.registry.get(call.owner).deployment.owners[call.owner]
    tokens: Counter[str] = Counter()
    for tier, count in call.tokens_by_tier.items():
        tokens[tier or state.pool.index.name] += count
    state.recorder.loads.add(registration, tokens, call.prefill_seconds)


def count_pooled(state: State, call: calls.CountPooled) -> Steps[int]:
    prompt = Prompt(state.registry.get(call.owner), call.digests)
    yield from state.pool.catch_up()
    yield from prompt.find_in(state.pool.index)
    return prompt.hit_end(0, None, ())


def claim(state: State, call: calls.Claim) -> bool:
    return state.pool.claim(call.owner, call.ticket)


def release(state: State, call: calls.Release) -> Steps[None]:
    return state.pool.release(call.owner, call.ticket)


def _fetch_from_backing_tiers(state: State, call: calls.Lookup, prompt: Prompt, search: Search) -> Steps[None]:
    """Runs the search. The part of the hit that the pool has is pinned first, so that the fetch does not evict it."""
    assert state.backing
    pool = state.pool
    end = prompt.hit_end(call.start, _budget(pool, call, None), pool.index.pins)
    yield from _pin(pool, partial(pool.pin_once, search.ticket), prompt, call.start, end)
    yield from state.backing.search(search)
    yield from pool.catch_up()


def _budget(pool: Pool, call: calls.Lookup, search: Search | None) -> int | None:
    """How many more bytes this lookup may pin. None means no limit."""
    return 0 if call.terms.takes == "already_pinned" else pool.hit_budget(call.owner, search.ticket if search else None)


def _hold_the_hit(
    state: State, call: calls.Lookup, prompt: Prompt, search: Search | None, sources: dict[int, str]
) -> Steps[calls.Found]:
    """Finds the longest hit that fits the owner's budget, and pins it under a new hold."""
    pool = state.pool
    is_short = prompt.key_count <= MAX_KEYS_IN_ONE_STEP
    while True:
        finding = prompt.find_in(pool.index, elsewhere=search.left_in_tier if search else (), takes_room=False)
        without_pauses(finding) if is_short else (yield from finding)
        state.registry.get(call.owner)  # raises if the owner unregistered during a pause
        budget = _budget(pool, call, search)
        end = prompt.hit_end(call.start, budget, pool.index.pins)
        if (search and search.is_put_off) or (
            call.terms.can_wait and budget is not None and end < prompt.hit_end(call.start, None, ())
        ):
            return calls.Found(call.start, is_put_off=True, sources=sources)
        ticket = pool.open_hold(call.owner) if end > call.start else None
        is_cut_short = bool(search and (search.is_cut_short or search.out_of_room))
        found = calls.Found(end, ticket, is_cut_short=is_cut_short, sources=sources, pool=pool.index.name)
        if is_short:
            yield AnswerNow(found)
            if found.ticket is not None:
                for shard, locations in prompt.locations.items():
                    needed = prompt.chunks_of(shard, call.start, end)
                    pool.pin(found.ticket, shard, list(filter(None, locations[needed.start : needed.stop])))
            return found
        if found.ticket is None or (yield from _pin(pool, partial(pool.pin, found.ticket), prompt, call.start, end)):
            return found
        # A store evicted some of the hit during a pause, so the next try is shorter.
        yield from pool.release(call.owner, found.ticket)


def _pin(pool: Pool, pin: Callable[[Shard, list[Location]], None], prompt: Prompt, start: int, end: int) -> Steps[bool]:
    """Pins the chunks of a hit. False if one of them is no longer in the pool."""
    is_whole = True
    for shard, found in prompt.locations.items():
        needed = prompt.chunks_of(shard, start, end)
        for part in slices(needed.start, needed.stop):
            now = pool.index.find(shard.namespace, prompt.digests[part])
            is_whole = is_whole and (
                now == found[part] or all(at for at, was in zip(now, found[part], strict=True) if was)
            )
            pin(shard, list(filter(None, now)))
            yield None
    return is_whole


def _announce_to_policy(pool: Pool, prompt: Prompt) -> Steps[None]:
    """Tells an eviction policy that learns from its traffic about a new request."""
    if pool.index.order.policy_learns:
        keys: list[Sequence[bytes]] = []
        for shard in prompt.shards:
            keys.append(shard.keys(prompt.digests))
            yield None
        pool.index.order.expect(keys)
        yield None


def _mark_as_used(state: State, record: LookupRecord) -> Steps[None]:
    """Marks the chunks up to the hit's end as used, also those that the engine already has."""
    index, prompt, used = state.pool.index, record.prompt, []
    chunks, is_hit, was_fetched = record.end // prompt.chunk_tokens, record.end > record.start, bool(record.search)
    # The tail first, so that the head ends up as the most recent.
    for part in reversed(list(slices(0, chunks, len(prompt.shards)))):
        # Each slice includes the chunk before it, from which the policy can tell that the slices are one prompt.
        digests = prompt.digests[max(part.start - 1, 0) : part.stop]
        keys = index.touch(prompt.shards, digests)
        if was_fetched:
            index.link(prompt.shards, None, digests)
        if is_hit and state.backing:
            used.append(prompt.present_keys(part) if was_fetched or part.start else keys)
        yield None
    if state.backing and used:
        state.backing.touch([key for keys in reversed(used) for key in keys], record.tenant)
