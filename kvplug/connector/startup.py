"""What every adapter decides in the same way when its engine starts."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from kvplug.client.cache import Cache, runtime_of
from kvplug.client.weights import WeightFiles
from kvplug.config import Config
from kvplug.config.advice import about_unknown_keys
from kvplug.config.loading import merge_sources
from kvplug.config.schema import TOP_LEVEL_KEYS
from kvplug.core.errors import ConfigError, InputError, UnavailableError
from kvplug.core.sizes import format_size
from kvplug.core.status import Status

log = logging.getLogger("kvplug")

_ENGINE_KEYS = (
    "size",
    "require_server",
    "revision",
    "model_name",
    "fingerprint",
    "tp_shards",
    "tails",
    "segment_recompute_tokens",
    "segment_marker",
)


class Weights(NamedTuple):
    """Where a model's weights are. The first three fields are the arguments of `WeightFiles.find`."""

    name: str
    revision: str | None = None
    cache_dir: str | None = None
    from_files: bool = True
    """False if the engine uses random weights, or gets them from another process."""


def inline_config(inline: Mapping[str, Any]) -> Config:
    """Read the config from the settings that an engine passes to its adapter.

    The settings are either the config itself, or have `config`, which names a file. With neither, KVPLUG_CONFIG names
    the file. A few keys may also be given beside a file: `size`, `require_server`, `revision`, `model_name`,
    `fingerprint`, `tp_shards`, `tails` and the settings of segments.
    """
    valid = [*TOP_LEVEL_KEYS, "config"]
    if unknown := [key for key in inline if key not in valid]:
        raise ConfigError(f"config: {about_unknown_keys(unknown, valid)}")
    own = {key: inline[key] for key in _ENGINE_KEYS if key in inline}
    settings = {key: value for key, value in inline.items() if key not in ("config", *_ENGINE_KEYS)}
    if settings and "config" in inline:
        raise ConfigError(f"`config` names a file, so these belong in it: {', '.join(sorted(settings))}")
    loaded = merge_sources(settings or inline.get("config"), own)
    for warning in loaded.warnings:
        _warn_once(warning)
    return loaded.config


@functools.cache
def _warn_once(warning: str) -> None:
    """Logs each warning once, although an adapter reads its config in many of the engine's hooks."""
    log.warning("%s", warning)


def revision_of(config: Config, weights: Iterable[Weights], run: str) -> str:
    """Return the revision to register: the config's `revision`, or else a fingerprint of the weights' files.

    If the files cannot be read, the revision is made from `run`, which must be unique to this run of the engine.
    """
    if config.revision is not None:
        return config.revision
    try:
        return "+".join(_fingerprint(each, config.fingerprint == "content") for each in weights)
    except InputError as error:
        log.warning("%s, so no other engine or later run will reuse this KV. Set `revision` to name them.", error)
        return f"run {run}"


def warn_if_pool_is_small(cache: Cache, kv_bytes: int) -> None:
    """Log a warning if the pool is smaller than the engine's own cache.

    Call it once for each engine. `kv_bytes` is the room that the engine's whole cache would take in the pool.
    """
    where = "the server's config" if cache.config.server else "kvplug's config"
    _with_status(cache, functools.partial(_warn_if_pool_is_small, kv_bytes, where))


def _warn_if_pool_is_small(kv_bytes: int, where: str, status: Status) -> None:
    if (pool_bytes := status.tiers[0].capacity_bytes or 0) < kv_bytes:
        size = f"{-(-2 * kv_bytes // 1024**3)}GiB"
        log.warning(
            "the pool (%s) is smaller than the engine's own KV cache (%s), so it will seldom have what the engine has "
            'lost. If the host has the memory, give the cpu tier a larger size in %s: "tiers": [{"type": "cpu", '
            '"size": "%s"}]',
            format_size(pool_bytes),
            format_size(kv_bytes),
            where,
            size,
        )


def warn_if_not_shared(cache: Cache, name: str, revision: str) -> None:
    """Log a warning if another engine seems to serve the same model under other keys.

    Call it once for each engine, after the engine has registered.
    """
    _with_status(cache, functools.partial(_warn_if_not_shared, name, revision))


def _warn_if_not_shared(name: str, revision: str, status: Status) -> None:
    models = status.models
    # The latest to register is this engine.
    if (own := next((m for m in reversed(models) if (m.name, m.revision) == (name, revision)), None)) and own.differs:
        log.warning("model %s shares no KV with another engine: %s", name, own.differs)


def _with_status(cache: Cache, check: Callable[[Status], None]) -> None:
    """Runs the check now, or when the server appears if the engine has started without it."""
    with suppress(UnavailableError):
        runtime_of(cache).service.with_status(check)


def _fingerprint(weights: Weights, content: bool) -> str:
    if not weights.from_files:
        raise InputError(f"the weights of {weights.name!r} are not known to be those in its files")
    files = WeightFiles.find(weights.name, revision=weights.revision, cache_dir=weights.cache_dir)
    return files.fingerprint(content=content)
