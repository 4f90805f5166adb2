"""The handlers that keep a prefix in the pool for a time."""

from kvplug.core import calls
from kvplug.core.errors import UnavailableError
from kvplug.core.pool.pool import Pool
from kvplug.core.prompt import Prompt
from kvplug.core.state import State
from kvplug.core.steps import Steps, without_pauses


def retain(state: State, call: calls.Retain) -> Steps[int]:
    pool, tenant = state.pool, call.context.tenant
    yield from pool.catch_up()
    prompt, retentions = Prompt(state.registry.get(call.owner), call.digests), pool.index.retentions
    if retentions.is_full_for(tenant):
        pool.faults.record(
            "retaining", UnavailableError("there are too many retentions; release some, or use fewer names")
        )
        return 0
    # No pause from here on. A store could evict the prefix, or another retention take the room that it counts on.
    without_pauses(prompt.find_in(pool.index))
    if end := prompt.hit_end(0, _budget(pool, tenant), retentions.chunks):
        addition = retentions.begin((call.owner, tenant, call.name), pool.tickets.clock() + call.keep_seconds)
        for shard, locations in prompt.locations.items():
            needed = prompt.chunks_of(shard, 0, end)
            pool.retain(addition, list(filter(None, locations[needed.start : needed.stop])), shard.size)
    return end


def stop_retaining(state: State, call: calls.StopRetaining) -> Steps[None]:
    state.pool.end_retention((call.owner, call.context.tenant, call.name))
    return state.pool.finish_unpinning()


def _budget(pool: Pool, tenant: str) -> int:
    """How many more bytes this tenant may retain. With `tenant_share`, it gets that share of `retain_share`."""
    index = pool.index
    limit = int(index.tier.capacity * pool.retain_share)
    return index.retentions.room_for(tenant, limit, int(limit * (index.shares.share if index.shares else 1)))
