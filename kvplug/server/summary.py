"""The summary that a server logs when it starts."""

import logging
import re
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import msgspec

from kvplug._native import with_cuda
from kvplug.assembly import TIER_KEYS, choose_tiers
from kvplug.config import Choice, Config, choices_of
from kvplug.core.service import Service
from kvplug.core.sizes import format_size
from kvplug.plugins import Kind, Plugins
from kvplug.plugins.discovery import Installed
from kvplug.server.address import Address

log = logging.getLogger("kvplug")

# Only these options are shown, since any other option of a third-party tier may be a secret.
_PLACE_OPTIONS = ("path", "url", "endpoint", "bucket", "master", "address", "host", "port")


def log_start(config: Config, plugins: Plugins, service: Service, address: Address) -> None:
    release, build = version("kvplug"), "with CUDA" if with_cuda else "CPU-only build"
    pool_bytes, metrics = service.pool_tier.capacity, _metrics_address(config)
    fields = {"version": release, "build": build, "address": str(address), "pool_bytes": pool_bytes, "metrics": metrics}
    log.info(
        "kvplug %s (%s) is serving at %s; pool: %s, %s (%d bytes); backing tiers: %s; metrics: %s",
        *(release, build, address, service.pool_name, format_size(pool_bytes), pool_bytes),
        *(describe_tiers(config, plugins), metrics or "off"),
        extra={"fields": {"event": "started", **fields, "backing_tiers": _places(config, plugins)}},
    )


def describe_tiers(config: Config, plugins: Plugins) -> str:
    places = _places(config, plugins)
    return ", ".join(f"{name} at {place}" if place else name for name, place in places.items()) or "none"


def place_of_tier(choice: Choice, plugins: Plugins) -> str:
    """Returns a tier's path or address, with any user, password and query masked. Empty if the tier has neither."""
    options = _plain(replace(choice, reserved=TIER_KEYS).options(plugins.provider(Kind.TIER, choice).options))
    values = [value for key in _PLACE_OPTIONS if (value := options.get(key))]
    places = [str(each) for value in values for each in (value if isinstance(value, list | tuple) else [value])]
    return " ".join(_without_secrets(place) for place in places)


def _places(config: Config, plugins: Plugins) -> dict[str, str]:
    return {name: place_of_tier(choice, plugins) for name, choice in choose_tiers(config, plugins)[1].items()}


def _without_secrets(place: str) -> str:
    if not place.startswith("/"):
        place = re.sub(r"(?s)^([\w+.-]+://)?.*@", r"\1***@", place)
        place = re.sub(r"(?s)\?.+", "?***", place)
    return re.sub(r"(?is)((?:password|pwd|secret|token|key)\s*=).+", r"\1***", place)


def _metrics_address(config: Config) -> str | None:
    for choice in choices_of(config, "plugins"):
        if choice.name == "metrics":
            options = _plain(choice.options(Installed().load(choice, "plugin").Options))
            return f"{options['host']}:{options['port']}"
    return None


def _plain(options: object) -> dict[str, Any]:
    if isinstance(options, msgspec.Struct):
        return msgspec.structs.asdict(options)
    return dict(options if isinstance(options, dict) else getattr(options, "__dict__", {}))
