"""The settings that kvplug itself knows. Each plugin declares its own."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta

from kvplug.config.convert import convert, where
from kvplug.config.files import read_settings
from kvplug.core.errors import ConfigError
from kvplug.core.sizes import Size
from kvplug.core.tiers import BackingLimits

T = TypeVar("T")

ENVIRONMENT_VARIABLE = "KVPLUG_CONFIG"
_TABLES = ("tiers", "plugins", "copy", "backing")

Entry: TypeAlias = str | dict[str, Any]
"""A provider's name, or a table of its options with the name under `type`."""


class CopyConfig(msgspec.Struct, frozen=True, kw_only=True):
    threads: Annotated[int, Meta(ge=1, le=256)] | None = None
    kernel_below: Size = Size(32 * 1024)
    kernel_blocks: Annotated[int, Meta(ge=1, le=1024)] = 12
    strided_dma: bool = True
    batched_dma: bool = True
    min_free_gpu_memory: Size = Size(256 * 1024**2)


class _Settings(msgspec.Struct, frozen=True, kw_only=True):
    server: str | None = None
    server_group: str | Annotated[int, Meta(ge=0, lt=2**32 - 1)] | None = None
    require_server: bool = True
    connect_seconds: Annotated[float, Meta(ge=0, le=86400)] = 5.0
    lookup_seconds: Annotated[float, Meta(ge=0, le=86400)] = 3.0
    skip_slow_tiers: bool = True
    drain_seconds: Annotated[float, Meta(ge=0, le=86400)] = 8.0
    backing: BackingLimits = BackingLimits()
    chunk_tokens: Annotated[int, Meta(ge=1, le=2**24)] = 256
    tails: bool = False
    segment_recompute_tokens: Annotated[int, Meta(ge=0, le=2**31)] = 16
    segment_marker: Annotated[str, Meta(min_length=1)] | Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    revision: str | None = None
    model_name: Annotated[str, Meta(min_length=1)] | None = None
    tp_shards: Annotated[int, Meta(ge=1, le=1024)] | None = None
    fingerprint: Literal["quick", "content"] = "quick"
    hasher: str = "sha256"
    eviction: Entry = "lru"
    hold_seconds: Annotated[float, Meta(gt=0, le=86400)] = 30.0
    max_age_seconds: Annotated[float, Meta(gt=0, le=10**10)] | None = None
    tenant_share: Annotated[float, Meta(gt=0, le=1)] | None = None
    retain_share: Annotated[float, Meta(ge=0, le=0.5)] = 0.25
    copy: CopyConfig = CopyConfig()
    tiers: list[Entry] = []
    plugins: list[Entry] = []
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"


@dataclass(frozen=True)
class Choice:
    """A place in the config that names a plugin."""

    name: str
    table: Mapping[str, Any]
    source: Path | None = None
    place: str = ""
    reserved: tuple[str, ...] = ()
    """Keys of the table that kvplug reads, and the plugin does not."""

    def __str__(self) -> str:
        return where(self.source, self.place)

    def options(self, kind: type[T]) -> T:
        own = {key: value for key, value in self.table.items() if key not in self.reserved}
        return convert(own, kind, self.source, self.place, self.reserved)


class Config(_Settings, frozen=True, kw_only=True):
    """The keys of a config file, as attributes; docs/config.md explains them."""

    source: Path | None = None
    """The file that they came from, against whose folder relative paths are resolved."""
    given: tuple[str, ...] = ()
    """The keys that were set, and not left to their defaults."""


def choice_of(config: Config, key: str) -> Choice:
    return _choice(config, getattr(config, key), key)


def choices_of(config: Config, key: str) -> list[Choice]:
    return [_choice(config, entry, f"{key}[{position}]") for position, entry in enumerate(getattr(config, key))]


def codec_of(config: Config, tier: Choice, default: str) -> Choice:
    return _choice(config, tier.table.get("codec", default), f"{tier.place}.codec")


def _choice(config: Config, entry: Entry, place: str) -> Choice:
    if not isinstance(entry, str | Mapping):
        raise ConfigError(f"{where(config.source, place)}: give a plugin's name or a table, not {entry!r}")
    table: dict[str, Any] = {"type": entry} if isinstance(entry, str) else dict(entry)
    name = table.pop("type", None)
    if not isinstance(name, str):
        typos = difflib.get_close_matches("type", [str(key) for key in table], n=1)
        problem = f"unknown key {typos[0]!r}; the nearest is 'type'" if typos else "needs a `type`"
        raise ConfigError(f"{where(config.source, place)}: {problem}, which names a plugin")
    return Choice(name, table, config.source, place)


ConfigSource: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str] | None


def load_config(config: ConfigSource = None) -> Config:
    """Check a mapping, a file or a `Config`. With None: the file that KVPLUG_CONFIG names, else the defaults."""
    if config is None:
        config = os.environ.get(ENVIRONMENT_VARIABLE) or {}
    settings: object
    if isinstance(config, Config):
        settings, source = _settings_of(config), config.source
    elif isinstance(config, Mapping):
        settings, source = config, None
    elif isinstance(config, str | os.PathLike):
        source = Path(os.path.expanduser(config)).absolute()
        settings = read_settings(source)
    else:
        raise ConfigError(f"a config is a mapping, a path or a kvplug.Config, not {type(config).__name__}")

    if isinstance(settings, Mapping):
        # In YAML, `tiers:` with its entries commented out is null.
        settings = {k: v for k, v in settings.items() if v is not None or k not in _TABLES}
        settings |= {k: v.lower() for k in ("log_level", "log_format") if isinstance(v := settings.get(k), str)}
    checked = msgspec.structs.asdict(convert(settings, _Settings, source))
    assert isinstance(settings, Mapping)
    return Config(**checked, source=source, given=tuple(sorted(settings)))


def _settings_of(config: Config) -> dict[str, Any]:
    """As a file would give them, so that they are checked in the same way."""
    return {
        key: msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else value
        for key, default in msgspec.structs.asdict(_Settings()).items()
        if (value := getattr(config, key)) != default or key in config.given
    }
