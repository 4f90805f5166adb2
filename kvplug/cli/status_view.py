"""Formats a status for the terminal."""

from collections.abc import Iterator

from rich.console import Group
from rich.table import Table
from rich.text import Text

from kvplug.core.sizes import format_size
from kvplug.core.status import Cause, Counters, ModelStatus, PinningState, Status
from kvplug.core.text import printable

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
# Enough of an instance's id to tell replicas apart. Their process ids may be equal, if they run in containers.
_INSTANCE_LETTERS = 8


def view(status: Status) -> Group:
    shown: list[Text | Table] = [*(_text(line, "bold") for line in _headline(status.counters)), _tiers(status)]
    shown += [_text(line) for row, model in enumerate(status.models, 1) for line in _model(row, model)]
    if not status.models:
        shown.append(Text("No model is registered."))
    if status.workers:
        shown.append(_workers(status))
    shown.append(_tokens(status.counters))
    if any(tenant for tier in status.tiers for tenant in tier.largest_tenants):
        shown.append(_tenants(status))
    return Group(*shown, *map(_text, _notes(status)))


def _text(text: str, style: str = "") -> Text:
    """Every name goes through here. In a plain string, rich would read markup and emoji codes."""
    return Text(printable(text), style)


def _headline(counters: Counters) -> Iterator[str]:
    tiers = ", ".join(f"{tokens:,} from {tier}" for tier, tokens in counters.loaded_tokens_by_tier.items())
    yield f"Loaded: {counters.loaded_tokens:,} tokens{f' ({tiers})' if tiers else ''}."
    if (seconds := counters.saved_prefill_seconds) is not None:
        untimed = f", and an unknown time for {counters.untimed_tokens:,} tokens" if counters.untimed_tokens else ""
        yield f"Prefill saved: about {_duration(seconds)}{untimed}."
    elif counters.loaded_tokens:
        yield "Prefill saved: unknown, since the engines that loaded had not timed a prefill."
    else:
        yield "Prefill saved: none."


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _model(row: int, model: ModelStatus) -> Iterator[str]:
    """Plain lines, since a table would cut long names off."""
    processes = ", ".join(map(str, model.processes))
    facts = [
        " ".join(filter(None, [model.engine, model.instance[:_INSTANCE_LETTERS]])),
        processes and f"process{'es' * (len(model.processes) > 1)} {processes}",
        f"{model.ranks} of {model.world_size} ranks",
        f"{model.ranks_elsewhere} on other hosts" if model.ranks_elsewhere else "",
    ]
    yield f"{row}. {model.served_name or model.name}: {'; '.join(filter(None, facts))}"
    if model.served_name not in ("", model.name):
        yield f"   stored as {model.name}"
    yield f"   revision {model.revision or '(none)'}; chunks of {model.chunk_tokens:,} tokens"


def _tiers(status: Status) -> Table:
    def size(value: int | None) -> str:
        return "?" if value is None else format_size(value)

    tiers = Table("Tier", "State", "Used", "Capacity", "Chunks", "Stored", "Evicted", "Problems")
    for tier in status.tiers:
        problems = {"dropped": tier.details.get("dropped_writes"), "damaged": tier.details.get("damaged_chunks")}
        tiers.add_row(
            _text(tier.name),
            Text("up", "green") if tier.healthy else Text("FAILING", "bold red"),
            size(tier.used_bytes),
            size(tier.capacity_bytes),
            "?" if tier.chunks is None else f"{tier.chunks:,}",
            f"{tier.stored_chunks:,}",
            f"{tier.evicted_chunks:,}",
            ", ".join(f"{count:,} {how}" for how, count in problems.items() if count),
        )
    return tiers


def _workers(status: Status) -> Table:
    table, capacity = Table("Worker", "Process", "GPU", "Pool pinned", "State"), status.tiers[0].capacity_bytes or 1
    for worker in status.workers:
        pinned = f"{format_size(worker.pinned_bytes)} ({100 * worker.pinned_bytes // capacity}%)"
        table.add_row(str(worker.number), str(worker.process), _text(worker.device), pinned, _PINNING[worker.state])
    return table


def _tenants(status: Status) -> Table:
    table = Table("Tier", "Largest tenants", "Used", "Share")
    for tier in status.tiers:
        for tenant, size in tier.largest_tenants.items():
            share = f"{size / tier.capacity_bytes:.1%}" if tier.capacity_bytes else "?"
            table.add_row(_text(tier.name), _text(tenant or "(no label)"), format_size(size), share)
    return table


def _tokens(counters: Counters) -> Table:
    table = Table("Tokens looked up")
    for heading in ("Count", "Share"):
        table.add_column(heading, justify="right")
    rows = {f"Found in {tier}": tokens for tier, tokens in counters.hit_tokens_by_tier.items()}
    rows |= {f"Missed: {_CAUSES[cause]}": tokens for cause, tokens in counters.missed_tokens.items()}
    for name, tokens in rows.items():
        table.add_row(
            _text(name), f"{tokens:,}", f"{tokens / (counters.asked_tokens or 1):.1%}", style="" if tokens else "dim"
        )
    return table


def _notes(status: Status) -> Iterator[str]:
    counters = status.counters
    asked = f"{counters.asked_tokens:,} tokens in {counters.lookups:,} lookup{'s' * (counters.lookups != 1)}"
    yield f"Hit rate: {status.hit_rate:.1%} of {asked} were found, loaded or not."
    if (unloaded := counters.hit_tokens - counters.loaded_tokens) > 0:
        yield f"Found but not loaded: {unloaded:,} tokens, as when the engine's own cache had them."
    # An engine may register each of its groups as a model.
    engines = len({model.instance or row for row, model in enumerate(status.models)})
    yield f"Engines: {engines}. Clients: {status.clients} (each process of an engine is one)."
    yield f"Holds: {status.holds}. Leases: {status.leases}."
    if status.refused_clients:
        yield f"Refused clients: {status.refused_clients:,}. The server's log says why."
    yield from (
        f"Expired in {tier.name}: {tier.expired_chunks:,} chunks." for tier in status.tiers if tier.expired_chunks
    )
    if retained := status.tiers[0].retained_bytes:
        yield f"Retained in the pool: {format_size(retained)}."
    for row, model in enumerate(status.models, 1):
        if model.differs:
            yield f"Model {model.name} (row {row}) shares no KV with another engine, now or earlier: {model.differs}."
    yield from (f"Tier {tier.name}: {tier.way}." for tier in status.tiers if tier.way)
    yield from (f"Faults in {source}: {count:,}" for source, count in status.faults.items())
