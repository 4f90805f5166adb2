"""The handlers that keep a prefix in the pool for a time."""

from kvplug.core import calls
from kvplug.core.errors import UnavailableError
from kvplug.core.pool.pool import Pool
from kvplug.core.pool.retentions import RetentionName
from kvplug.core.prompt import Prompt
from kvplug.core.state import State
from kvplug.core.steps import Steps, slices, without_pauses


def retain(state: State, call: calls.Retain) -> Steps[int]:
    pool, tenant = state.pool, call.context.tenant
    yield from pool.catch_up()
    prompt, retentions = Prompt(state.registry.get(call.owner), call.digests), pool.index.retentions
    if retentions.is_full_for(tenant):
        pool.faults.record(
            "retaining", UnavailableError("there are too many retentions; release some, or use fewer names")
        )
        return 0
    # No pause until the retention exists, or a later `StopRetaining` could overtake this call.
    without_pauses(prompt.find_in(pool.index))
    end = prompt.hit_end(0, _budget(pool, tenant), retentions.chunks)
    if end and not (yield from _retain_hit(pool, (call.owner, tenant, call.name), call.keep_seconds, prompt, end)):
        yield from prompt.find_in(pool.index)
        return min(prompt.hit_end(0, 0, retentions.chunks), end)
    return end


def stop_retaining(state: State, call: calls.StopRetaining) -> Steps[None]:
    state.pool.end_retention((call.owner, call.context.tenant, call.name))
    return state.pool.finish_unpinning()


def _budget(pool: Pool, tenant: str) -> int:
    """How many more bytes this tenant may retain. With `tenant_share`, it gets that share of `retain_share`."""
    index = pool.index
    limit = int(index.tier.capacity * pool.retain_share)
    return index.retentions.room_for(tenant, limit, int(limit * (index.shares.share if index.shares else 1)))


def _retain_hit(pool: Pool, name: RetentionName, seconds: float, prompt: Prompt, end: int) -> Steps[bool]:
    """Retains the hit that ends at token `end`, head first. False if a chunk or the retention went during a pause."""
    retentions, is_whole = pool.index.retentions, True
    needed = {shard: prompt.chunks_of(shard, 0, end) for shard in prompt.shards}
    bytes_left = sum(shard.size * len(chunks) for shard, chunks in needed.items())
    addition = retentions.begin(name, pool.tickets.clock() + seconds)
    for part in slices(0, end // prompt.chunk_tokens, len(needed)):
        if part.start:
            # Otherwise two retentions could each take half of the room that both counted on.
            with retentions.promising(addition.tenant, bytes_left):
                yield None
            if retentions.open.get(name) is not addition.retention:
                return False
        for shard, chunks in needed.items():
            digests = prompt.digests[max(part.start, chunks.start) : min(part.stop, chunks.stop)]
            found = pool.index.find(shard.namespace, digests)
            pool.retain(addition, list(filter(None, found)), shard.size)
            is_whole, bytes_left = is_whole and all(found), bytes_left - shard.size * len(found)
    return is_whole
