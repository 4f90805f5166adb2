"""Merges a file, the environment and inline settings into a checked `Config`. Nothing is kept between calls."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec

from kvplug.config.convert import Sources, convert
from kvplug.config.environment import LISTS, TABLES, apply_environment
from kvplug.config.expansion import REFERENCE, expand
from kvplug.config.files import read_settings
from kvplug.config.limits import check_limits
from kvplug.config.schema import Config, Settings
from kvplug.config.tree import Source, Value, from_tree, pool_table, to_tree, values_in
from kvplug.core.errors import ConfigError, shown

log = logging.getLogger("kvplug")

ENVIRONMENT_VARIABLE = "KVPLUG_CONFIG"
_NAME_OR_NUMBER_KEYS = ("server_group", "segment_marker")
_ANY_CASE_KEYS = ("log_level", "log_format")

ConfigSource: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str] | None


class Loaded(NamedTuple):
    config: Config
    values: dict[str, Value]
    """Every value that was set, by its place, such as `tiers[0].size`."""
    warnings: list[str]


def load_config(config: ConfigSource = None) -> Config:
    """Load and check a config from a mapping, a file's path or a `Config`. Raises ConfigError if it is wrong.

    With None, it loads the file that KVPLUG_CONFIG names, or else the defaults. KVPLUG_ variables override a file, and
    fill in what a mapping leaves out. They do not change a `Config`.
    """
    if isinstance(config, Config):
        settings = _settings_of(config)
        _check_limits(settings, config.source)
        return _checked(settings, Sources(config.source, config.variables))
    loaded = merge_sources(config)
    for warning in loaded.warnings:
        log.warning("%s", warning)
    return loaded.config


def merge_sources(config: ConfigSource, beside: Mapping[str, Any] | None = None) -> Loaded:
    """`beside` holds inline settings that override those of `config`. The caller reports the warnings."""
    if config is None:
        config = os.environ.get(ENVIRONMENT_VARIABLE) or {}
    warnings: list[str] = []
    file, tree, inline = None, dict[str, Any](), dict(beside or {})
    if isinstance(config, Config):
        file, inline = config.source, _settings_of(config) | inline
    elif isinstance(config, Mapping):
        inline = {**config, **inline}
    elif isinstance(config, str | os.PathLike):
        file = Path(os.path.expanduser(config)).absolute()
        tree = _file_tree(file, warnings)
    else:
        raise ConfigError(f"a config is a mapping, a path or a kvplug.Config, not {type(config).__name__}")
    tree |= _inline_tree(inline, warnings)
    apply_environment(tree, warnings)
    _move_size_to_pool(tree, file)

    values, settings = dict(values_in(tree)), from_tree(tree)
    for key in _NAME_OR_NUMBER_KEYS:
        # A variable has no quotes to tell a number from a name.
        if key in values and values[key].variables and settings[key].isdecimal() and len(settings[key]) < 20:
            settings[key] = int(settings[key])
    variables = {place: value.variables[0] for place, value in values.items() if value.source is Source.ENVIRONMENT}
    _check_limits(settings, file)
    return Loaded(_checked(settings, Sources(file, variables)), values, warnings)


def _file_tree(file: Path, warnings: list[str]) -> dict[str, Any]:
    settings = read_settings(file)
    if not isinstance(settings, Mapping):
        convert(settings, Settings, Sources(file, {}))  # raises, and says what it found
    assert isinstance(settings, Mapping)
    return dict(to_tree(_without_null_tables(settings), lambda place, raw: expand(place, raw, file, warnings)))


def _inline_tree(settings: Mapping[str, Any], warnings: list[str]) -> dict[str, Any]:
    def inline(place: str, raw: object) -> Value:
        if place.endswith(".path") and isinstance(raw, str) and (reference := REFERENCE.search(raw)):
            warnings.append(f"config: {place}: {reference[0]} is taken as it is written; only files are expanded")
        return Value(raw, Source.INLINE)

    _check_limits(settings, None)
    return dict(to_tree(_without_null_tables(settings), inline))


def _without_null_tables(settings: Mapping[str, Any]) -> dict[str, Any]:
    """In YAML, `tiers:` with its entries commented out is null."""
    return {key: value for key, value in settings.items() if value is not None or key not in (*LISTS, *TABLES, "size")}


def _move_size_to_pool(tree: dict[str, Any], file: Path | None) -> None:
    if (size := tree.pop("size", None)) is None:
        return
    if not isinstance(size, Value):
        raise ConfigError(f"{file or 'config'}: size: {shown(from_tree(size))} is not a size; write it like '64GiB'")
    if not isinstance(tiers := tree.setdefault("tiers", []), list):
        return
    pool = pool_table(tiers, size)
    other = pool.setdefault("size", size)
    if not isinstance(other, Value) or other.source < size.source:
        pool["size"] = size
    elif other.source is size.source and other.value != size.value:
        origin = " and ".join(size.variables + other.variables) if size.source is Source.ENVIRONMENT else file
        raise ConfigError(f"{origin or 'config'}: the pool's size is given twice, as `size` and in `tiers`")


def _check_limits(settings: object, file: Path | None) -> None:
    try:
        check_limits(settings)
    except ValueError as error:
        raise ConfigError(f"{file or 'config'}: {error}") from None


def _checked(settings: Mapping[str, Any], sources: Sources) -> Config:
    settings = _without_null_tables(settings)
    settings |= {key: value.lower() for key in _ANY_CASE_KEYS if isinstance(value := settings.get(key), str)}
    checked = msgspec.structs.asdict(convert(settings, Settings, sources, also=["size"]))
    return Config(**checked, source=sources.file, given=tuple(sorted(settings)), variables=dict(sources.variables))


def _settings_of(config: Config) -> dict[str, Any]:
    """A config's settings as plain values, so that they are checked in the same way as a file's."""
    return {
        key: msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else value
        for key, default in msgspec.structs.asdict(Settings()).items()
        if (value := getattr(config, key)) != default or key in config.given
    }
