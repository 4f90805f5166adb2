"""Builds the service that a config describes."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from kvplug.config import Choice, Config
from kvplug.core.errors import ConfigError, PluginError
from kvplug.core.faults import Faults, starting
from kvplug.core.keys import DIGEST_BYTES, Hasher
from kvplug.core.service import Service
from kvplug.core.tiers import DirectTier
from kvplug.plugins import Kind, Plugins

_DEFAULT_TIER = Choice("cpu", {}, place="the default tier")


def create_hasher(config: Config, plugins: Plugins) -> Hasher:
    choice = config.choice("hasher")
    hasher: Hasher = plugins.create(Kind.HASHER, choice)
    with starting(f"{choice}: trying hasher {choice.name!r}"):
        digest = hasher(b"")
    if not isinstance(digest, bytes) or len(digest) != DIGEST_BYTES:
        raise PluginError(f"{choice}: hasher {choice.name!r} must return {DIGEST_BYTES} bytes, not {digest!r}")
    return hasher


def create_service(
    config: Config, plugins: Plugins, faults: Faults, cleanup: ExitStack, clock: Callable[[], float] = time.monotonic
) -> Service:
    """What must be closed goes on `cleanup`, also when this fails half-way."""
    policy = plugins.create(Kind.EVICTION_POLICY, config.choice("eviction"))
    choices = config.choices("tiers") or [_DEFAULT_TIER]
    tiers: list[DirectTier] = []
    for choice in choices:
        tier = plugins.create(Kind.TIER, choice)
        if hasattr(tier, "close"):
            cleanup.callback(tier.close)
        if tiers or not isinstance(tier, DirectTier):
            raise ConfigError(f"{choice}: this version of kvplug runs one direct tier, and no tier below it")
        tiers.append(tier)
    return Service(
        choices[0].name,
        tiers[0],
        policy,
        faults,
        hold_seconds=config.hold_seconds,
        observers=plugins.observers(),
        clock=clock,
    )
