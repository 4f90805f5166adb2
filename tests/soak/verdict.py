"""The checks at a soak's end. Each is whether it has passed, and a line with its figures."""

import re
from collections import Counter

from memory import early_and_late
from shape import BURST_REQUESTS, LONGEST_PROMPT_TOKENS, TENANTS

MAX_MORE_DESCRIPTORS = 8
# A tier runs this many calls at once: four each of probes, reads and writes, a chore, a poll, a sweep and an erasure.
MAX_CONNECTIONS = 16
# What fails in an engine while its server is stalled or gone, or when it reads a damaged file of the `gds` tier.
ENGINE_FAULTS = r"lookup|store|retrieve|retain|counting a load|reconnecting|registering again|.* tier 'gds'"


def judge(world):
    """Prints every check. Returns whether all have passed."""
    world.watch(30, lambda: all(tier.healthy for tier in world.status().tiers))
    checks = [*coverage(world), *_health(world), *growth(world)]
    for has_passed, text in checks:
        print("ok    " if has_passed else "FAILED", text)
    return all(has_passed for has_passed, _ in checks)


def unmet(checks):
    return [text for has_passed, text in checks if not has_passed]


def coverage(world):
    """The run has met all that it is meant to test. A cache that never hits would pass every other check."""
    for figure, meaning in {
        "requests": "requests have ended",
        "checked_tokens": "tokens were loaded, and every byte was checked",
        "checked_segment_tokens": "tokens of segments were loaded, and every byte was checked",
        "asked_after_erasure": "requests asked for chunks that had been erased",
        "asked_after_expiry": "requests asked for chunks that had expired",
        "retained_tokens": "tokens were retained",
        "prefetched_tokens": "tokens were prefetched",
    }.items():
        yield world.total(figure) > 0, f"{world.total(figure):,} {meaning}"
    eraser, large = world.eraser, world.engines["large"].board
    yield eraser.erasures > 0, f"{eraser.erasures} erasures succeeded, and {eraser.failures} reported a failure"
    longest = large.longest_load_tokens
    yield longest > LONGEST_PROMPT_TOKENS / 2, f"the longest load on all eight ranks had {longest:,} tokens"
    yield large.peak_waiting > BURST_REQUESTS / 2, f"up to {large.peak_waiting} requests waited in one engine"
    tenants = sum(map(bool, _sum_over_engines(world, "requests_by_tenant")))
    yield tenants > TENANTS / 2, f"{tenants} tenants sent requests"
    tiers = world.status().tiers
    for tier, loaded in zip(tiers, _sum_over_engines(world, "loaded_tokens_by_tier"), strict=True):
        chunks, evictions = world.peak_chunks[tier.name], world.evictions[tier.name]
        was_full = evictions > 0 and chunks > world.shape.chunks_in(tier.name) / 2
        yield was_full, f"{tier.name} filled up: it had up to {chunks:,} chunks, and evicted at least {evictions:,}"
        yield loaded > 0, f"{tier.name} gave engines {loaded:,} tokens"
    expired = sum(tier.expired_chunks for tier in tiers)
    yield expired > 0, f"{expired:,} expired chunks were deleted"


def growth(world):
    limits = {**world.shape.max_growth, "descriptors": MAX_MORE_DESCRIPTORS}
    for process, samples in world.usage.items():
        early, late = early_and_late(samples)
        for figure, limit in limits.items():
            before, after = getattr(early, figure), getattr(late, figure)
            change = f"from {before:,.0f} to {after:,.0f}; the limit is {limit:,} more"
            yield after - before <= limit, f"the {process}'s {figure.replace('_', ' ')} went {change}"


def _health(world):
    status = world.status()
    for tier in status.tiers:
        yield tier.healthy, f"{tier.name} is healthy"
    # The server survives its own bugs and counts them as faults, so a fault that names no tier may be a bug.
    faults = {name: count for name, count in status.faults.items() if name not in world.cache.faults}
    others = [name for name in faults if not re.fullmatch(r".* tier '\w+'|reloading the config", name)]
    yield not others, f"the server's faults are all of tiers or reloads: {faults}"
    faults = sum((Counter(each) for engine in world.engines.values() for each in engine.ask("faults")), Counter())
    others = [name for name in faults if not re.fullmatch(ENGINE_FAULTS, name)]
    yield not others, f"the engines' faults are all of an absent server or of tiers: {dict(faults)}"
    late = early_and_late(world.usage["server"])[1]
    for store, connections in {"Valkey": late.valkey_connections, "Mooncake": late.mooncake_connections}.items():
        yield connections <= MAX_CONNECTIONS, f"the server keeps {connections:g} connections to {store}"


def _sum_over_engines(world, figure):
    return map(sum, zip(*(getattr(engine.board, figure) for engine in world.engines.values()), strict=True))
