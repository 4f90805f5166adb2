"""What the backend imports from SGLang, and all that it reads of the running engine but its pools."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sglang

import kvplug
from kvplug.connector import Weights
from kvplug_sglang.plugin import TESTED_VERSIONS
from kvplug_sglang.settings import settings_of, weights_of

log = logging.getLogger("kvplug")


try:
    from sglang.srt import runtime_context
    from sglang.srt.configs.model_config import ModelImpl
    from sglang.srt.environ import envs
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
    from sglang.srt.mem_cache import hicache_storage
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.model_loader.utils import get_resolved_model_impl

    Storage: Any = hicache_storage.HiCacheStorage
    Result = hicache_storage.PoolTransferResult
    slots_per_key = hicache_storage.l3_page_span
    _observe_weight_load = SchedulerWeightUpdaterManager._observe_weight_load
    _weight_update_error = SchedulerWeightUpdaterManager._weight_update_error
    _parse_extra_config = HybridCacheController.parse_storage_backend_extra_config
except (ImportError, AttributeError) as error:
    raise kvplug.PluginError(
        f"SGLang {sglang.__version__} lacks an interface that kvplug-sglang needs ({error}). "
        f"It is tested with SGLang {', '.join(TESTED_VERSIONS)}"
    ) from error

_OWN_RUN = secrets.token_hex(16)


@dataclass(frozen=True)
class Engine:
    name: str
    run: str
    """The same in all of its processes on this host, and in no other engine."""
    weights: list[Weights]
    settings: Mapping[str, Any]
    spans_hosts: bool
    local_ranks: int
    """How many ranks, of all its replicas, share this host's pool."""


def read_engine() -> Engine:
    if not sglang.__version__.startswith(tuple(f"{version}." for version in TESTED_VERSIONS)):
        log.warning("kvplug-sglang is tested with SGLang %s, not %s", ", ".join(TESTED_VERSIONS), sglang.__version__)
    given = runtime_context.get_context().resolved_server_args_dict()
    # A backend that is attached to a running engine cannot know which updates the weights have had.
    launched = runtime_context.get_server_args()
    at_launch = is_launched_with_kvplug(launched)
    try:
        weights, settings = weights_of(given, at_launch), settings_of(given, launched, envs, sglang.__version__)
    except (KeyError, AttributeError) as error:
        # It may have been renamed, and still change the KV.
        raise kvplug.PluginError(
            f"SGLang {sglang.__version__} lacks a setting that kvplug-sglang puts in its keys ({error}). "
            f"It is tested with SGLang {', '.join(TESTED_VERSIONS)}"
        ) from error
    return Engine(
        name=given["model_path"],
        run=os.environ.get("SGLANG_RUN_ID", _OWN_RUN),
        weights=weights,
        settings=settings,
        spans_hosts=given["nnodes"] > 1,
        local_ranks=max(given["tp_size"] * given["pp_size"] * given["dp_size"] // given["nnodes"], 1),
    )


def is_launched_with_kvplug(server_args: Any) -> bool:
    module = _parse_extra_config(server_args.hicache_storage_backend_extra_config)[0].get("module_path")
    return bool((server_args.hicache_storage_backend, module) == ("dynamic", __package__))


def why_off() -> str | None:
    """Why no prefix may be reused, if none may. `launch` catches most cases before SGLang makes a backend."""
    given = runtime_context.get_context().resolved_server_args_dict()
    # A decode server has no radix cache because it does no prefill. It may still save its answers.
    if given["disable_radix_cache"] and given["disaggregation_mode"] != "decode":
        return "SGLang has turned its radix cache off for this model or these settings"
    model = runtime_context.process_model_config()
    if model.is_multimodal and get_resolved_model_impl(model) == ModelImpl.TRANSFORMERS:
        return "SGLang turns its radix cache off for a multimodal model on its transformers backend"
    return None


def is_per_rank(name: str, pool: Any) -> bool:
    """Even in a model whose other pools are the same on all ranks."""
    return name == "mamba" or (name in ("draft", "draft_swa") and isinstance(pool, MHATokenToKVPoolHost))


class _Updates:
    """SGLang tells a backend nothing when the weights change, so two steps that updates go through are wrapped."""

    count = 0
    manager: Any = None


def weights_state() -> str | None:
    """None while they are those that the engine was launched with. The same on all ranks."""
    version = runtime_context.get_serving().weight_version
    if not _Updates.count and version == runtime_context.get_server_args().weight_version:
        return None
    # During a session a trainer may write them directly.
    return f"{_Updates.count} {getattr(_Updates.manager, '_session', None) is not None} {version}"


def _beginning(manager: Any, *arguments: Any, **more: Any) -> Any:
    if not (error := _weight_update_error(manager, *arguments, **more)):
        if not _Updates.count:
            log.warning("the weights may change, so from now on this engine shares no KV with others or later runs")
        _Updates.count, _Updates.manager = _Updates.count + 1, manager
    return error


@contextmanager
def _loading(manager: Any, source: str) -> Iterator[None]:
    # Twice, so that pages which are written in the middle belong to neither the old weights nor the new.
    _Updates.count += 1
    try:
        with _observe_weight_load(manager, source):
            yield
    finally:
        _Updates.count += 1


SchedulerWeightUpdaterManager._weight_update_error = _beginning
SchedulerWeightUpdaterManager._observe_weight_load = _loading
