"""The handlers that get all of a prompt to the backing tiers, even if it is longer than the pool.

The pool keeps the prompt's head. The rest is copied, one part at a time, into a little room in the pool that has no
key, and is written to the tiers from there. One such part is a passage.
"""

import time

from kvplug.core import calls
from kvplug.core.errors import ClosedError
from kvplug.core.pool.pool import HOLD_SHARE
from kvplug.core.registry import Registered
from kvplug.core.state import State
from kvplug.core.steps import Steps
from kvplug.core.tiers import Location

# The share of the pool that the passages of all of an engine's ranks may take together.
_PASSING_SHARE = 1 / 8


def is_too_long(state: State, registered: Registered, span: calls.Span) -> bool:
    size = (span.first + len(span.digests)) * registered.deployment.chunk_size
    limit = min(state.pool.index.tier.capacity * HOLD_SHARE, state.pool.max_bytes_of(span.context.tenant))
    return bool(state.backing) and span.is_prompt and size > limit


def reserve_passage(state: State, call: calls.ReservePassage) -> Steps[calls.Passage | None]:
    pool, span = state.pool, call.span
    tenant, asked_at = span.context.tenant, time.monotonic() - span.context.age_seconds
    if not state.backing or not state.backing.takes_writes:
        return None
    # Making room evicts some of the prompt's head, so the head must reach the tiers first.
    if call.is_first and not (yield from state.backing.wait_for_backlog(call.seconds)):
        return None
    registered = state.registry.get(call.owner)
    registered.check(span)
    if pool.erasures.forbid(tenant, asked_at):
        return None
    # The pool does not know the chunks of earlier passages. Untouched, they would look older to a tier than their
    # tails.
    shards = registered.deployment.shards
    state.backing.touch([shard.namespace + digest for digest in call.prompt for shard in shards], tenant)
    # This includes chunks that the pool has: another rank's passage may have evicted part of their row before its
    # write.
    places = sorted((chunk, group) for group, chunks in span.chunks.items() for chunk in chunks)
    by_key = {registered.shards[group].namespace + span.digests[chunk]: (chunk, group) for chunk, group in places}
    limit = int(pool.index.tier.capacity * _PASSING_SHARE) // registered.registration.rank.world_size
    ticket, to_copy, count = pool.reserve_passage(
        call.owner,
        {key: registered.shards[group] for key, (_, group) in by_key.items()},
        tenant,
        max(limit, sum(shard.size for shard in registered.shards.values())),
    )
    granted: dict[str, dict[int, Location]] = {group: {} for group in span.chunks}
    for key, location in to_copy.items():
        chunk, group = by_key[key]
        granted[group][chunk] = location
    stop = [*(chunk for chunk, _ in by_key.values()), len(span.digests)][count]
    return calls.Passage(ticket, granted, stop, pool.clears.count)


def write_passage(state: State, call: calls.WritePassage) -> Steps[bool]:
    ticket = state.pool.tickets.get(call.owner, call.ticket)
    if ticket is None or ticket.passing is None or state.backing is None:
        raise ClosedError("there is no such lease to write")
    try:
        return (yield from state.backing.write_through(call.ticket, call.clears, call.seconds))
    finally:
        state.pool.end_at_once(call.ticket)
