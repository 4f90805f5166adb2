"""Every setting with its value and its source, and without secrets."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from kvplug.assembly import TIER_KEYS
from kvplug.config import Choice, Config, choice_of, choices_of
from kvplug.config.loading import Loaded
from kvplug.config.schema import POOL_TIER, Settings
from kvplug.config.tree import is_within
from kvplug.core.errors import PluginError
from kvplug.core.keys import portable
from kvplug.core.sizes import Size, format_size
from kvplug.hookspecs import NoOptions
from kvplug.plugins import Kind, Plugins
from kvplug.plugins.discovery import Installed

_HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"passw|passphrase|secret|credential|authoriz|(?:^|[_.-])(?:pass|pwd?|auth|dsn)(?:$|[_.-])|(?:token|keys?)(?:$|[.-])"
    r"|(?:^|_)(?:token|key)_",
    re.IGNORECASE,
)
_NAMES_A_SECRETS_PLACE = re.compile(r"_(?:env|file|path|dir)$", re.IGNORECASE)


class Setting(msgspec.Struct, frozen=True):
    value: Any
    source: str
    """`default`, `file` or `environment`."""
    variables: list[str]
    """The variables that set it, or that were expanded in it."""
    readable: str | None = None
    """For a size, the value with a unit."""


def settings_in_effect(loaded: Loaded, warnings: list[str]) -> dict[str, Setting]:
    """By place, such as `tiers[0].size`. Raises ConfigError for a wrong option of an installed plugin."""
    names = {name for value in loaded.values.values() for name in value.variables}
    secrets = sorted((os.environ.get(name, "") for name in names if _is_secret(name)), key=len, reverse=True)
    settings = {}
    for place, value in _values(loaded.config, warnings):
        # An entry that is only a plugin's name has no `type` in the config.
        given = [each for inner, each in loaded.values.items() if is_within(inner, place) or f"{inner}.type" == place]
        variables = list(dict.fromkeys(name for each in given for name in each.variables))
        source = max(each.source for each in given).name.lower() if given else "default"
        plain = msgspec.to_builtins(value, enc_hook=lambda item: int(item) if isinstance(item, int) else str(item))
        shown = _without_secrets(place, plain, secrets if variables else [])
        readable = format_size(value) if isinstance(value, Size) and shown == plain else None
        settings[portable(place)] = Setting(shown, source, variables, readable)
    return settings


def _values(config: Config, warnings: list[str]) -> Iterator[tuple[str, Any]]:
    for key in Settings.__struct_fields__:
        value = getattr(config, key)
        if isinstance(value, msgspec.Struct):
            yield from ((f"{key}.{name}", item) for name, item in msgspec.structs.asdict(value).items())
        elif key == "eviction" and isinstance(value, Mapping):
            yield from _options(choice_of(config, key), Kind.EVICTION_POLICY, warnings)
        elif key in ("tiers", "plugins") and value:
            for choice in choices_of(config, key):
                yield from _options(choice, Kind.TIER if key == "tiers" else None, warnings)
        else:
            yield key, [POOL_TIER] if key == "tiers" else value


def _options(choice: Choice, kind: Kind | None, warnings: list[str]) -> Iterator[tuple[str, Any]]:
    """A plugin's options, with defaults filled in and paths resolved. `kind` is None for an entry of `plugins`."""
    yield f"{choice.place}.type", choice.name
    try:
        if kind is None:
            plugin = Installed().load(choice, "plugin")
            option_type: Any = getattr(plugin, "Options", NoOptions) if inspect.isclass(plugin) else NoOptions
        else:
            provider = Plugins().provider(kind, choice)
            option_type = provider.options
            choice = replace(choice, reserved=TIER_KEYS if kind is Kind.TIER and provider.attach is None else ())
    except PluginError as error:  # a server's plugins need not be installed beside its engines
        warnings.append(str(error))
        options = dict(choice.table)
    else:
        checked = choice.options(option_type)
        options = dict(choice.table)
        if isinstance(checked, msgspec.Struct):
            options = {field.encode_name: getattr(checked, field.name) for field in msgspec.structs.fields(checked)}
            options |= {key: value for key, value in choice.table.items() if key in choice.reserved}
    yield from ((f"{choice.place}.{name}", value) for name, value in options.items())


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _NAMES_A_SECRETS_PLACE.search(name)


def _without_secrets(name: str, value: Any, secrets: list[str]) -> Any:
    if _is_secret(name) and value is not None and not isinstance(value, bool):
        return _HIDDEN
    if isinstance(value, dict):
        return {portable(str(key)): _without_secrets(str(key), item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(name, item, secrets) for item in value]
    if not isinstance(value, str):
        return _HIDDEN if str(value) in secrets else value
    if name.endswith("_env") and (not value.isidentifier() or re.search("[0-9a-fA-F]{32}", value)):
        return _HIDDEN  # the secret itself, given in place of its variable's name
    for secret in filter(None, secrets):
        value = value.replace(secret.strip(), _HIDDEN)
    # A URL's user and password, its query, and the `password=...` of a connection string.
    value = re.sub(r"://.*@", f"://{_HIDDEN}@", value, flags=re.DOTALL)
    value = re.sub(r"(://[^?]*\?).+", rf"\1{_HIDDEN}", value, flags=re.DOTALL)
    value = re.sub(r"(?i)((?:password|pwd|secret|token|key)\s*=).+", rf"\1{_HIDDEN}", value, flags=re.DOTALL)
    return portable(value)
