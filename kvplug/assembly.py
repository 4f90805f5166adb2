"""Builds the service that a config describes."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack

from kvplug.config import Choice, Config
from kvplug.core.errors import ConfigError, PluginError
from kvplug.core.events import Events
from kvplug.core.faults import Faults, starting
from kvplug.core.keys import DIGEST_BYTES, Hasher
from kvplug.core.pool import Pool
from kvplug.core.service import Service
from kvplug.core.tiers import BackingTier, DirectTier
from kvplug.plugins import Kind, Plugins

_DEFAULT_TIER = Choice("cpu", {}, place="the default tier")
_CLOSE_SECONDS = 1.0


def create_hasher(config: Config, plugins: Plugins) -> Hasher:
    choice = config.choice("hasher")
    hasher: Hasher = plugins.create(Kind.HASHER, choice)
    with starting(f"{choice}: trying hasher {choice.name!r}"):
        digest = hasher(b"")
    if not isinstance(digest, bytes) or len(digest) != DIGEST_BYTES:
        raise PluginError(f"{choice}: hasher {choice.name!r} must return {DIGEST_BYTES} bytes, not {digest!r}")
    return hasher


def create_service(
    config: Config,
    plugins: Plugins,
    faults: Faults,
    cleanup: ExitStack,
    *,
    drain_seconds: float = 0,
    clock: Callable[[], float] = time.monotonic,
) -> Service:
    """What must be closed goes on `cleanup`, also when this fails half-way. That waits `drain_seconds` for writes."""
    policy = plugins.create(Kind.EVICTION_POLICY, config.choice("eviction"))
    name, first, backing = _create_tiers(config, plugins, faults, cleanup)
    events = Events(plugins.observers(), faults)
    cleanup.callback(events.flush)
    pool = Pool(name, first, policy, events, faults, config.hold_seconds, clock)
    if not backing:
        return Service(pool)

    from kvplug.core.lower.tiers import LowerTiers  # only now, since asyncio is slow to import

    for name, tier in backing.items():
        with starting(f"giving tier {name!r} the pool"):
            tier.register_memory(first.memory())
    lower = LowerTiers(backing, pool, config.backing)
    cleanup.callback(lower.close)
    cleanup.callback(lambda: wait([lower.flush()], drain_seconds))
    return Service(pool, lower)


def _create_tiers(
    config: Config, plugins: Plugins, faults: Faults, cleanup: ExitStack
) -> tuple[str, DirectTier, dict[str, BackingTier]]:
    def create(choice: Choice) -> DirectTier | BackingTier:
        tier: DirectTier | BackingTier = plugins.create(Kind.TIER, choice)
        cleanup.callback(_close, choice.name, tier, faults)
        return tier

    first: tuple[str, DirectTier] | None = None
    backing, seen = {}, Counter[str]()
    for position, choice in enumerate(config.choices("tiers")):
        tier = create(choice)
        seen[choice.name] += 1
        if isinstance(tier, BackingTier):
            backing[choice.name if seen[choice.name] == 1 else f"{choice.name}-{seen[choice.name]}"] = tier
        elif position == 0:
            first = choice.name, tier
        else:
            raise ConfigError(f"{choice}: tier {choice.name!r} can only come first")
    if first is None:
        default = create(_DEFAULT_TIER)
        assert isinstance(default, DirectTier)
        first = _DEFAULT_TIER.name, default
    return *first, backing


def _close(name: str, tier: DirectTier | BackingTier, faults: Faults) -> None:
    def close() -> None:
        with faults.contained(f"closing tier {name!r}"):
            tier.close()

    if isinstance(tier, DirectTier):
        return close()
    # It may be stuck.
    with faults.contained(f"closing tier {name!r}"):
        thread = threading.Thread(target=close, name=f"kvplug closing {name}", daemon=True)
        thread.start()
        thread.join(_CLOSE_SECONDS)
