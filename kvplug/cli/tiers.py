"""`kvplug verify`, and what else works on a config's backing tiers without a server."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvplug.assembly import choose_tiers, create_backing_tier
from kvplug.cli.options import AsJson, ConfigFile, print_json
from kvplug.config import Config, load_config
from kvplug.core.envelope import DamagedError, UnknownFormatError
from kvplug.core.errors import ConfigError, PluginError, suggestion
from kvplug.core.faults import Faults, starting
from kvplug.core.namespace import model_prefix
from kvplug.plugins import Plugins

if TYPE_CHECKING:
    from kvplug.core.backing.sealed import SealedTier


def verify(
    config: ConfigFile = None,
    tier: Annotated[str | None, typer.Option(help="Only this tier, by the name that `status` shows.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the damaged chunks.")] = False,
    as_json: AsJson = False,
) -> None:
    """Read and check every chunk in the config's backing tiers. Exits with 1 if a damaged one is left."""
    with _opened(load_config(config), tier) as tiers:
        reports = {name: _verify(name, sealed, remove) for name, sealed in tiers.items()}
    ok = remove or not any(report["damaged"] for report in reports.values())
    if as_json:
        print_json({"ok": ok, "tiers": reports})
    for name, report in () if as_json else reports.items():
        for key, problem in report["problems"].items():
            print(f"{name}: {key}: {problem}")
        counts = (f"{report[kind]:,} {kind}" for kind in ("good", "damaged", "removed", "unreadable"))
        print(f"{name}: {', '.join(counts)}{'' if ok else '; --remove removes what is damaged'}")
    raise typer.Exit(0 if ok else 1)


def clear_directly(config: Config, model: str | None, tier: str | None) -> None:
    with _opened(config, tier) as tiers:
        for name, sealed in tiers.items():
            with starting(f"clearing tier {name!r}"):
                sealed.tier.clear(b"" if model is None else model_prefix(model))


@contextmanager
def _opened(config: Config, only: str | None) -> Iterator[dict[str, "SealedTier"]]:
    with ExitStack() as cleanup:
        _, tiers = choose_tiers(config, plugins := Plugins())
        if not tiers:
            raise ConfigError(f"{config.source or 'the config'} names no backing tier; give a --config that does")
        if only is not None and only not in tiers:
            raise ConfigError(f"there is no backing tier {only!r}; {suggestion(only, tiers)}")
        yield {
            name: create_backing_tier(config, choice, plugins, Faults(), cleanup, "for_commands")
            for name, choice in tiers.items()
            if only in (None, name)
        }


def _verify(name: str, sealed: "SealedTier", remove: bool) -> dict[str, Any]:
    from rich.console import Console
    from rich.progress import track

    counts, problems = Counter(good=0, damaged=0, removed=0, unreadable=0), {}
    with starting(f"verifying tier {name!r}"):
        try:
            keys = list(sealed.tier.keys())
        except NotImplementedError:
            raise PluginError(f"tier {name!r} cannot list its chunks; choose another with --tier") from None
        console = Console(stderr=True)
        for key in track(keys, f"Verifying {name}", console=console):
            try:
                result = sealed.check(key)
            except OSError as error:
                result = UnknownFormatError(f"it cannot be read: {error}")
            if not isinstance(result, DamagedError):
                counts["good"] += result
                continue
            problems[key.hex()] = str(result)
            counts["unreadable" if isinstance(result, UnknownFormatError) else "damaged"] += 1
            if remove and not isinstance(result, UnknownFormatError):
                sealed.tier.delete([key])
                counts["removed"] += 1
    return {**counts, "problems": problems}
