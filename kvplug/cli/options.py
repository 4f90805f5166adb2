"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from kvplug.core.errors import InputError
from kvplug.core.sizes import Size

ConfigFile = Annotated[Path | None, typer.Option(help="The config file; by default the one that KVPLUG_CONFIG names.")]
ModelName = Annotated[str | None, typer.Option(help="Only the models of this stored or served name.")]
TierName = Annotated[str | None, typer.Option(help="Only this tier, by the name that `status` shows.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def size_of(flag: str, text: str) -> int:
    try:
        return Size.parse(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None
