"""Builds the service that a config describes."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec

from kvplug.config import Choice, Config, choice_of, choices_of, codec_of
from kvplug.config.encryption_keys import key_variables, read_keys, refuse_encryption
from kvplug.config.schema import POOL_TIER
from kvplug.core import calls
from kvplug.core.backing.sealed import SealedTier
from kvplug.core.envelope import CODEC_NAME_BYTES, NO_CODEC, UnknownFormatError
from kvplug.core.errors import ConfigError, KVPlugError, PluginError
from kvplug.core.expiry import ExpiryThread
from kvplug.core.faults import Faults, starting
from kvplug.core.keys import DIGEST_BYTES, Hasher
from kvplug.core.observe.delivery import EventDelivery
from kvplug.core.observe.recorder import Recorder
from kvplug.core.pool.index import Index
from kvplug.core.pool.order import EvictionOrder
from kvplug.core.pool.pool import Pool
from kvplug.core.pool.tickets import Tickets
from kvplug.core.registry import Registry
from kvplug.core.service import Service
from kvplug.core.state import State
from kvplug.core.tiers import BackingTier, Codec, PoolTier, WorkerReadTier, implements
from kvplug.plugins import Kind, Plugins, Side

_DEFAULT_TIER = Choice(POOL_TIER, {}, place="the default tier")
# The pool when workers write the first tier themselves. Few reads use it then, so it is not faulted in ahead.
_IDLE_TIER = replace(_DEFAULT_TIER, table={"prefault": False})
_CLOSE_SECONDS = 1.0
TIER_KEYS = ("codec", "encryption_key_env")
"""The keys in a backing tier's table that kvplug reads itself. The tier's plugin does not get them."""


class WorkerTierChoice(msgspec.Struct, frozen=True):
    """The config's `WorkerReadTier`, as workers need to know it."""

    name: str
    options: dict[str, Any]
    is_first: bool
    max_age_seconds: float | None = None
    tenant_share: float | None = None


def worker_tier_choice(config: Config, plugins: Plugins) -> WorkerTierChoice | None:
    found, choices = None, choices_of(config, "tiers")
    for choice in choices:
        if (provider := plugins.provider(Kind.TIER, choice)).in_worker is None:
            continue
        if found:
            raise ConfigError(f"{choice}: workers can read only one tier themselves, and that is {found.name!r}")
        if choice is choices[0] and len(choices) > 1:
            raise ConfigError(f"{choice}: other tiers are written from the pool, so put a `{POOL_TIER}` tier first")
        options = replace(choice, reserved=TIER_KEYS).options(provider.options)
        refuse_encryption(choice)
        plain = msgspec.to_builtins(options, enc_hook=str)
        found = WorkerTierChoice(choice.name, plain, choice is choices[0], config.max_age_seconds, config.tenant_share)
    return found


def create_hasher(config: Config, plugins: Plugins) -> Hasher:
    choice = choice_of(config, "hasher")
    hasher: Hasher = plugins.create(Kind.HASHER, choice)
    with starting(f"{choice}: trying hasher {choice.name!r}"):
        digest = hasher(b"")
    if not isinstance(digest, bytes) or len(digest) != DIGEST_BYTES:
        raise PluginError(f"{choice}: hasher {choice.name!r} must return {DIGEST_BYTES} bytes, not {digest!r}")
    return hasher


def check_plugins(config: Config) -> None:
    """Raises ConfigError if the config names a plugin that is missing, or a wrong option of one. It starts nothing."""
    plugins = Plugins()
    create_hasher(config, plugins)
    plugins.create(Kind.EVICTION_POLICY, choice_of(config, "eviction"))
    pool, backing = choose_tiers(config, plugins)
    for choice in pool, *(replace(choice, reserved=TIER_KEYS) for choice in backing.values()):
        choice.options(plugins.provider(Kind.TIER, choice).options)
    for choice in backing.values():
        plugins.create(Kind.CODEC, codec_of(config, choice, NO_CODEC))
    plugins.activate(choices_of(config, "plugins"), Side(0))


