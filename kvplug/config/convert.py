"""Checks settings against a msgspec type. An error says where the setting is, and what would be valid."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from kvplug.config.advice import about_unknown_keys
from kvplug.config.paths import resolve_path
from kvplug.config.tree import is_within
from kvplug.core.errors import ConfigError, suggestion
from kvplug.core.sizes import Size

T = TypeVar("T")


class Sources(NamedTuple):
    """As `Config.source` and `Config.variables`."""

    file: Path | None
    variables: Mapping[str, str]

    def where(self, place: str) -> str:
        """The start of a message about a place: the variables that set it, or else the file."""
        place = place.lstrip(".")
        names = [name for inner, name in self.variables.items() if is_within(inner, place)]
        is_from_variable = place in self.variables or f"{place}.type" in self.variables
        origin = ", ".join(dict.fromkeys(names)) if is_from_variable else str(self.file or "config")
        if names and place and not is_from_variable:
            origin += f" with {', '.join(dict.fromkeys(names))}"
        return f"{origin}: {place}" if place else origin


def convert(value: object, target: type[T], sources: Sources, place: str = "", also: Sequence[str] = ()) -> T:
    """`place` is where `value` stands in the config. `also` are further valid keys, to list in errors."""

    def decode(kind: type, raw: object) -> object:
        if isinstance(kind, type) and issubclass(kind, Size):
            return kind.parse(raw)
        if kind is not Path:
            raise NotImplementedError(f"an option cannot be of type {kind}")
        return resolve_path(raw, sources.file)

    _check_names(value, inspect.type_info(target), sources, place, also)
    try:
        # Not strict: settings that pass through a command line or a template arrive as strings.
        return msgspec.convert(value, target, strict=False, dec_hook=decode)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        raise ConfigError(f"{sources.where(place + inner.rstrip('`'))}: {problem}") from None


def _check_names(value: Any, kind: inspect.Type, sources: Sources, place: str, also: Sequence[str] = ()) -> None:
    """Refuses unknown keys and values. msgspec would ignore such a key, and suggest nothing for such a value."""
    match kind:
        case inspect.StructType() if isinstance(value, Mapping):
            fields = {field.encode_name: field.type for field in kind.fields}
            if unknown := [key for key in value if key not in fields and key != kind.tag_field]:
                raise ConfigError(f"{sources.where(place)}: {about_unknown_keys(unknown, [*fields, *also])}")
            for key, item in value.items():
                if key in fields:
                    _check_names(item, fields[key], sources, f"{place}.{key}")
        case inspect.LiteralType() if isinstance(value, str) and value not in map(str, kind.values):
            _refuse_value(value, kind.values, sources, place)
        case inspect.EnumType() if isinstance(value, str) and value not in (str(member.value) for member in kind.cls):
            _refuse_value(value, [member.value for member in kind.cls], sources, place)
        case inspect.CollectionType() if isinstance(value, list | tuple):
            for position, item in enumerate(value):
                _check_names(item, kind.item_type, sources, f"{place}[{position}]")
        case inspect.DictType() if isinstance(value, Mapping):
            for key, item in value.items():
                _check_names(item, kind.value_type, sources, f"{place}.{key}")
        case inspect.UnionType():
            members = [member for member in kind.types if not isinstance(member, inspect.NoneType)]
            if len(members) == 1:
                _check_names(value, members[0], sources, place)
        case inspect.Metadata():
            _check_names(value, kind.type, sources, place)


def _refuse_value(value: str, valid: Any, sources: Sources, place: str) -> None:
    raise ConfigError(f"{sources.where(place)}: unknown value {value!r}; {suggestion(value, map(str, valid))}")
