"""The handlers that keep a prefix in the pool for a time."""

from kvplug.core import calls
from kvplug.core.errors import UnavailableError
from kvplug.core.prompt import Prompt
from kvplug.core.state import State
from kvplug.core.steps import Steps, without_pauses


def retain(state: State, call: calls.Retain) -> Steps[int]:
    pool, tenant = state.pool, call.context.tenant
    yield from pool.catch_up()
    # No pause from here on, or two retentions could each take half of the room that they both counted on.
    prompt, retentions = Prompt(state.registry.get(call.owner), call.digests), pool.index.retentions
    if retentions.is_full_for(tenant):
        pool.faults.record(
            "retaining", UnavailableError("there are too many retentions; release some, or use fewer names")
        )
        return 0
    without_pauses(prompt.find_in(pool.index))
    if end := prompt.hit_end(0, max(pool.retain_budget(tenant), 0), retentions.chunks):
        sizes = {
            location: shard.size
            for shard, found in prompt.locations.items()
            for chunk in prompt.chunks_of(shard, 0, end)
            if (location := found[chunk])
        }
        pool.retain((call.owner, tenant, call.name), call.keep_seconds, sizes)
    return end


def stop_retaining(state: State, call: calls.StopRetaining) -> Steps[None]:
    state.pool.end_retention((call.owner, call.context.tenant, call.name))
    return state.pool.finish_unpinning()
