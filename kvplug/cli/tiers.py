"""`kvplug verify`, and the parts of `clear` and `ls` that open a config's backing tiers without a server."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvplug.assembly import choose_tiers, create_backing_tier
from kvplug.cli.options import AsJson, ConfigFile, TierName, print_json
from kvplug.config import Config, load_config
from kvplug.core import calls
from kvplug.core.backing import inventory
from kvplug.core.contents import Cleared, Listing, TierCleared
from kvplug.core.envelope import ExpiredError, Header, UnknownFormatError
from kvplug.core.errors import ConfigError, KVPlugError, PluginError, suggestion
from kvplug.core.faults import Faults, starting
from kvplug.core.namespace import model_prefix
from kvplug.plugins import Plugins

if TYPE_CHECKING:
    from kvplug.core.backing.sealed import SealedTier

_SHOWN_IF_ANY = {"expired": "expired", "old_key": "with an older encryption key", "reencrypted": "encrypted again"}


def verify(
    config: ConfigFile = None,
    tier: TierName = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the damaged chunks.")] = False,
    reencrypt: Annotated[
        bool, typer.Option("--reencrypt", help="Write chunks that have an older encryption key again, with the first.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Read and check every chunk in the config's backing tiers. Exits with 1 if a damaged one is left."""
    with _opened(load_config(config), tier) as tiers:
        reports = {name: _verify(name, sealed, remove, reencrypt) for name, sealed in tiers.items()}
    ok = remove or not any(report["damaged"] for report in reports.values())
    if as_json:
        print_json({"ok": ok, "tiers": reports})
    for name, report in () if as_json else reports.items():
        for key, problem in report["problems"].items():
            print(f"{name}: {key}: {problem}")
        counts = [f"{report[kind]:,} {kind}" for kind in ("good", "damaged", "removed", "unreadable")]
        counts += [f"{report[kind]:,} {words}" for kind, words in _SHOWN_IF_ANY.items() if report[kind]]
        print(f"{name}: {', '.join(counts)}{'' if ok else '; --remove removes what is damaged'}")
    raise typer.Exit(0 if ok else 1)


def clear_directly(config: Config, call: calls.Clear) -> Cleared:
    """Clears the backing tiers as a server would. There is no pool to clear."""
    prefix, results = b"" if call.model is None else model_prefix(call.model), []
    with _opened(config, call.tier, only_headers=True) as tiers:
        for name, sealed in tiers.items():
            try:
                with starting(f"clearing tier {name!r}"):
                    results.append(
                        inventory.clear(name, sealed, prefix, call.tenant, call.dry_run, inventory.JobProgress())
                    )
            except KVPlugError as error:
                results.append(TierCleared(name, None, error=str(error)))
    return Cleared(results)


def list_directly(config: Config, call: calls.ListChunks) -> Listing:
    prefix, listing = b"" if call.model is None else model_prefix(call.model), Listing([])
    with _opened(config, call.tier, only_headers=True) as tiers:
        for name, sealed in tiers.items():
            try:
                with starting(f"listing tier {name!r}"):
                    listing.counts.extend(
                        inventory.list_chunks(name, sealed, prefix, call.tenant, inventory.JobProgress())
                    )
            except KVPlugError as error:
                listing.errors[name] = str(error)
    return listing


@contextmanager
def _opened(config: Config, only: str | None, *, only_headers: bool = False) -> Iterator[dict[str, "SealedTier"]]:
    with ExitStack() as cleanup:
        _, tiers = choose_tiers(config, plugins := Plugins())
        if not tiers:
            raise ConfigError(f"{config.source or 'the config'} names no backing tier; give a --config that does")
        if only is not None and only not in tiers:
            raise ConfigError(f"there is no backing tier {only!r}; {suggestion(only, tiers)}")
        yield {
            name: create_backing_tier(
                config, choice, plugins, Faults(), cleanup, "for_commands", only_headers=only_headers
            )
            for name, choice in tiers.items()
            if only in (None, name)
        }


def _verify(name: str, sealed: "SealedTier", remove: bool, reencrypt: bool) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import track

    counts, problems = Counter(good=0, damaged=0, removed=0, unreadable=0, **dict.fromkeys(_SHOWN_IF_ANY, 0)), {}
    with starting(f"verifying tier {name!r}"):
        try:
            keys = list(sealed.tier.keys())
        except NotImplementedError:
            raise PluginError(f"tier {name!r} cannot list its chunks; choose another with --tier") from None
        console = Console(stderr=True)
        for key in track(keys, f"Verifying {name}", console=console):
            try:
                result = sealed.check(key, reencrypt=reencrypt)
            except OSError as error:
                result = UnknownFormatError(f"it cannot be read: {error}")
            if isinstance(result, Header):
                counts["good"] += 1
                counts["reencrypted" if reencrypt else "old_key"] += sealed.has_old_key(result)
                continue
            if result is None or isinstance(result, ExpiredError):
                counts["expired"] += result is not None
                continue
            problems[key.hex()] = str(result)
            counts["unreadable" if isinstance(result, UnknownFormatError) else "damaged"] += 1
            if remove and not isinstance(result, UnknownFormatError):
                sealed.tier.delete([key])
                counts["removed"] += 1
    return {**counts, "problems": problems}
