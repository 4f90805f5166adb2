"""Reads TOML, YAML and JSON files, in the encodings that editors save them in."""

import io
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvplug.config import limits
from kvplug.core.errors import ConfigError, suggestion
from kvplug.core.sizes import format_size

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEY_PART = r"""[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*"""
_DEEP_TOML_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{limits.MAX_LEVELS}}}", re.MULTILINE)


def read_text(path: Path, max_bytes: int = limits.MAX_BYTES) -> str:
    """UTF-8 with or without a BOM, or the UTF-16 that PowerShell writes; any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise ValueError(f"it is larger than the limit of {format_size(max_bytes)}")
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except ValueError as error:
        raise ConfigError(f"cannot read {str(path)!r}: {error}") from None


def read_settings(path: Path) -> object:
    text = read_text(path)
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ConfigError(f"{path}: cannot tell the format from {path.suffix!r}; {suggestion(path.suffix, _PARSERS)}")
    try:
        settings = parse(text) if text.strip() else None
        limits.check_limits(settings)
    except RecursionError:
        raise ConfigError(f"{path}: {limits.TOO_DEEP}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    return {} if settings is None else settings


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Refuses a repeated key. JSON and YAML parsers would let the last one win, and silently drop a setting."""
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"key {key!r} is given twice")
        table[key] = value
    return table


def parse_json(text: str) -> object:
    return json.loads(text, object_pairs_hook=_unique)


def _parse_toml(text: str) -> object:
    if _DEEP_TOML_KEY.search(text):  # the parser's time and memory grow with the square of a dotted key's length
        raise ValueError(limits.TOO_DEEP)
    return tomllib.loads(text)


def _parse_yaml(text: str) -> object:
    import yaml  # on demand, since it is slow to import

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            return super().construct_mapping(node, deep)

    try:
        _check_yaml_limits(text)
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a password
        raise ValueError(f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def _check_yaml_limits(text: str) -> None:
    """Checks the limits before loading.

    The loader copies what a merge key (`<<`) names, so a short file can fill memory.
    """
    import yaml

    values = 0
    values_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            values_by_anchor[anchor] = values - before
        elif isinstance(event, yaml.ScalarEvent) and len(event.value) > limits.MAX_VALUE_CHARACTERS:
            raise ValueError(limits.TOO_LONG)
        if isinstance(event, yaml.NodeEvent):
            values += values_by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if values > limits.MAX_VALUES:
            raise ValueError(limits.TOO_MANY)
        if len(open_collections) > limits.MAX_LEVELS:
            raise ValueError(limits.TOO_DEEP)


_PARSERS: dict[str, Callable[[str], object]] = {
    ".toml": _parse_toml,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": parse_json,
}
