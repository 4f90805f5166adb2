"""The active plugins of one cache."""

import inspect
from collections.abc import Callable, Sequence
from enum import Enum, Flag, auto
from typing import Any

import pluggy

from kvplug import hookspecs
from kvplug.config import Choice
from kvplug.core.errors import ConfigError, PluginError, suggestion
from kvplug.core.events import Observer
from kvplug.core.eviction import EvictionPolicy
from kvplug.core.faults import Faults, starting
from kvplug.core.tiers import BackingTier, Codec, Mover, PoolTier
from kvplug.plugins.discovery import Installed

_HOOKS = [name for name in vars(hookspecs) if name.startswith("kvplug_")]


class Side(Flag):
    """Which process this is. An embedded cache is both."""

    ENGINE = auto()
    SERVICE = auto()


_SIDES = {
    **dict.fromkeys(["kvplug_lookup", "kvplug_store", "kvplug_retrieve"], Side.ENGINE),
    "kvplug_events": Side.SERVICE,
}


class Kind(Enum):
    """What a config can choose: the hook that offers it, and what its provider must create."""

    HASHER = "kvplug_hashers", Callable
    TIER = "kvplug_tiers", (PoolTier, BackingTier)
    CODEC = "kvplug_codecs", Codec
    EVICTION_POLICY = "kvplug_eviction_policies", EvictionPolicy
    ENGINE = "kvplug_engines", hookspecs.Engine

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Plugins:
    def __init__(self) -> None:
        self._installed = Installed()
        self._manager = _new_manager()
        self._instances: dict[str, Any] = {}

    @property
    def hook(self) -> pluggy.HookRelay:
        return self._manager.hook

    def add_core(self, implementations: object) -> None:
        self._manager.register(implementations, "kvplug core")

    def activate(self, choices: Sequence[Choice], side: Side) -> None:
        """Starts the plugins in the config's `plugins` list that have a hook to run on this side."""
        # pluggy calls the last registered first.
        for choice in reversed(choices):
            if sum(other.name == choice.name for other in choices) > 1:
                raise ConfigError(f"{choice}: plugin {choice.name!r} is listed twice")
            loaded = self._installed.load(choice, "plugin")
            sides = [_SIDES.get(hook) for hook in _checked_hooks(self._manager, loaded, choice)]
            if not any(sides):
                raise PluginError(f"{choice}: {choice.name!r} wraps and observes nothing, so it is not for `plugins`")
            options = choice.options(
                getattr(loaded, "Options", hookspecs.NoOptions) if inspect.isclass(loaded) else hookspecs.NoOptions
            )
            if any(its_side and its_side in side for its_side in sides):
                with starting(f"{choice}: starting plugin {choice.name!r}"):
                    self._manager.register(self._instance(choice.name, loaded, options), choice.name)

    def create(self, kind: Kind, choice: Choice, factory: str = "create") -> Any:
        """Creates what `choice` names.

        `factory` is the provider's field to call; if that is None, `create` is called.
        """
        provider = self.provider(kind, choice)
        with starting(f"{choice}: creating {kind} {choice.name!r}"):
            options = choice.options(provider.options)
            try:
                created = (getattr(provider, factory) or provider.create)(options)
            except ConfigError as error:
                raise type(error)(f"{choice}: {error}") from None
        if not isinstance(created, kind.value[1]):
            raise PluginError(f"{choice}: {choice.name!r} made a {type(created).__name__}, which is no {kind}")
        return created

    def attach(self, choice: Choice, descriptors: list[int]) -> Mover:
        """Makes the `Mover` for a pool that lives in another process."""
        if (attach := self.provider(Kind.TIER, choice).attach) is None:
            raise PluginError(f"{choice}: {choice.name!r} cannot be used from another process")
        with starting(f"{choice}: attaching to {choice.name!r}"):
            return attach(descriptors)

    def offers(self, choice: Choice) -> list[str]:
        """The kinds of provider and the hooks that a plugin has. This imports the plugin, but starts nothing."""
        hooks = _checked_hooks(self._manager, self._installed.load(choice, "plugin"), choice)
        kinds = [kind for kind in Kind if kind.value[0] in hooks]
        offered = [
            str(kind) for kind in kinds if any(offer.name == choice.name for offer in self._offers(kind, choice))
        ]
        if not (found := offered + [f"hook {hook}" for hook in hooks if hook in _SIDES]):
            raise PluginError(f"{choice}: plugin {choice.name!r} implements no hook, or offers nothing of that name")
        return found

    def observers(self) -> dict[str, Observer]:
        """One function for each observer. In a shared call, one observer's exception would skip the others."""

        def observer(plugin: object) -> Observer:
            call = self._manager.subset_hook_caller("kvplug_events", self._manager.get_plugins() - {plugin})
            return lambda events: call(events=events)

        return {impl.plugin_name: observer(impl.plugin) for impl in reversed(self.hook.kvplug_events.get_hookimpls())}

    def close(self, faults: Faults) -> None:
        while self._instances:
            name, plugin = self._instances.popitem()
            if hasattr(plugin, "close"):
                with faults.contained(f"closing plugin {name!r}"):
                    plugin.close()

    def _instance(self, name: str, loaded: Any, options: object) -> object:
        """A module is its own plugin. A class is instantiated for each cache, with its `Options` if it has any."""
        if not isinstance(loaded, type):
            return loaded
        self._instances[name] = loaded(options) if hasattr(loaded, "Options") else loaded()
        return self._instances[name]

    def provider(self, kind: Kind, choice: Choice) -> hookspecs.Provider[Any]:
        for offer in self._offers(kind, choice):
            if offer.name == choice.name:
                return offer
        raise PluginError(f"{choice}: plugin {choice.name!r} offers no {kind} of that name")

    def _offers(self, kind: Kind, choice: Choice) -> list[hookspecs.Provider[Any]]:
        loaded = self._installed.load(choice, str(kind))
        if inspect.isclass(loaded):
            raise PluginError(f"{choice}: {choice.name!r} is a class, and only a module can offer a {kind}")
        # Use a separate manager, so that choosing a provider does not activate the module's wrappers and observers.
        manager = _new_manager()
        _checked_hooks(manager, loaded, choice)
        with starting(f"{choice}: asking plugin {choice.name!r} for its offers"):
            manager.register(loaded, choice.name)
            offers = [offer for found in getattr(manager.hook, kind.value[0])() for offer in found]
            if strays := [offer for offer in offers if not isinstance(offer, hookspecs.Provider)]:
                raise TypeError(f"{strays[0]!r} is no kvplug.Provider")
            return offers


