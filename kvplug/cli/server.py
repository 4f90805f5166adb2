"""`kvplug serve`, `status` and `clear`."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from kvplug.cli.options import AsJson, ConfigFile, print_json
from kvplug.cli.tiers import clear_directly
from kvplug.config import Config, load_config
from kvplug.core import calls
from kvplug.core.errors import ConfigError, KVPlugError, UnavailableError, suggestion
from kvplug.core.faults import Faults
from kvplug.core.keys import portable
from kvplug.core.status import Status
from kvplug.server.address import Address

if TYPE_CHECKING:
    from kvplug.client.connections.base import Connection

_WATCH_SECONDS = 1.0

AddressText = Annotated[str | None, typer.Option(help="Such as ipc:///run/kvplug/cache.sock; overrides `server`.")]
Wait = Annotated[float, typer.Option(min=0, help="Seconds to wait for a server that is not there yet.")]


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
    run(settings, _address(settings, address))


def status(
    config: ConfigFile = None,
    address: AddressText = None,
    wait: Wait = 1,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it live; with --json, a line a second.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a server's tiers, models, hits and misses. Exits with 0 only if it answers requests."""

    def ask(reports_errors: bool) -> Status:
        with _connected(config, address, wait, reports_errors) as connection:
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


def clear(
    config: ConfigFile = None,
    address: AddressText = None,
    model: Annotated[str | None, typer.Option(help="Only the models of this name.")] = None,
    tier: Annotated[str | None, typer.Option(help="Only this tier, by the name that `status` shows.")] = None,
    wait: Wait = 1,
    as_json: AsJson = False,
) -> None:
    """Remove cached KV from a server, or from the tiers of a config without one: all, one model's, or one tier's."""
    names, removed = set[str](), 0
    with _reporting(as_json):
        settings = load_config(config)
        if direct := bool(address is None and settings.server is None and settings.tiers):
            clear_directly(settings, model and portable(model), tier)
    if not direct:
        with _connected(config, address, wait, as_json) as connection:
            names = {known.name for known in connection.call(calls.GetStatus()).models}
            removed = connection.call(calls.Clear(model and portable(model), tier and portable(tier)))
    if model is not None and names and model not in names and not removed:
        logging.getLogger("kvplug").warning("no model named %r is registered; %s", model, suggestion(model, names))
    if as_json:
        print_json({"ok": True, "model": model and portable(model), "tier": tier, "pool_chunks_removed": removed})
    else:
        what = "all models" if model is None else f"model {model!r}"
        where = f"tier {tier!r}" if tier else "all tiers"
        pool = "the pool of a running engine was not reached" if direct else f"removed {removed:,} chunks from the pool"
        print(f"Cleared {what} from {where}; {pool}.")


def _address(config: Config, override: str | None) -> Address:
    if override is not None:
        return Address.parse(override)
    if config.server is None:
        raise ConfigError("no server address: give --address, or a config with `server`")
    return Address.parse(config.server, config.source)


@contextmanager
def _connected(config: Path | None, address: str | None, seconds: float, as_json: bool) -> Iterator["Connection"]:
    """The way that engines take, so a server that is deaf to them fails here too."""
    from kvplug.client.connections.connecting import connect

    with _reporting(as_json), closing(connect(_address(load_config(config), address), seconds, Faults())) as connection:
        yield connection


@contextmanager
def _reporting(as_json: bool) -> Iterator[None]:
    try:
        yield
    except KVPlugError as error:
        if as_json:
            print_json({"ok": False, "error": portable(str(error))})
        raise
