"""The models for which kvplug stays off because reusing KV would be wrong, and the setups that it refuses."""

from collections.abc import Iterator
from typing import Any

import kvplug
from kvplug.connector import inline_config
from kvplug_vllm import releases, slices
from kvplug_vllm.facts import Engine
from kvplug_vllm.internals import interface
from kvplug_vllm.plugin import SCHEDULER_CLASS

with interface():
    from vllm import envs
    from vllm.platforms import CpuArchEnum, current_platform

_MODELS_WITHOUT_REUSE = {
    "HrmTextForCausalLM": "its prompt attends in both directions",
    "UnlimitedOCRForCausalLM": "the KV of its answers does not follow from the tokens before them",
}
_BACKENDS_WITHOUT_INVARIANT_REUSE = ("FLASHINFER", "TRITON_MLA")


def why_off(config: Any, kv_config: Any = None) -> str | None:
    """Returns why this engine may reuse no prefix, or None if it may.

    Some reasons show only in a worker that has loaded the model. vLLM does not record whether the user or vLLM turned
    its prefix cache off, so this repeats vLLM's conditions.
    """
    with interface():
        if kv_config is not None and not kv_config.kv_cache_groups:
            return "this engine has no KV cache"
        reason = next(_reasons(config), None)
        if not reason and kv_config is not None and releases.attends_both_ways(kv_config):
            return "some of this model's layers attend in both directions"
        return reason


def _reasons(config: Any) -> Iterator[str]:
    model = config.model_config
    if config.is_mm_encoder_only:
        yield "this engine runs only the encoder of media"
    if reason := _MODELS_WITHOUT_REUSE.get(model.architecture):
        yield f"vLLM turns its prefix cache off for {model.architecture}, since {reason}"
    if config.diffusion_config or not getattr(model.hf_text_config, "is_causal", True):
        yield "this model's tokens attend to later ones, so the KV of a prefix depends on what follows"
    # For a model with no attention the prefix cache is only off by default, and a user may turn it on.
    if not model.is_prefix_caching_supported and (model.pooler_config or not config.cache_config.enable_prefix_caching):
        kind = "way of pooling" if model.pooler_config else f"kind of model ({model.attn_type})"
        yield f"vLLM turns its prefix cache off for this {kind}"
    if current_platform.is_cpu() and current_platform.get_cpu_architecture() == CpuArchEnum.RISCV:
        yield "vLLM turns its prefix cache off on RISC-V"
    if _has_reference_mla(config):
        yield "vLLM turns its prefix cache off for MLA on a CPU without AMX, whose kernels cannot continue a prefix"
    if envs.VLLM_BATCH_INVARIANT:
        for layer in config.compilation_config.static_forward_context.values():
            backend = layer.get_attn_backend().get_name() if hasattr(layer, "get_attn_backend") else None
            if backend in _BACKENDS_WITHOUT_INVARIANT_REUSE:
                yield f"vLLM turns its prefix cache off for {backend} with VLLM_BATCH_INVARIANT"


def _has_reference_mla(config: Any) -> bool:
    """Whether MLA runs on CPU kernels that cannot continue a prefix.

    vLLM then turns chunked prefill off too, which tells this case from --no-enable-prefix-caching on a CPU with AMX.
    """
    continues_prefixes = config.cache_config.enable_prefix_caching or config.scheduler_config.enable_chunked_prefill
    return bool(current_platform.is_cpu() and config.model_config.use_mla and not continues_prefixes)


def has_our_scheduler(config: Any) -> bool:
    given = config.scheduler_config.scheduler_cls
    return bool(given == SCHEDULER_CLASS or getattr(given, "__module__", None) == "kvplug_vllm.steps")


def may_load_by_layer(config: Any, engine: Engine) -> bool:
    """Whether this engine may load by layer.

    It may not if the wait would hold up other replicas or stages, or if a layer runs outside the forward pass.
    """
    if not (has_our_scheduler(config) and engine.recomputes_failed_loads):
        return False
    parallel, (group, *others) = config.parallel_config, engine.groups
    is_alone = parallel.pipeline_parallel_size == parallel.data_parallel_size == 1 and not parallel.use_ubatching
    is_plain = not (others or group.window or group.recurrent or config.speculative_config)
    return bool(is_alone and is_plain and not config.aux_output_config.enabled)


def check_setup(config: Any) -> None:
    parallel = config.parallel_config
    with interface():
        releases.check_sleep(config)
        if shards := inline_config(config.kv_transfer_config.kv_connector_extra_config).tp_shards:
            slices.check_setup(config, shards)
        if parallel.prefill_context_parallel_size > 1:
            raise refusal("prefill context parallelism")
        if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
            raise refusal("external_launcher: each rank has a scheduler, and their lookups could disagree")


def refusal(what: str) -> kvplug.ConfigError:
    return kvplug.ConfigError(f"kvplug cannot serve {what}")
