"""`kvplug serve` and `kvplug status`."""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from kvplug.cli.connecting import AddressText, Wait, address_of, connected
from kvplug.cli.options import AsJson, ConfigFile, print_json
from kvplug.config import load_config
from kvplug.core import calls
from kvplug.core.errors import ConfigError, UnavailableError
from kvplug.core.keys import portable
from kvplug.core.status import Status

_WATCH_SECONDS = 1.0


def serve(
    config: ConfigFile = None,
    address: AddressText = None,
    size: Annotated[str | None, typer.Option(help="The pool's size, such as 8GiB, if the config has no tiers.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Add each lookup to this file, for `kvplug simulate`.")] = None,
) -> None:
    """Run the cache that this machine's engines share, until SIGTERM."""
    from kvplug.server.serve import serve as run

    settings = load_config(config)
    if size is not None:
        if settings.tiers:
            raise ConfigError(f"--size is for running without tiers; set the size in {settings.source}")
        settings = msgspec.structs.replace(settings, tiers=[{"type": "cpu", "size": size}])
    if trace is not None:
        recorder = {"type": "trace", "path": str(trace.absolute())}
        settings = msgspec.structs.replace(settings, plugins=[*settings.plugins, recorder])
    logging.getLogger("kvplug").setLevel(logging.INFO)
    run(settings, address_of(settings, address))


def status(
    config: ConfigFile = None,
    address: AddressText = None,
    wait: Wait = 1,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it live; with --json, a line a second.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a server's tiers, models, hits and misses. Exits with 0 only if it answers requests."""

    def ask(reports_errors: bool) -> Status:
        with connected(config, address, wait, reports_errors) as connection:
            found: Status = connection.call(calls.GetStatus())
        return msgspec.structs.replace(found, clients=found.clients - 1)  # this command is none

    def as_dict(found: Status | UnavailableError) -> dict[str, Any]:
        if isinstance(found, Status):
            return {"ok": True, **msgspec.structs.asdict(found), "hit_rate": found.hit_rate}
        return {"ok": False, "error": portable(str(found))}

    if not as_json:
        _show(_repeatedly(lambda: ask(False)) if watch else ask(False))
    elif watch:
        for found in _repeatedly(lambda: ask(False)):
            print(msgspec.json.encode(as_dict(found)).decode(), flush=True)
    else:
        print_json(as_dict(ask(True)))


def _repeatedly(ask: Callable[[], Status]) -> Iterator[Status | UnavailableError]:
    """Through restarts of the server, until Ctrl-C."""
    while True:
        try:
            yield ask()
        except UnavailableError as error:
            yield error
        time.sleep(_WATCH_SECONDS)


def _show(statuses: Status | Iterator[Status | UnavailableError]) -> None:
    from rich.console import Console
    from rich.live import Live

    from kvplug.cli.status_view import view

    console = Console(markup=False, highlight=False)
    if isinstance(statuses, Status):
        return console.print(view(statuses))
    with Live(console=console, auto_refresh=False) as live:
        for found in statuses:
            shown = view(found) if isinstance(found, Status) else str(found)
            live.update(shown, refresh=True) if console.is_terminal else console.print(shown)
