"""A status, for people."""

from collections.abc import Iterator

from rich.console import Group
from rich.table import Table
from rich.text import Text

from kvplug.core.sizes import format_size
from kvplug.core.status import Cause, Counters, PinningState, Status

_CAUSES: dict[Cause, str] = {
    "not_seen": "not seen before",
    "evicted": "recently evicted",
    "tail": "tail shorter than a chunk",
    "rank_missing": "a rank or group missing",
    "deadline": "deadline",
    "tier_down": "tier down",
    "damaged": "damaged",
    "no_room": "no room",
    "slow_tier": "faster to compute",
    "expired": "expired",
}
_PINNING: dict[PinningState, str] = {
    "pinning": "pinning",
    "pinned": "done",
    "low_gpu_memory": "waits for free GPU memory",
    "failed": "failed, and will try again; see its log",
}


def view(status: Status) -> Group:
    tiers, models = _tables(status)
    shown = [tiers, models if status.models else Text("No model is registered."), _tokens(status.counters)]
    if status.workers:
        shown.insert(2, _workers(status))
    if any(tenant for tier in status.tiers for tenant in tier.largest_tenants):
        shown.append(_tenants(status))
    return Group(*shown, *map(Text, _notes(status)))


def _tables(status: Status) -> tuple[Table, Table]:
    def size(value: int | None) -> str:
        return "?" if value is None else format_size(value)

    tiers = Table("Tier", "State", "Used", "Capacity", "Chunks", "Stored", "Lost")
    for tier in status.tiers:
        lost = {"evicted": tier.evicted_chunks, "dropped": tier.details.get("dropped_writes")}
        lost["damaged"] = tier.details.get("damaged_chunks")
        lost["expired"] = tier.expired_chunks
        tiers.add_row(
            tier.name,
            Text("up", "green") if tier.healthy else Text("FAILING", "bold red"),
            size(tier.used_bytes),
            size(tier.capacity_bytes),
            "?" if tier.chunks is None else f"{tier.chunks:,}",
            f"{tier.stored_chunks:,}",
            ", ".join(f"{count:,} {how}" for how, count in lost.items() if count),
        )
    models = Table("Model", "Revision", "Engine", "Chunk tokens", "Ranks")
    for model in status.models:
        elsewhere = f", {model.ranks_elsewhere} on other hosts" if model.ranks_elsewhere else ""
        ranks = f"{model.ranks} of {model.world_size}{elsewhere}"
        models.add_row(model.name, model.revision, model.engine, str(model.chunk_tokens), ranks)

    return tiers, models


def _workers(status: Status) -> Table:
    table, capacity = Table("Worker", "Process", "GPU", "Pool pinned", "State"), status.tiers[0].capacity_bytes or 1
    for worker in status.workers:
        pinned = f"{format_size(worker.pinned_bytes)} ({100 * worker.pinned_bytes // capacity}%)"
        table.add_row(str(worker.number), str(worker.process), worker.device, pinned, _PINNING[worker.state])
    return table


def _tenants(status: Status) -> Table:
    table = Table("Tier", "Largest tenants", "Used", "Share")
    for tier in status.tiers:
        for tenant, size in tier.largest_tenants.items():
            share = f"{size / tier.capacity_bytes:.1%}" if tier.capacity_bytes else "?"
            table.add_row(tier.name, tenant or "(no label)", format_size(size), share)
    return table


def _tokens(counters: Counters) -> Table:
    table = Table("Tokens")
    for heading in ("Count", "Share"):
        table.add_column(heading, justify="right")
    rows = {f"Hit in {tier}": tokens for tier, tokens in counters.hit_tokens_by_tier.items()}
    rows |= {f"Missed: {_CAUSES[cause]}": tokens for cause, tokens in counters.missed_tokens.items()}
    for name, tokens in rows.items():
        table.add_row(
            name, f"{tokens:,}", f"{tokens / (counters.asked_tokens or 1):.1%}", style="" if tokens else "dim"
        )
    return table


def _notes(status: Status) -> Iterator[str]:
    counters = status.counters
    yield f"Hit rate: {status.hit_rate:.1%} of {counters.asked_tokens:,} tokens in {counters.lookups:,} lookups."
    yield f"Clients: {status.clients}. Holds: {status.holds}. Leases: {status.leases}."
    if retained := status.tiers[0].retained_bytes:
        yield f"Retained in the pool: {format_size(retained)}."
    for row, model in enumerate(status.models, 1):
        if model.differs:
            yield f"Model {model.name} (row {row}) shares no KV with another engine, now or earlier: {model.differs}."
    yield from (f"Tier {tier.name}: {tier.way}." for tier in status.tiers if tier.way)
    yield from (f"Faults in {source}: {count:,}" for source, count in status.faults.items())
