"""Everything that the backend imports from SGLang or reads from the running engine, except for its pools."""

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
from kvplug_sglang import releases
from kvplug_sglang.launch import RUN_ATTRIBUTE
from kvplug_sglang.rope import refuse_long_rope
from kvplug_sglang.settings import settings_of, weights_of

log = logging.getLogger("kvplug")

releases.check_supported()
try:
    from sglang.srt import runtime_context
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.configs.model_config import AttentionArch, ModelImpl
    from sglang.srt.environ import envs
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
    from sglang.srt.mem_cache import hicache_storage
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.model_loader.utils import get_resolved_model_impl

    Storage: Any = hicache_storage.HiCacheStorage
    Result = hicache_storage.PoolTransferResult
    _observe_weight_load = SchedulerWeightUpdaterManager._observe_weight_load
    _parse_extra_config = HybridCacheController.parse_storage_backend_extra_config
    _ = SchedulerWeightUpdaterManager._session, Storage.on_host_pools_registered
    releases.check_interfaces()
except (ImportError, AttributeError) as error:
    raise releases.lacking("an interface that kvplug-sglang needs", error) from error

_OWN_RUN = secrets.token_hex(16)


@dataclass(frozen=True)
class Placement:
    """How much of the engine is on this host. SGLang gives each host whole stages, or a part of one."""

    spans_hosts: bool
    ranks: int
    """The ranks on this host, over all data-parallel replicas."""
    stages: int
    ranks_per_stage: int
    """The ranks of one replica in each stage on this host."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Placement":
        hosts, tp_size, pp_size = given["nnodes"], given["tp_size"], given["pp_size"]
        return cls(
            spans_hosts=hosts > 1,
            ranks=max(tp_size * pp_size * given["dp_size"] // hosts, 1),
            stages=max(pp_size // hosts, 1),
            ranks_per_stage=max(tp_size // max(hosts // pp_size, 1), 1),
        )


@dataclass(frozen=True)
class Engine:
    path: str
    served_name: str
    run: str
    """An id that is the same in all of the engine's processes on this host, and differs for every other engine."""
    weights: list[Weights]
    settings: Mapping[str, Any]
    placement: Placement
    is_decode_worker: bool


def check_launch(server_args: Any) -> None:
    """Refuses unsupported settings before the weights load.

    The backend checks again, since it may be attached later.
    """
    given = server_args.resolved_dict()
    if given["hicache_storage_backend"] is None or not is_launched_with_kvplug(server_args):
        return
    with _reading_settings():
        settings_of(given, server_args, envs, sglang.__version__, releases.optional_settings())
        model = model_config_of(server_args)
        refuse_long_rope(model)
        attention_ranks = given["tp_size"] // (given["attn_dp_size"] * given["attn_cp_size"])
        if model.attention_arch == AttentionArch.MLA and attention_ranks > Placement.of(given).ranks_per_stage:
            releases.check_replicated_kv_across_hosts()


def read_engine() -> Engine:
    releases.warn_if_untested()
    given, launched = runtime_context.get_context().resolved_server_args_dict(), runtime_context.get_server_args()
    with _reading_settings():
        return Engine(
            path=given["model_path"],
            served_name=given["served_model_name"],
            run=_run_of(launched),
            # A backend that is attached to a running engine cannot know which updates the weights have had.
            weights=weights_of(given, is_launched_with_kvplug(launched)),
            settings=settings_of(given, launched, envs, sglang.__version__, releases.optional_settings()),
            placement=Placement.of(given),
            is_decode_worker=given["disaggregation_mode"] == "decode",
        )


def check_model() -> None:
    with _reading_settings():
        refuse_long_rope(runtime_context.process_model_config())


@contextmanager
def _reading_settings() -> Iterator[None]:
    try:
        yield
    except (KeyError, AttributeError) as error:
        # The setting may only have been renamed, and may still change the KV.
        raise releases.lacking("a setting that kvplug-sglang reads", error) from error


def _run_of(launched: Any) -> str:
    # Ray's Python interface does not set `use_ray`, but its actors record a step of their own.
    if not (launched.use_ray or any(step.startswith("ray.") for step, _ in launched._resolved_overrides)):
        return os.environ.get("SGLANG_RUN_ID", _OWN_RUN)
    # An actor has no SGLANG_RUN_ID, or that of the engine which started the Ray cluster.
    if run := getattr(launched, RUN_ATTRIBUTE, None):
        return str(run)
    raise kvplug.ConfigError(
        "under Ray, kvplug needs its SGLang plugin in the launcher, to tell which ranks belong together: "
        "install kvplug-sglang there, and list `kvplug` in SGLANG_PLUGINS if you set that"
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


def is_multi_head_draft(name: str, pool: Any) -> bool:
    return name in ("draft", "draft_swa") and isinstance(pool, MHATokenToKVPoolHost)


class _Updates:
    """SGLang tells a backend nothing when the weights change, so loads and update sessions are watched."""

    count = 0


def weights_state() -> str | None:
    """A name for the weights' present state, equal on all ranks. None while they are still those of the launch."""
    version = runtime_context.get_serving().weight_version
    if not _Updates.count and version == runtime_context.get_server_args().weight_version:
        return None
    return f"{_Updates.count} {version}"


def _note_update() -> None:
    if not _Updates.count:
        log.warning("the weights may change, so from now on this engine shares no KV with others or later runs")
    _Updates.count += 1


def _set_attribute(manager: Any, name: str, value: Any) -> None:
    # During a session a trainer may write the weights directly. The methods that open and close one cannot be wrapped,
    # since SGLang may have bound them before it imports a backend.
    if name == "_session" and (value is None) != (getattr(manager, name, None) is None):
        _note_update()
    object.__setattr__(manager, name, value)


@contextmanager
def _loading(manager: Any, source: str) -> Iterator[None]:
    # Noted before and after, so that pages written during the load count for neither the old weights nor the new.
    _note_update()
    try:
        with _observe_weight_load(manager, source):
            yield
    finally:
        _note_update()


SchedulerWeightUpdaterManager.__setattr__ = _set_attribute
SchedulerWeightUpdaterManager._observe_weight_load = _loading
