"""The front door."""

import math
from collections.abc import Mapping
from typing import Any

from kvplug.client.groups import KV, bound_sources, layouts_of
from kvplug.client.model import Model
from kvplug.client.runtime import Runtime
from kvplug.config import Config, ConfigSource, load_config
from kvplug.core.errors import InputError, checked_int, checked_str
from kvplug.core.keys import canonical
from kvplug.core.layout import Rank
from kvplug.core.namespace import Identity, Registration
from kvplug.core.status import Status


class Cache:
    """A KV cache, from a mapping, the path of a file, a `Config`, or else KVPLUG_CONFIG or the defaults.

    It and its models are safe from several threads.
    """

    def __init__(self, config: ConfigSource = None) -> None:
        self._runtime = Runtime(load_config(config))

    @property
    def config(self) -> Config:
        return self._runtime.config

    def register(
        self,
        name: str,
        *,
        revision: str,
        kv: KV,
        engine: str = "",
        settings: Mapping[str, Any] | None = None,
        rank: Rank | None = None,
        chunk_tokens: int | None = None,
        align_tokens: int = 1,
        instance: str = "",
    ) -> Model:
        """Register one rank of a model. Only registrations that agree in everything but `instance` share KV.

        `kv` is a `PagedKV`, or a `Layout` to which memory is bound later, or several groups of either by name.
        `revision` must change when the weights do. `settings` is whatever else changes the KV, as JSON values:
        attention backend, quantisation, RoPE overrides, a draft model.
        `chunk_tokens`, or else the config's, is rounded up to a multiple of `align_tokens` and of every block size.
        `instance` tells apart engines of several ranks that are registered alike but differ in layout.
        """
        runtime = self._runtime
        runtime.check_open()
        if not isinstance(rank, Rank | None):
            raise InputError(f"rank must be a kvplug.Rank, not {type(rank).__name__}")
        identity = Identity(
            name=checked_str("name", name),
            revision=checked_str("revision", revision),
            engine=checked_str("engine", engine),
            settings=_canonical_settings(settings),
            hasher=self.config.hasher,
        )
        groups = layouts_of(kv)
        hint = self.config.chunk_tokens if chunk_tokens is None else checked_int("chunk_tokens", chunk_tokens, 1)
        unit = math.lcm(checked_int("align_tokens", align_tokens, 1), *(group.block_size for group in groups.values()))
        registration = Registration(
            identity=identity,
            chunk_tokens=hint + -hint % unit,
            groups=groups,
            rank=rank or Rank(),
            instance=checked_str("instance", instance),
        )
        sources = bound_sources(kv, runtime.copier)
        return Model(runtime, runtime.open_session(registration), sources)

    def flush(self) -> None:
        """Wait for the stores and retrieves begun so far, and for the writes to lower tiers."""
        self._runtime.flush()

    def status(self) -> Status:
        self._runtime.check_open()
        return self._runtime.service.status()

    def close(self) -> None:
        """Finish the stores and retrieves that have begun, then free the pool. Closing twice is harmless."""
        self._runtime.close()

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _canonical_settings(settings: Mapping[str, Any] | None) -> str:
    if not isinstance(settings, Mapping | None):
        raise InputError(f"settings must be a mapping, not {type(settings).__name__}")
    try:
        return canonical(dict(settings or {})).decode("utf-8", "surrogatepass")
    except (TypeError, ValueError) as error:
        raise InputError(f"settings must hold only JSON values: {error}") from None
