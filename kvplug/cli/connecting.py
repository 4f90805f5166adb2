"""How a command finds and reaches a server."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from kvplug.cli.options import print_json
from kvplug.config import Config, choices_of
from kvplug.config.schema import POOL_TIER
from kvplug.core.errors import ConfigError, KVPlugError, UnavailableError
from kvplug.core.faults import Faults
from kvplug.core.keys import portable
from kvplug.core.text import printable
from kvplug.server.address import Address
from kvplug.server.running import RunningServer, running_servers

if TYPE_CHECKING:
    from kvplug.client.connections.base import Connection

AddressText = Annotated[str | None, typer.Option(help="Such as ipc:///run/kvplug/cache.sock; overrides `server`.")]
Wait = Annotated[float, typer.Option(min=0, help="Seconds to wait for a server that is not there yet.")]

_RETRY_SECONDS = 0.05


class Target(NamedTuple):
    address: Address
    found: RunningServer | None = None
    """None if the user gave the address."""

    def __str__(self) -> str:
        return printable(str(self.found or self.address))


def given_address(config: Config, override: str | None) -> Address | None:
    if override is not None:
        return Address.parse(override)
    return None if config.server is None else Address.parse(config.server, config.source)


def is_given(config: Config) -> bool:
    """Whether the config identifies a cache. One that sets only the pool's size, as KVPLUG_SIZE does, does not."""
    return bool(config.source) or any(choice.name != POOL_TIER for choice in choices_of(config, "tiers"))


def has_only_tiers(config: Config, address: str | None) -> bool:
    """Whether a command should open the config's backing tiers itself, since it names no server."""
    return address is None and config.server is None and bool(config.tiers) and is_given(config)


def servers_of(config: Config) -> list[RunningServer]:
    """The running servers that were started from this config. Without a config, all of this user's servers."""
    return [server for server in running_servers() if not is_given(config) or server.is_started_from(config)]


def find_servers(config: Config, override: str | None, seconds: float) -> list[Target]:
    """The server whose address is given, or else those from `servers_of`. Waits up to `seconds` for at least one."""
    if address := given_address(config, override):
        return [Target(address)]
    deadline = time.monotonic() + seconds
    while not (found := [server for server in servers_of(config) if server.is_listening]):
        if time.monotonic() >= deadline:
            which = "that was started from this config" if is_given(config) else "of this user"
            raise UnavailableError(
                f"no server address, and no server {which} is running: give --address, or a config with `server`. "
                "A server is found by itself only under the same TMPDIR"
            )
        time.sleep(_RETRY_SECONDS)
    return [Target(server.address, server) for server in found]


def find_one_server(config: Config, override: str | None, seconds: float) -> Address:
    if len(targets := find_servers(config, override, seconds)) > 1:
        listed = "".join(f"\n  {target}" for target in targets)
        raise ConfigError(f"{len(targets)} servers are running; choose one with --address:{listed}")
    return targets[0].address


@contextmanager
def connected(address: Address, seconds: float) -> Iterator["Connection"]:
    """Connects as an engine does, so that a server which does not answer engines fails here too."""
    from kvplug.client.connections.connecting import connect

    with closing(connect(address, seconds, Faults())) as connection:
        yield connection


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    try:
        yield
    except KVPlugError as error:
        if as_json:
            print_json({"ok": False, "error": portable(str(error))})
        raise