def create_service(
    config: Config,
    plugins: Plugins,
    faults: Faults,
    cleanup: ExitStack,
    *,
    drain_seconds: float = 0,
    default_pool_bytes: int | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Service:
    """Builds a service. Everything that must be closed is pushed onto `cleanup`, even if this fails half-way.

    Closing `cleanup` waits up to `drain_seconds` for queued writes.
    """
    policy = plugins.create(Kind.EVICTION_POLICY, choice_of(config, "eviction"))
    pool_choice, backing_choices = choose_tiers(config, plugins)
    if default_pool_bytes and pool_choice.name == _DEFAULT_TIER.name:
        pool_choice = replace(pool_choice, table={"size": default_pool_bytes, **pool_choice.table})
    pool_tier = _create_tier(pool_choice, plugins, faults, cleanup)
    backing = {
        name: create_backing_tier(config, choice, plugins, faults, cleanup) for name, choice in backing_choices.items()
    }
    recorder = Recorder(pool_choice.name, EventDelivery(plugins.observers(), faults))
    cleanup.callback(recorder.events.flush)
    limits = {"max_age_seconds": config.max_age_seconds, "tenant_share": config.tenant_share}
    index = Index(pool_choice.name, pool_tier, EvictionOrder(policy, faults), recorder, **limits)
    pool = Pool(index, Tickets(config.hold_seconds, clock), recorder, faults, config.retain_share)
    tiers = None
    if backing:
        from kvplug.core.backing.tiers import BackingTiers  # only now, since asyncio is slow to import

        for name, sealed in backing.items():
            share_pool_with_tier(name, sealed.tier, pool_tier)
        tiers = cleanup.enter_context(closing(BackingTiers(backing, pool, recorder, config.backing)))
    service = Service(State(pool, Registry(pool_tier.footprint), recorder, tiers))
    if config.max_age_seconds:
        cleanup.enter_context(closing(ExpiryThread(service.state)))
    if tiers:
        cleanup.callback(_flush, service, drain_seconds)
    return service


def share_pool_with_tier(name: str, tier: BackingTier, pool: PoolTier) -> None:
    # A virtual subclass, made with `register`, inherits no optional method.
    descriptor = pool.memory_descriptor() if hasattr(pool, "memory_descriptor") else None
    with starting(f"giving tier {name!r} the pool"):
        tier.register_memory(pool.memory())
        if descriptor is not None and implements(tier, "share_pool"):
            tier.share_pool(pool.memory(), descriptor)


def set_tenant_share(tier: BackingTier, share: float | None) -> None:
    if implements(tier, "set_tenant_share"):
        tier.set_tenant_share(share)


def _flush(service: Service, seconds: float) -> None:
    flushed = threading.Event()
    service.start(calls.Flush(), lambda _: flushed.set())
    flushed.wait(seconds)


def _tier_names(config: Config) -> dict[str, Choice]:
    named, seen = {}, Counter[str]()
    for choice in choices_of(config, "tiers"):
        seen[choice.name] += 1
        named[choice.name if seen[choice.name] == 1 else f"{choice.name}-{seen[choice.name]}"] = choice
    return named


def choose_tiers(config: Config, plugins: Plugins) -> tuple[Choice, dict[str, Choice]]:
    """The pool, and the backing tiers by name."""
    for_workers = worker_tier_choice(config, plugins)
    pool, backing = _IDLE_TIER if for_workers and for_workers.is_first else _DEFAULT_TIER, {}
    for position, (name, choice) in enumerate(_tier_names(config).items()):
        if plugins.provider(Kind.TIER, choice).attach is None:
            backing[name] = choice
        elif position == 0:
            pool = choice
        else:
            raise ConfigError(f"{choice}: tier {choice.name!r} can only come first")
    return pool, backing


def create_backing_tier(
    config: Config,
    choice: Choice,
    plugins: Plugins,
    faults: Faults,
    cleanup: ExitStack,
    factory: str = "create",
    *,
    only_headers: bool = False,
) -> SealedTier:
    """Creates a tier with its codec and encryption. With `only_headers`, the encryption keys need not be set."""
    encryption = None
    if key_variables(choice) and not only_headers:
        from kvplug.core.backing.encryption import Encryption  # only now, since cryptography is slow to import

        encryption = Encryption(read_keys(choice))
    closer = cleanup.enter_context(ExitStack())
    tier = _create_tier(replace(choice, reserved=TIER_KEYS), plugins, faults, closer, factory)
    if not isinstance(tier, BackingTier):
        raise PluginError(f"{choice}: {choice.name!r} made a pool tier (DirectTier), so its provider needs `attach`")
    if config.tenant_share and factory == "create":
        with starting(f"{choice}: setting the tenants' share"):
            set_tenant_share(tier, config.tenant_share)
    preferred_codec = getattr(tier, "default_codec", BackingTier.default_codec)
    codec = codec_of(config, choice, NO_CODEC if isinstance(tier, WorkerReadTier) else preferred_codec)
    return SealedTier(
        tier,
        codec.name,
        _create_codec(tier, codec, plugins),
        decoders(plugins),
        encryption=encryption,
        max_age_seconds=config.max_age_seconds,
        find_unlabelled=config.backing.find_unlabelled,
        close=closer.close,
    )


def _create_tier(choice: Choice, plugins: Plugins, faults: Faults, cleanup: ExitStack, factory: str = "create") -> Any:
    tier = plugins.create(Kind.TIER, choice, factory)
    cleanup.callback(close_tier, choice.name, tier, faults)
    return tier


def _create_codec(tier: BackingTier, choice: Choice, plugins: Plugins) -> Codec:
    codec: Codec = plugins.create(Kind.CODEC, choice)
    if len(choice.name.encode()) > CODEC_NAME_BYTES:
        raise PluginError(f"{choice}: a codec's name may have at most {CODEC_NAME_BYTES} bytes")
    if isinstance(tier, WorkerReadTier) and choice.name != NO_CODEC:
        raise ConfigError(f"{choice}: workers read this tier as it is, so its codec can only be {NO_CODEC!r}")
    return codec


def decoders(plugins: Plugins) -> Callable[[str], Codec]:
    """Returns a function from a codec's name to the codec.

    Stored chunks may use any installed codec, not only the config's.
    """

    @cache
    def decoder(name: str) -> Any:
        try:
            return plugins.create(Kind.CODEC, Choice(name, {}, place="a stored chunk"))
        except KVPlugError as error:
            raise UnknownFormatError(f"its codec {name!r} is not available ({error})") from None

    return decoder


def close_tier(name: str, tier: PoolTier | BackingTier, faults: Faults) -> None:
    def close() -> None:
        with faults.contained(f"closing tier {name!r}"):
            tier.close()

    if isinstance(tier, PoolTier):
        return close()
    # A backing tier's `close` may hang, so it runs on a thread that is abandoned after a moment.
    with faults.contained(f"closing tier {name!r}"):
        thread = threading.Thread(target=close, name=f"kvplug closing {name}", daemon=True)
        thread.start()
        thread.join(_CLOSE_SECONDS)
