"""The active plugins of one cache."""

import inspect
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import pluggy

from kvplug import hookspecs
from kvplug.config import Choice
from kvplug.core.errors import ConfigError, PluginError, suggestion
from kvplug.core.events import Observer
from kvplug.core.eviction import EvictionPolicy
from kvplug.core.faults import Faults, starting
from kvplug.core.tiers import BackingTier, Codec, DirectTier
from kvplug.plugins.discovery import Installed

_HOOKS = [name for name in vars(hookspecs) if name.startswith("kvplug_")]
_RUN_TIME_HOOKS = {"kvplug_lookup", "kvplug_store", "kvplug_retrieve", "kvplug_events"}


class Kind(Enum):
    """What a config can choose: the hook that offers it, and what its provider must create."""

    HASHER = "kvplug_hashers", Callable
    TIER = "kvplug_tiers", (DirectTier, BackingTier)
    CODEC = "kvplug_codecs", Codec
    EVICTION_POLICY = "kvplug_eviction_policies", EvictionPolicy
    ENGINE = "kvplug_engines", hookspecs.Engine

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Plugins:
    def __init__(self) -> None:
        self._installed = Installed()
        self._manager = pluggy.PluginManager("kvplug")
        self._manager.add_hookspecs(hookspecs)
        self._active: dict[object, object] = {}  # by what the entry point loaded

    @property
    def hook(self) -> pluggy.HookRelay:
        return self._manager.hook

    def add_core(self, implementations: object) -> None:
        self._manager.register(implementations, "kvplug core")

    def activate(self, choices: Sequence[Choice]) -> None:
        """Start the wrappers and observers of the config's `plugins` list."""
        # pluggy calls the last registered first.
        for choice in reversed(choices):
            if sum(other.name == choice.name for other in choices) > 1:
                raise ConfigError(f"{choice}: plugin {choice.name!r} is listed twice")
            if not _RUN_TIME_HOOKS & self._hooks_of(self._plugin(choice, listed=True)):
                raise PluginError(f"{choice}: {choice.name!r} wraps and observes nothing, so it is not for `plugins`")

    def create(self, kind: Kind, choice: Choice) -> Any:
        hook, product = kind.value
        plugin = self._plugin(choice, listed=False)
        with starting(f"{choice}: asking plugin {choice.name!r} for its offers"):
            offers = [offer for result in self._only(plugin, hook)() for offer in result]
            provider = next((offer for offer in offers if offer.name == choice.name), None)
        if provider is None:
            raise PluginError(f"{choice}: plugin {choice.name!r} offers no {kind} of that name")
        with starting(f"{choice}: creating {kind} {choice.name!r}"):
            options = choice.options(provider.options)
            try:
                created = provider.create(options)
            except ConfigError as error:
                raise type(error)(f"{choice}: {error}") from None
        if not isinstance(created, product):
            raise PluginError(f"{choice}: {choice.name!r} made a {type(created).__name__}, which is no {kind}")
        return created

    def observers(self) -> dict[str, Observer]:
        """One caller for each, since in a shared call one exception would silence the rest."""

        def observer(plugin: object) -> Observer:
            call = self._only(plugin, "kvplug_events")
            return lambda events: call(events=events)

        return {impl.plugin_name: observer(impl.plugin) for impl in reversed(self.hook.kvplug_events.get_hookimpls())}

    def close(self, faults: Faults) -> None:
        while self._active:
            loaded, plugin = self._active.popitem()
            if plugin is not loaded and hasattr(plugin, "close"):
                with faults.contained(f"closing plugin {self._manager.get_name(plugin)!r}"):
                    plugin.close()

    def _plugin(self, choice: Choice, listed: bool) -> object:
        loaded = self._installed.load(choice)
        if loaded not in self._active:
            with starting(f"{choice}: starting plugin {choice.name!r}"):
                self._active[loaded] = _instance(loaded, choice if listed else Choice(choice.name, {}))
                self._manager.register(self._active[loaded], choice.name)
            self._check_implementations(self._active[loaded], choice)
        return self._active[loaded]

    def _check_implementations(self, plugin: object, choice: Choice) -> None:
        """pluggy accepts all of these in silence."""
        for caller in self._manager.get_hookcallers(plugin) or ():
            function = next(impl.function for impl in caller.get_hookimpls() if impl.plugin is plugin)
            parameters = inspect.signature(function).parameters.values()
            if not caller.has_spec():
                problem = f"is no hook; {suggestion(caller.name, _HOOKS)}"
            elif inspect.iscoroutinefunction(function):
                problem = "is async, and would never be awaited"
            elif any(parameter.default is not parameter.empty for parameter in parameters):
                problem = "has an argument with a default, which versions of pluggy treat differently"
            else:
                continue
            raise PluginError(f"{choice}: in plugin {choice.name!r}, {caller.name} {problem}")

    def _hooks_of(self, plugin: object) -> set[str]:
        return {caller.name for caller in self._manager.get_hookcallers(plugin) or ()}

    def _only(self, plugin: object, hook: str) -> pluggy.HookCaller:
        return self._manager.subset_hook_caller(hook, self._manager.get_plugins() - {plugin})


def _instance(loaded: Any, choice: Choice) -> object:
    """A module is its own plugin. A class is instantiated for each cache, with its `Options` if it declares any."""
    is_class = inspect.isclass(loaded)
    if is_class and hasattr(loaded, "Options"):
        return loaded(choice.options(loaded.Options))
    choice.options(hookspecs.NoOptions)
    return loaded() if is_class else loaded
