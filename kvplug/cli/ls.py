"""`kvplug ls`."""

import time
from typing import Annotated, Any

import msgspec
import typer

from kvplug.cli import tenants
from kvplug.cli.connecting import AddressText, Wait, connected, find_one_server, has_only_tiers, reporting
from kvplug.cli.options import AsJson, ConfigFile, ModelName, TierName, print_json
from kvplug.cli.reach import ConfigTargets
from kvplug.config import load_config
from kvplug.core import calls
from kvplug.core.contents import ChunkCount, Listing
from kvplug.core.errors import InputError, suggestion
from kvplug.core.keys import portable
from kvplug.core.sizes import format_size

_COLUMNS = ("model", "revision", "tenant", "tier")
_MAX_ROWS = 100
_AGE_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))

Row = dict[str, Any]


def ls(
    config: ConfigFile = None,
    address: AddressText = None,
    model: ModelName = None,
    tier: TierName = None,
    salt: tenants.Salt = None,
    label: tenants.Label = None,
    unlabelled: tenants.Unlabelled = False,
    by: Annotated[str, typer.Option(help="The columns to tell rows apart by.")] = ",".join(_COLUMNS),
    wait: Wait = 1,
    as_json: AsJson = False,
) -> None:
    """List bytes, chunks and ages by model, revision, tenant and tier. Exits with 1 if a tier cannot be listed.

    It asks a server, or reads the tiers of a config without one. A million chunks take minutes.
    """
    from rich.console import Console

    with reporting(as_json):
        tenant, columns = tenants.chosen_tenant(salt, label, unlabelled), _columns(by)
        call = calls.ListChunks(model and portable(model), tier and portable(tier), tenant)
        with Console(stderr=True).status("Reading the chunks' headers"):
            if has_only_tiers(settings := load_config(config), address):
                listing = ConfigTargets(settings, wait).list_chunks(call)
            else:
                with connected(find_one_server(settings, address, wait), wait) as connection:
                    listing = connection.call(call)
    rows = _rows([count for count in listing.counts if tenant in (None, count.tenant)], columns)
    if as_json:
        print_json({"ok": not listing.errors, "rows": rows, "errors": listing.errors})
    else:
        _show(rows, columns, listing)
    raise typer.Exit(1 if listing.errors else 0)


def _columns(text: str) -> list[str]:
    columns = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in columns:
        if name not in _COLUMNS:
            raise InputError(f"--by: there is no column {name!r}; {suggestion(name, _COLUMNS)}")
    return columns


def _rows(counts: list[ChunkCount], columns: list[str]) -> list[Row]:
    """The largest first."""
    groups: dict[tuple[str, ...], list[ChunkCount]] = {}
    for count in counts:
        fields = msgspec.structs.asdict(count)
        groups.setdefault(tuple(fields[column] for column in columns), []).append(count)
    now, rows = time.time(), []
    for names, group in groups.items():
        ages = [round(max(now - when, 0), 3) for count in group for when in (count.oldest, count.newest) if when]
        rows.append(
            {
                **dict(zip(columns, names, strict=True)),
                "chunks": sum(count.chunks for count in group),
                "bytes": sum(count.bytes for count in group),
                "oldest_age_seconds": max(ages, default=None),
                "newest_age_seconds": min(ages, default=None),
            }
        )
    return sorted(rows, key=lambda row: -row["bytes"])


def _show(rows: list[Row], columns: list[str], listing: Listing) -> None:
    """Prints a table in which nothing is cut off or wrapped, since people copy names and labels from it."""
    lines = [[*(column.upper() for column in columns), "CHUNKS", "SIZE", "OLDEST", "NEWEST"]]
    for row in rows[:_MAX_ROWS]:
        names = [_as_text(row[column]) or "-" for column in columns]
        ages = [_age(row["oldest_age_seconds"]), _age(row["newest_age_seconds"])]
        lines.append([*names, f"{row['chunks']:,}", format_size(row["bytes"]), *ages])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines if rows else ():
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    if len(rows) > _MAX_ROWS:
        print(f"... and {len(rows) - _MAX_ROWS:,} smaller rows; --json has all, and --by adds them up.")
    chunks, size = sum(row["chunks"] for row in rows), sum(row["bytes"] for row in rows)
    print(f"{chunks:,} chunks, {format_size(size)}." if rows else "No chunks.")
    for tier, error in listing.errors.items():
        print(f"Tier {tier} is not listed: {error}")


def _as_text(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _age(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    unit, length = next((entry for entry in _AGE_UNITS if seconds >= 2 * entry[1]), _AGE_UNITS[-1])
    return f"{int(seconds // length)} {unit}"
