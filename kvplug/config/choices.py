"""The places in a config that name a plugin, and their options."""

import difflib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from msgspec import inspect

from kvplug.config.convert import Sources, convert
from kvplug.config.schema import Config, Entry
from kvplug.core.errors import ConfigError, shown, suggestion

log = logging.getLogger("kvplug")

T = TypeVar("T")


@dataclass(frozen=True)
class Choice:
    """An entry in the config that names a plugin, with the options in its table."""

    name: str
    table: Mapping[str, Any]
    source: Path | None = None
    place: str = ""
    reserved: tuple[str, ...] = ()
    """The keys in the table that kvplug reads itself. The plugin does not get them."""
    variables: Mapping[str, str] = field(default_factory=dict, compare=False)
    """As `Config.variables`."""

    def __str__(self) -> str:
        return Sources(self.source, self.variables).where(self.place)

    def options(self, kind: type[T]) -> T:
        own = {key: value for key, value in self.table.items() if key not in self.reserved}
        if self.variables and isinstance(info := inspect.type_info(kind), inspect.StructType):
            valid = [*(option.encode_name for option in info.fields), *self.reserved]
            own = {key: value for key, value in own.items() if key in valid or not self._is_stray_variable(key, valid)}
        return convert(own, kind, Sources(self.source, self.variables), self.place, self.reserved)

    def _is_stray_variable(self, key: str, valid: list[str]) -> bool:
        """Whether a misspelt environment variable set this unknown key. If so, logs a warning instead of failing.

        This cannot be checked earlier, since only here are the plugin's options known.
        """
        name, option = self.variables.get(f"{self.place}.{key}", ""), str(key).upper()
        if not name.endswith(f"_{option}"):
            return False
        names = [name.removesuffix(option) + each.upper() for each in valid]
        near = difflib.get_close_matches(key, valid, n=1)
        advice = f"did you mean {names[valid.index(near[0])]}?" if near else suggestion(key, valid)
        log.warning("the environment variable %s sets nothing; %s", name, advice)
        return True


def choice_of(config: Config, key: str) -> Choice:
    return _choice(config, getattr(config, key), key)


def choices_of(config: Config, key: str) -> list[Choice]:
    return [_choice(config, entry, f"{key}[{position}]") for position, entry in enumerate(getattr(config, key))]


def codec_of(config: Config, tier: Choice, default: str) -> Choice:
    return _choice(config, tier.table.get("codec", default), f"{tier.place}.codec")


def _choice(config: Config, entry: Entry, place: str) -> Choice:
    where = Sources(config.source, config.variables).where(place)
    if not isinstance(entry, str | Mapping):
        raise ConfigError(f"{where}: give a plugin's name or a table, not {shown(entry)}")
    table: dict[str, Any] = {"type": entry} if isinstance(entry, str) else dict(entry)
    name = table.pop("type", None)
    if not isinstance(name, str):
        typos = difflib.get_close_matches("type", [str(key) for key in table], n=1)
        problem = f"unknown key {typos[0]!r}; the nearest is 'type'" if typos else "needs a `type`"
        raise ConfigError(f"{where}: {problem}, which names a plugin")
    return Choice(name, table, config.source, place, variables=config.variables)
