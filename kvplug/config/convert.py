"""Checks settings against a msgspec type, with errors that say where and what would do."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from kvplug.core.errors import ConfigError, suggestion
from kvplug.core.sizes import Size

T = TypeVar("T")


def convert(value: object, target: type[T], source: Path | None, place: str = "", also: Sequence[str] = ()) -> T:
    """`place` is where `value` stands in the config, and `source` the file that it came from.

    The keys in `also` are for someone else to read.
    """

    def decode(kind: type, raw: object) -> object:
        if isinstance(kind, type) and issubclass(kind, Size):
            return kind.parse(raw)
        if kind is not Path:
            raise NotImplementedError(f"an option cannot be of type {kind}")
        if not isinstance(raw, str | os.PathLike) or raw == "":
            raise ValueError(f"{raw!r} is not a path")
        return (source.parent if source else Path.cwd()) / os.path.expanduser(raw)

    _check_names(value, inspect.type_info(target), source, place, also)
    try:
        # Not strict: settings that pass through a command line or a template arrive as strings.
        return msgspec.convert(value, target, strict=False, dec_hook=decode)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        raise ConfigError(f"{where(source, place + inner.rstrip('`'))}: {problem}") from None


def where(source: Path | None, place: str) -> str:
    origin = str(source or "config")
    return f"{origin}: {place.lstrip('.')}" if place else origin


def _check_names(value: Any, kind: inspect.Type, source: Path | None, place: str, also: Sequence[str] = ()) -> None:
    """Refuses unknown keys and choices. msgspec would ignore the first, and suggest nothing for the second."""
    match kind:
        case inspect.StructType() if isinstance(value, Mapping):
            fields = {field.encode_name: field.type for field in kind.fields}
            for key, item in value.items():
                if key in fields:
                    _check_names(item, fields[key], source, f"{place}.{key}")
                elif key != kind.tag_field:
                    raise ConfigError(
                        f"{where(source, place)}: unknown key {key!r}; {suggestion(key, [*fields, *also])}"
                    )
        case inspect.LiteralType() if isinstance(value, str) and value not in map(str, kind.values):
            _refuse_value(value, kind.values, source, place)
        case inspect.EnumType() if isinstance(value, str) and value not in (str(member.value) for member in kind.cls):
            _refuse_value(value, [member.value for member in kind.cls], source, place)
        case inspect.CollectionType() if isinstance(value, list | tuple):
            for position, item in enumerate(value):
                _check_names(item, kind.item_type, source, f"{place}[{position}]")
        case inspect.DictType() if isinstance(value, Mapping):
            for key, item in value.items():
                _check_names(item, kind.value_type, source, f"{place}.{key}")
        case inspect.UnionType():
            members = [member for member in kind.types if not isinstance(member, inspect.NoneType)]
            if len(members) == 1:
                _check_names(value, members[0], source, place)
        case inspect.Metadata():
            _check_names(value, kind.type, source, place)


def _refuse_value(value: str, valid: Any, source: Path | None, place: str) -> None:
    raise ConfigError(f"{where(source, place)}: unknown value {value!r}; {suggestion(value, map(str, valid))}")
