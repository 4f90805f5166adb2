"""The checks at a soak's end: that it met all that it is meant to meet, and that nothing grew."""

import re

from memory import early_and_late
from shape import BURST_REQUESTS, LONGEST_PROMPT_TOKENS, TENANTS

MOST_MORE_DESCRIPTORS = 8
# A tier runs this many calls at once: four each of probes, reads and writes, a chore, a poll, a sweep and an erasure.
MOST_CONNECTIONS = 16


def judge(world):
    """Prints every check with its figures. Returns whether all have passed."""
    world.watch(30, lambda: all(tier.healthy for tier in world.status().tiers))
    checks = [*_workload(world), *_tiers(world), *_growth(world)]
    for has_passed, text in checks:
        print("ok    " if has_passed else "FAILED", text)
    return all(has_passed for has_passed, _ in checks)


def not_met_yet(world):
    """So that a long run shows early what it would fail on."""
    return [text for has_passed, text in (*_workload(world), *_tiers(world), *_growth(world)) if not has_passed]


def _workload(world):
    total, large = world.total, world.engines["large"].board
    yield (
        total("checked_tokens"),
        f"{total('requests'):,} requests; all bytes of {total('checked_tokens'):,} tokens checked",
    )
    yield (
        total("checked_segment_tokens"),
        f"all bytes of {total('checked_segment_tokens'):,} tokens of segments checked",
    )
    longest = large.longest_load_tokens
    yield longest > LONGEST_PROMPT_TOKENS / 2, f"the longest load on all eight ranks had {longest:,} tokens"
    yield large.most_waiting > BURST_REQUESTS / 2, f"up to {large.most_waiting} requests waited in one engine"
    tenants = sum(map(bool, _added(world, "requests_by_tenant")))
    yield tenants > TENANTS / 2, f"{tenants} tenants sent requests"
    erasures = f"{world.eraser.erasures} erasures succeeded, and {world.eraser.failures} said that they had failed"
    yield total("asked_after_erasure"), f"{erasures}; {total('asked_after_erasure')} requests asked for erased chunks"
    yield total("asked_after_expiry"), f"{total('asked_after_expiry')} requests asked for expired chunks"
    yield total("retained_tokens"), f"{total('retained_tokens'):,} tokens were retained"
    yield total("prefetched_tokens"), f"{total('prefetched_tokens'):,} tokens were prefetched"


def _tiers(world):
    status = world.status()
    for tier, loaded in zip(status.tiers, _added(world, "loaded_tokens_by_tier"), strict=True):
        chunks, evictions = world.most_chunks[tier.name], world.evictions[tier.name]
        is_full = evictions and chunks > world.shape.chunks_in(tier.name) / 2
        yield is_full, f"{tier.name} was full: it had up to {chunks:,} chunks, and evicted at least {evictions:,}"
        yield loaded, f"{tier.name} gave engines {loaded:,} tokens"
        yield tier.healthy, f"{tier.name} is healthy"
    expired = sum(tier.expired_chunks for tier in status.tiers)
    yield expired, f"{expired:,} expired chunks were deleted"
    # The server contains its own bugs as faults too, so a fault that names no tier may be one.
    faults = {name: count for name, count in status.faults.items() if name not in world.cache.faults}
    others = [name for name in faults if not re.fullmatch(r".* tier '\w+'|reloading the config", name)]
    yield not others, f"the server's faults are all of tiers or reloads: {faults}"


def _growth(world):
    limits = world.shape.most_growth
    for process, samples in world.usage.items():
        early, late = early_and_late(samples)
        for figure, most in {**limits, "descriptors": MOST_MORE_DESCRIPTORS}.items():
            before, after = getattr(early, figure), getattr(late, figure)
            growth = f"from {before:,.0f} to {after:,.0f} in the second half; it may grow by {most:,}"
            yield after - before <= most, f"the {process}'s {figure.replace('_', ' ')}: {growth}"
    late = early_and_late(world.usage["server"])[1]
    for store, connections in {"Valkey": late.valkey_connections, "Mooncake": late.mooncake_connections}.items():
        yield connections <= MOST_CONNECTIONS, f"the server keeps {connections:g} connections to {store}"


def _added(world, figure):
    return map(sum, zip(*(getattr(engine.board, figure) for engine in world.engines.values()), strict=True))
