"""Hooks in SGLang's launcher, which run before any weights load, and whether kvplug is used or not."""

import logging
import secrets
from typing import Any

log = logging.getLogger("kvplug")

STAYING_OFF = "kvplug stays off, and will load and save nothing: %s"
RUN_ATTRIBUTE = "_kvplug_run"


def add_hooks() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # With kvplug's flags, the first step would refuse a radix cache that SGLang itself has turned off. The second step
    # comes later, and turns the radix cache off for more models.
    steps = "sglang.srt.arg_groups"
    HookRegistry.register(f"{steps}.kv_cache_hook.handle_cache_compatibility", _before, HookType.AROUND)
    HookRegistry.register(f"{steps}.model_hook.handle_model_capability_adjustments", _after, HookType.AROUND)
    HookRegistry.register(f"{steps}.validation_hook.check_server_args", _on_launch, HookType.AROUND)


def _on_launch(step: Any, server_args: Any) -> None:
    step(server_args)
    # Ray's actors get the arguments from the launcher, but not its environment.
    setattr(server_args, RUN_ATTRIBUTE, secrets.token_hex(16))
    if server_args.hicache_storage_backend != "dynamic":
        return
    import kvplug

    try:
        from kvplug_sglang.internals import check_launch
    except kvplug.PluginError:
        if __package__ in (server_args.hicache_storage_backend_extra_config or ""):
            raise
        return  # it is another backend, or a file names it; if that is kvplug, the backend raises this later
    check_launch(server_args)


def _before(step: Any, server_args: Any) -> None:
    _drop_backend_without_radix_cache(server_args)
    step(server_args)


def _after(step: Any, server_args: Any) -> None:
    step(server_args)
    _drop_backend_without_radix_cache(server_args)


def _drop_backend_without_radix_cache(server_args: Any) -> None:
    if server_args.hicache_storage_backend != "dynamic" or server_args.disable_radix_cache:
        return  # not kvplug, or the user's own flags conflict
    from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view

    resolved = resolving_view(server_args)
    if not (resolved.disable_radix_cache and resolved.enable_hierarchical_cache):
        return
    from kvplug_sglang.internals import is_launched_with_kvplug

    # A decode server has no radix cache because it does no prefill, not because reuse is unsound.
    if resolved.disaggregation_mode == "decode" or not is_launched_with_kvplug(server_args):
        return
    step = [step for step, fields in server_args._resolved_overrides if fields.get("disable_radix_cache")][-1]  # noqa: SLF001
    log.warning(STAYING_OFF, f"SGLang has turned its radix cache off, in {step.strip('_')}")
    declare_resolution(
        server_args,
        "kvplug",
        enable_hierarchical_cache=False,
        hicache_storage_backend=None,
        hicache_host_memory_mode="cache",
    )