def _new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("kvplug")
    manager.add_hookspecs(hookspecs)
    return manager


def _checked_hooks(manager: pluggy.PluginManager, plugin: Any, choice: Choice) -> list[str]:
    """The hooks that a module or class implements.

    Raises PluginError for mistakes that pluggy would accept silently.
    """
    hooks = []
    for attribute in dir(plugin):
        if (marks := manager.parse_hookimpl_opts(plugin, attribute)) is None:
            continue
        function, hook = getattr(plugin, attribute), marks.get("specname") or attribute
        is_wrapper = marks.get("wrapper") or marks.get("hookwrapper")
        if hook not in _HOOKS:
            problem = f"is no hook; {suggestion(hook, _HOOKS)}"
        elif inspect.iscoroutinefunction(function):
            problem = "is async, and would never be awaited"
        elif any(
            parameter.default is not parameter.empty for parameter in inspect.signature(function).parameters.values()
        ):
            problem = "has an argument with a default, which versions of pluggy treat differently"
        elif hook in _SIDES and inspect.isgeneratorfunction(function) and not is_wrapper:
            problem = "yields, so it needs `wrapper=True`"
        elif hook in _SIDES and (marks.get("trylast") or marks.get("tryfirst")):
            problem = "asks for a place in line, which only the config decides"
        else:
            hooks.append(hook)
            continue
        raise PluginError(f"{choice}: in plugin {choice.name!r}, {hook} {problem}")
    return hooks
