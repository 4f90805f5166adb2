"""Gives a running service the backing tiers and limits of a new config. The pool and its chunks stay."""

from contextlib import ExitStack, closing
from typing import NamedTuple

from msgspec.structs import replace

from kvplug.assembly import (
    check_plugins,
    choose_tiers,
    create_backing_tier,
    set_tenant_share,
    share_pool_with_tier,
    worker_tier_choice,
)
from kvplug.config import Choice, Config
from kvplug.config.encryption_keys import read_keys
from kvplug.config.schema import Settings
from kvplug.core.backing.names import Names
from kvplug.core.backing.sealed import SealedTier
from kvplug.core.backing.tiers import BackingTiers
from kvplug.core.expiry import ExpiryThread
from kvplug.core.pool.limits import change_limits
from kvplug.core.service import Service
from kvplug.plugins import Plugins

_LIMITS = ("max_age_seconds", "tenant_share")
_RELOADED = ("tiers", "backing", *_LIMITS, "retain_share", "drain_seconds", "log_level", "log_format")


class Reloaded(NamedTuple):
    changed: list[str]
    needs_restart: list[str]
    """The settings that differ in the new config, but keep their old values until a restart."""


class Reloader:
    """Call it from one thread at a time, and never from the thread that answers requests."""

    def __init__(self, config: Config, plugins: Plugins, service: Service, cleanup: ExitStack) -> None:
        self.config = config
        """The config that is in effect."""
        self._plugins, self._state, self._cleanup = plugins, service.state, cleanup
        self._pool, self._choices = choose_tiers(config, plugins)
        backing = service.state.backing
        self._tiers = {tier.name: tier.sealed for tier in backing.in_use.tiers} if backing else {}
        self._expires = config.max_age_seconds is not None
        cleanup.callback(self._close)

    def apply(self, new: Config) -> Reloaded:
        """Raises KVPlugError, and changes nothing, if the config is wrong or one of its tiers does not start."""
        check_plugins(new)
        old, (pool, backing_choices) = self.config, choose_tiers(new, self._plugins)
        # The pool's entry, if there is one, comes first.
        new = replace(
            new,
            tiers=[
                *old.tiers[: len(old.tiers) - len(self._choices)],
                *new.tiers[len(new.tiers) - len(backing_choices) :],
            ],
        )
        differing = [key for key in Settings.__struct_fields__ if getattr(new, key) != getattr(old, key)]
        fixed = self._fixed_by_workers(new)
        taken = [key for key in differing if key in _RELOADED and key not in fixed]
        config = replace(old, **{key: getattr(new, key) for key in taken})
        choices = choose_tiers(config, self._plugins)[1]
        if "tiers" in taken and _described(choices) == _described(self._choices):
            taken.remove("tiers")

        if self._state.backing:
            self._state.backing.admin.check_not_clearing()
        self._use(config, self._start_tiers(choices, config))
        self.config, self._choices = config, choices
        left = [key for key in differing if key not in _RELOADED or key in fixed]
        is_same_pool = (pool.name, pool.table) == (self._pool.name, self._pool.table)
        return Reloaded(taken, left if is_same_pool else [*left, "the pool"])

    def _fixed_by_workers(self, new: Config) -> tuple[str, ...]:
        """The settings that cannot be reloaded because workers read a tier themselves.

        Workers get them only on connecting.
        """
        was, now = (worker_tier_choice(config, self._plugins) for config in (self.config, new))
        before, after = (it and (it.name, it.options, it.is_first) for it in (was, now))
        return (*(_LIMITS if was else ()), *(["tiers"] if before != after else []))

    def _start_tiers(self, choices: dict[str, Choice], config: Config) -> dict[str, SealedTier]:
        """Starts the new and changed tiers.

        A tier whose size shrinks evicts at once, which cannot be undone. So tiers that are in use start last, when no
        other tier can fail any more.
        """

        def start_order(name: str) -> tuple[bool, bool]:
            if (old := self._choices.get(name)) is None:
                return False, False
            return True, {**choices[name].table, "size": 0} == {**old.table, "size": 0}

        for choice in choices.values():
            read_keys(choice)
        with ExitStack() as on_failure:
            tiers = {
                name: self._tier_for(name, choices[name], config, on_failure)
                for name in sorted(choices, key=start_order)
            }
            on_failure.pop_all()
        return {name: tiers[name] for name in choices}

    def _tier_for(self, name: str, choice: Choice, config: Config, on_failure: ExitStack) -> SealedTier:
        if name in self._choices and _described({name: choice}) == _described({name: self._choices[name]}):
            return self._tiers[name]
        sealed = create_backing_tier(config, choice, self._plugins, self._state.pool.faults, on_failure)
        share_pool_with_tier(name, sealed.tier, self._state.pool.index.tier)
        return sealed

    def _use(self, config: Config, tiers: dict[str, SealedTier]) -> None:
        state, retired = self._state, [sealed for sealed in self._tiers.values() if sealed not in tiers.values()]
        for sealed in tiers.values():
            sealed.max_age_seconds = config.max_age_seconds
            if config.backing.find_unlabelled != self.config.backing.find_unlabelled:
                sealed.names = Names(sealed.tier, config.backing.find_unlabelled)
            with state.pool.faults.contained("setting a tier's tenant share"):
                set_tenant_share(sealed.tier, config.tenant_share)
        self._tiers = tiers
        if state.backing:
            state.backing.replace(tiers, config.backing, config.drain_seconds).result()
        elif tiers:
            backing = BackingTiers(tiers, state.pool, state.recorder, config.backing)
            with state.pool.lock:
                state.backing = backing
        for sealed in retired:
            sealed.close()
        change_limits(state.pool, config.max_age_seconds, config.tenant_share, config.retain_share)
        if config.max_age_seconds and not self._expires:
            self._cleanup.enter_context(closing(ExpiryThread(state)))
            self._expires = True

    def _close(self) -> None:
        if self._state.backing:
            self._state.backing.close()
        for sealed in self._tiers.values():
            sealed.close()


def _described(choices: dict[str, Choice]) -> list[tuple[str, str, object]]:
    """The choices in a form to compare, without their places in the config file."""
    return [(name, choice.name, choice.table) for name, choice in choices.items()]
