"""Every hook, with its contract.

A plugin is the module or class behind an entry point of the group `kvplug`. It is imported only if the config uses the
entry point's name, and may then implement any of these hooks by marking functions with `@kvplug.hookimpl`.
Implementations are not `async`, and their arguments have no defaults. Only a module can offer providers. The other
hooks are called only on the plugins that the config lists under `plugins`. docs/plugins.md has examples.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import pluggy

from kvplug.core.events import Event
from kvplug.core.eviction import EvictionPolicy
from kvplug.core.keys import Hasher, Keys
from kvplug.core.tiers import BackingTier, Codec, Mover, PoolTier, WorkerReadTier

PLUGIN_API = 1
"""The version of these contracts. A plugin states the one that it was written for as its own `PLUGIN_API`."""

hookspec = pluggy.HookspecMarker("kvplug")
hookimpl = pluggy.HookimplMarker("kvplug")

T_co = TypeVar("T_co", covariant=True)


class NoOptions(msgspec.Struct):
    """The options of a provider that has none."""


@dataclass(frozen=True)
class Provider(Generic[T_co]):
    """A tier, codec, hasher, eviction policy or engine that a config can choose. `name` is its entry point's name.

    `create` gets the config's table as an instance of `options`, in which `kvplug.Size` and `pathlib.Path` fields are
    already parsed and resolved. It raises `kvplug.ConfigError` for a setting that it cannot meet.
    """

    name: str
    create: Callable[[Any], T_co]
    options: type[msgspec.Struct] = NoOptions
    attach: Callable[[list[int]], Mover] | None = None
    """For a `PoolTier`: makes a worker's `Mover` from the descriptors of `share`.

    They stay open while the mover lives.
    """
    in_worker: Callable[[Any], WorkerReadTier] | None = None
    """For a `WorkerReadTier`: makes a worker's own instance from the same options."""
    for_commands: Callable[[Any], BackingTier] | None = None
    """For a backing tier that changes its store when it starts: makes an instance that does not.

    Commands such as `kvplug verify` and `kvplug clear` use that instance.
    """


@dataclass(frozen=True)
class DemoAnswer:
    """One question, answered with and without the cache. Times are to the first token."""

    question: str
    answer: str
    prompt_tokens: int
    reused_tokens: int
    seconds_with: float
    seconds_without: float
    agrees: bool
    scene: str = "prefix"
    """"prefix", or "segments" if the prompt has documents in a new order."""
    approximate_tokens: int = 0
    """How many of the reused tokens came from segments. If any did, the answer may differ."""


@dataclass(frozen=True)
class Demo:
    """What `kvplug demo` was asked for. None leaves the choice to the engine's plugin."""

    config: Any
    model: str | None
    document: str | None
    questions: Sequence[str] | None
    document_tokens: int
    answer_tokens: int
    segments: bool = False
    """Whether to add the scene with documents in a new order."""


@dataclass(frozen=True)
class Engine:
    """What an engine's adapter adds to the command line."""

    demo: Callable[[Demo], Iterable[DemoAnswer]] | None = None
    launch_args: Callable[[Path | None], list[str] | str] | None = None
    """From a config file's absolute path, makes what turns kvplug on: the engine's flags, or its own config's text."""
    distribution: str | None = None
    """The engine's package, for `kvplug doctor`."""
    tested_versions: tuple[str, ...] = ()
    """The beginnings of the engine's versions that the adapter was tested with, such as "0.35"."""
    launch_args_by_role: Mapping[str, Callable[[Path | None], list[str] | str]] = field(
        default_factory=dict, compare=False
    )
    """Like `launch_args`, for each role that the engine can have in a fleet, such as "prefill"."""


class Request:
    """A lookup, store or retrieve that is about to run, over the tokens [start, end) of a prompt."""

    def __init__(self, model: str, keys: Keys, start: int, end: int) -> None:
        self._model, self._keys, self._start, self._end = model, keys, start, end

    @property
    def model(self) -> str:
        return self._model

    @property
    def keys(self) -> Keys:
        return self._keys

    @property
    def tenant(self) -> str:
        """The `kvplug.tenant_label` of the request's salt, or "" if it has none."""
        return self._keys.tenant

    @property
    def start(self) -> int:
        return self._start

    @property
    def end(self) -> int:
        return self._end

    def shorten(self, end: int) -> None:
        """End the request at the last chunk boundary at or before the token `end`. A larger `end` changes nothing."""
        if end < self._end:
            self._end = max(self._start, int(end) - int(end) % self._keys.chunk_tokens)

    def veto(self) -> None:
        """Cancel the request, so that its result is 0 tokens."""
        self._end = self._start


# These hooks run at start-up. An exception, or a provider of the wrong kind, stops the start with a PluginError.


@hookspec
def kvplug_hashers() -> Iterable[Provider[Hasher]]:
    """Offer hash functions, for the `hasher` setting.

    A name is part of every key, so its function must never change.
    """
    raise NotImplementedError


@hookspec
def kvplug_tiers() -> Iterable[Provider[PoolTier | BackingTier]]:
    """Offer tiers, for the `tiers` list. Each entry of the list is created once, and closed with the cache."""
    raise NotImplementedError


@hookspec
def kvplug_codecs() -> Iterable[Provider[Codec]]:
    """Offer encodings, for a backing tier's `codec`. The name is stored with each chunk, and chooses its decoder."""
    raise NotImplementedError


@hookspec
def kvplug_eviction_policies() -> Iterable[Provider[EvictionPolicy]]:
    """Offer policies, for the `eviction` setting. One instance orders all the chunks of the first tier."""
    raise NotImplementedError


@hookspec
def kvplug_engines() -> Iterable[Provider[Engine]]:
    """Offer engines to the command line. Import the engine itself only inside the functions offered."""
    raise NotImplementedError


# In the engine's process and on the caller's thread, once a request, in the order of the config's `plugins`.
#
# An implementation may shorten or veto the request, and returns None. The core's own comes last and returns the
# operation's future, which a `wrapper=True` implementation gets from its `yield`, may watch, and returns. The caller
# always gets that same future: a plugin cannot claim bytes that were not copied. An exception is counted and logged,
# and if the core has not run yet the result is 0 tokens. The engine is waiting, so nothing here may block.


@hookspec(firstresult=True)
def kvplug_lookup(request: Request) -> object:
    """Wrap, shorten or veto a lookup. The future gives a `Hit`, which only the caller may release."""


@hookspec(firstresult=True)
def kvplug_store(request: Request) -> object:
    """Wrap, shorten or veto a store or a `put`, for instance to admit only long prompts."""


@hookspec(firstresult=True)
def kvplug_retrieve(request: Request) -> object:
    """Wrap, shorten or veto a retrieve or a `get`."""


# This hook runs in the service's process, on a thread of its own.


@hookspec
def kvplug_events(events: Sequence[Event]) -> None:
    """Observe what the service did, in order. Ignore kinds of event that you do not know.

    An exception is counted and logged, and other observers still run. If observers fall far behind, events are dropped
    and counted: the service never waits for them.
    """
