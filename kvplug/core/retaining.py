"""The handlers that keep a prefix in the pool for a time."""

from kvplug.core import calls
from kvplug.core.pool.retentions import MOST_RETENTIONS
from kvplug.core.prompt import Prompt
from kvplug.core.state import State
from kvplug.core.steps import Steps, slices


def retain(state: State, call: calls.Retain) -> Steps[int]:
    pool, prompt = state.pool, Prompt(state.registry.get(call.owner), call.digests)
    index, tenant = pool.index, call.context.tenant
    retentions, name = index.retentions, (call.owner, tenant, call.name)
    yield from pool.catch_up()
    yield from prompt.find_in(index)
    if name not in retentions.open and len(retentions.open) >= MOST_RETENTIONS:
        return 0
    end = prompt.hit_end(0, pool.retain_budget(tenant), retentions.chunks)
    for shard in prompt.shards:
        needed = prompt.chunks_of(shard, 0, end)
        for part in slices(needed.start, needed.stop):
            state.registry.get(call.owner)  # it may have left during a pause
            found = index.find(shard.namespace, prompt.digests[part])
            # During a pause, a store may have evicted some of it, or another retention taken the room.
            if not (all(found) and pool.retain(name, call.keep_seconds, shard, list(filter(None, found)))):
                return 0
            yield None
    return end


def stop_retaining(state: State, call: calls.StopRetaining) -> Steps[None]:
    state.pool.end_retention((call.owner, call.context.tenant, call.name))
    return state.pool.finish_unpinning()
