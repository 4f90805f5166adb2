"""Opens the cache, and registers the engine with it, in the same way in every process."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import kvplug
from kvplug.connector import check_plugins, inline_config, revision_of
from kvplug_vllm.facts import Engine
from kvplug_vllm.internals import from_all_ranks
from kvplug_vllm.settings import without_paths

log = logging.getLogger("kvplug")


def check_config(extra_config: Mapping[str, Any]) -> None:
    """Checks the config in vLLM's front end.

    A missing file is only a warning, since the front end may run on another host than its engines.
    """
    file = extra_config.get("config") or os.environ.get("KVPLUG_CONFIG")
    try:
        config = inline_config(extra_config)
    except kvplug.ConfigError as error:
        if not isinstance(file, str) or os.path.exists(os.path.expanduser(file)):
            raise
        log.warning("%s. The engine will not start unless its workers can read it.", error)
        return
    if config.server is None:  # otherwise the tiers are the server's, and need not be installed here
        check_plugins(config)


def open_cache(engine: Engine, kv_bytes: int) -> kvplug.Cache:
    config = inline_config(engine.extra_config)
    return kvplug.Cache(config, private_server=f"vllm {engine.deployment}", engine_kv_bytes=kv_bytes)


class SharedNames(NamedTuple):
    """The names of this run and of its weights, on which the workers of all hosts have agreed."""

    run: str
    revision: str

    @classmethod
    def of(cls, engine: Engine) -> "SharedNames":
        """Agrees on the names with the other workers. Every worker must call this, since it may wait for them all."""
        gather = from_all_ranks if engine.may_span_hosts else lambda own: [own]
        run, revision = gather(engine.id)[0], ""
        try:
            revision = revision_of(inline_config(engine.extra_config), engine.weights, run)
        finally:
            # Copies of the same weights can have different fingerprints, and each rank's KV depends on all of them.
            revisions = gather(revision)
        return cls(run, "+".join(dict.fromkeys(revisions)))


@dataclass(frozen=True)
class Identity:
    """What all the ranks of an engine must agree on."""

    name: str
    revision: str
    settings: Mapping[str, Any]
    chunk_tokens: int
    instance: str
    has_tails: bool = False

    @classmethod
    def of(cls, engine: Engine, cache: kvplug.Cache, shared: SharedNames) -> "Identity":
        chunk_tokens = engine.chunk_tokens(cache.config.chunk_tokens)
        name, settings = cache.config.model_name or engine.weights[0].name, engine.settings
        if cache.config.model_name:
            # A revision that the operator gave may not cover the draft model. So the draft's path is dropped only if a
            # fingerprint takes its place.
            settings = without_paths(settings, of_draft=cache.config.revision is None)
        has_tails = cache.config.tails and chunk_tokens > engine.block_unit
        return cls(name, shared.revision, settings, chunk_tokens, shared.run, has_tails)

    def register(
        self,
        cache: kvplug.Cache,
        kv: Mapping[str, kvplug.PagedKV | kvplug.Layout],
        rank: kvplug.Rank,
        served_name: str,
        set_apart: str = "",
    ) -> kvplug.Model:
        return cache.register(
            self.name,
            revision=self.revision,
            kv=kv,
            engine="vllm",
            settings=self.settings,
            rank=rank,
            chunk_tokens=self.chunk_tokens,
            instance=self.instance,
            set_apart=set_apart,
            served_name=served_name,
        )
