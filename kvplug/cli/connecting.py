"""How a command reaches a server."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvplug.cli.options import print_json
from kvplug.config import Config, load_config
from kvplug.core.errors import ConfigError, KVPlugError
from kvplug.core.faults import Faults
from kvplug.core.keys import portable
from kvplug.server.address import Address

if TYPE_CHECKING:
    from kvplug.client.connections.base import Connection

AddressText = Annotated[str | None, typer.Option(help="Such as ipc:///run/kvplug/cache.sock; overrides `server`.")]
Wait = Annotated[float, typer.Option(min=0, help="Seconds to wait for a server that is not there yet.")]


def address_of(config: Config, override: str | None) -> Address:
    if override is not None:
        return Address.parse(override)
    if config.server is None:
        raise ConfigError("no server address: give --address, or a config with `server`")
    return Address.parse(config.server, config.source)


def has_only_tiers(config: Config, address: str | None) -> bool:
    """Whether a command should open the config's backing tiers itself, since it names no server."""
    return address is None and config.server is None and bool(config.tiers)


@contextmanager
def connected(config: Path | None, address: str | None, seconds: float, as_json: bool) -> Iterator["Connection"]:
    """The way that engines take, so a server that is deaf to them fails here too."""
    from kvplug.client.connections.connecting import connect

    with (
        reporting(as_json),
        closing(connect(address_of(load_config(config), address), seconds, Faults())) as connection,
    ):
        yield connection


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    try:
        yield
    except KVPlugError as error:
        if as_json:
            print_json({"ok": False, "error": portable(str(error))})
        raise
