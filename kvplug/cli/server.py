"""`kvplug serve` and `kvplug status`."""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import msgspec
import typer

from kvplug.cli.connecting import AddressText, Target, Wait, connected, find_servers, given_address, reporting
from kvplug.cli.options import AsJson, ConfigFile, print_json
from kvplug.config import Config, load_config
from kvplug.config.loading import merge_sources
from kvplug.config.tree import Source
from kvplug.core import calls
from kvplug.core.errors import ConfigError, KVPlugError, UnavailableError
from kvplug.core.keys import portable
from kvplug.core.status import Status
from kvplug.core.text import printable
from kvplug.server.address import default_address

if TYPE_CHECKING:
    from rich.console import Group

log = logging.getLogger("kvplug")

_WATCH_SECONDS = 1.0

_Answers: TypeAlias = list[tuple[Target | None, Status | KVPlugError]]
"""Each server's status or error. If no server was found, there is one entry, without a target."""


def serve(
    config: ConfigFile = None,
    address: AddressText = None,
    size: Annotated[str | None, typer.Option(help="The pool's size, such as 8GiB, if the config has no tiers.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Add each lookup to this file, for `kvplug simulate`.")] = None,
    log_level: Annotated[str | None, typer.Option(metavar="LEVEL", help="debug, info, warning or error.")] = None,
    log_format: Annotated[str | None, typer.Option(metavar="FORMAT", help="text or json.")] = None,
) -> None:
    """Run the cache that this machine's engines share, until SIGTERM. SIGHUP reloads the config.

    Without an address it listens at $TMPDIR/kvplug-UID/cache.sock.
    """
    from kvplug.server.logs import ServerLog
    from kvplug.server.serve import serve as run

    given = {"size": size, "log_level": log_level, "log_format": log_format}
    flags = {key: value for key, value in given.items() if value is not None}
    recorders = [] if trace is None else [{"type": "trace", "path": str(trace.absolute())}]

    def load(before_warnings: Callable[[Config], object] = lambda _: None) -> Config:
        settings, values, warnings = merge_sources(config, flags)
        if size is not None and any(it.source is Source.FILE for at, it in values.items() if at.startswith("tiers")):
            raise ConfigError(f"--size is for running without tiers; set the size in {settings.source}")
        before_warnings(settings)
        for warning in warnings:
            log.warning("%s", warning)
        return msgspec.structs.replace(settings, plugins=[*settings.plugins, *recorders])

    settings = load(ServerLog)
    run(settings, given_address(settings, address) or default_address(), load_again=load)


def status(
    config: ConfigFile = None,
    address: AddressText = None,
    wait: Wait = 1,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it live; with --json, a line a second.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a server's tiers, models, hits and misses. Exits with 0 only if it answers requests.

    Without an address it shows each server that this user runs.
    """

    def ask() -> _Answers:
        return [(target, _status_of(target, wait)) for target in find_servers(settings, address, wait)]

    with reporting(as_json and not watch):
        settings = load_config(config)
        answers = [] if watch else ask()
    if watch:
        return _watch(_repeatedly(ask), as_json)
    errors = [answer for _, answer in answers if isinstance(answer, KVPlugError)]
    if as_json:
        print_json(_as_dict(answers))
    elif len(answers) > 1 or not errors:
        from rich.console import Console

        Console(markup=False, highlight=False).print(_view(answers), crop=False)
    if errors:
        raise errors[0]


def _status_of(target: Target, seconds: float) -> Status | KVPlugError:
    try:
        with connected(target.address, seconds) as connection:
            found: Status = connection.call(calls.GetStatus())
    except KVPlugError as error:
        return error
    return msgspec.structs.replace(found, clients=found.clients - 1)  # this command itself is not counted


def _as_dict(answers: _Answers) -> dict[str, Any]:
    servers: list[dict[str, Any]] = []
    for target, found in answers:
        where = {"address": portable(str(target.address))} if target and target.found else {}
        if isinstance(found, Status):
            servers.append({"ok": True, **where, **msgspec.structs.asdict(found), "hit_rate": found.hit_rate})
        else:
            servers.append({"ok": False, **where, "error": portable(str(found))})
    return servers[0] if len(servers) == 1 else {"ok": all(each["ok"] for each in servers), "servers": servers}


def _view(answers: _Answers) -> "Group":
    from rich.console import Group
    from rich.text import Text

    from kvplug.cli.status_view import view

    shown: list[Group | Text] = []
    for target, found in answers:
        if target and target.found:
            # Not wrapped, since people copy the address.
            shown.append(Text("\n" * bool(shown) + f"Server: {target}", "bold", overflow="ignore", no_wrap=True))
        shown.append(view(found) if isinstance(found, Status) else Text(printable(str(found))))
    return Group(*shown)


def _repeatedly(ask: Callable[[], _Answers]) -> Iterator[_Answers]:
    """Asks once a second until Ctrl-C, and goes on when servers restart."""
    while True:
        try:
            yield ask()
        except UnavailableError as error:
            yield [(None, error)]
        time.sleep(_WATCH_SECONDS)


def _watch(rounds: Iterator[_Answers], as_json: bool) -> None:
    from rich.console import Console
    from rich.live import Live

    if as_json:
        for answers in rounds:
            print(msgspec.json.encode(_as_dict(answers)).decode(), flush=True)
    console = Console(markup=False, highlight=False)
    with Live(console=console, auto_refresh=False) as live:
        for shown in map(_view, rounds):
            live.update(shown, refresh=True) if console.is_terminal else console.print(shown, crop=False)
