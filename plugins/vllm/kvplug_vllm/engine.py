"""Reads vLLM's config into the adapter's own terms."""

import logging
import re
from typing import Any

from kvplug_vllm import releases
from kvplug_vllm.facts import Engine
from kvplug_vllm.internals import interface
from kvplug_vllm.kinds import read_groups
from kvplug_vllm.plugin import TESTED_VERSIONS
from kvplug_vllm.settings import settings_of, settings_of_groups, weights_of

with interface():
    import vllm
    from vllm import envs
    from vllm.platforms import current_platform

log = logging.getLogger("kvplug")


def read_engine(config: Any, kv_config: Any) -> Engine:
    if releases.IS_NIGHTLY or not vllm.__version__.startswith(tuple(f"{version}." for version in TESTED_VERSIONS)):
        log.warning("kvplug-vllm is tested with vLLM %s, not %s", ", ".join(TESTED_VERSIONS), vllm.__version__)
    with interface():
        transfer, media = config.kv_transfer_config, config.model_config.multimodal_config
        return Engine(
            id=f"{transfer.engine_id} {config.instance_id}",
            deployment=re.sub(r"(_dp\d+)+$", "", transfer.engine_id),
            weights=weights_of(config),
            settings=settings_of(config) | settings_of_groups(kv_config),
            groups=read_groups(config, kv_config),
            lookahead=releases.lookahead(config),
            names_media=bool(config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb)),
            loads=transfer.is_kv_consumer,
            saves=transfer.is_kv_producer,
            recomputes_failed_loads=transfer.kv_load_failure_policy == "recompute",
            extra_config=transfer.kv_connector_extra_config,
            # On a GPU, a save that starts at once shares the link with the copy of the sampled tokens. But an engine
            # core in the caller's process takes no step after the last answer, so delayed saves would never start.
            delays_saves=not current_platform.is_cpu() and envs.VLLM_ENABLE_V1_MULTIPROCESSING,
            replicas=_local_replicas(config.parallel_config),
            is_first_replica=not config.parallel_config.data_parallel_rank_local,
            hosts=config.parallel_config.nnodes_within_dp,
            may_span_hosts=may_span_hosts(config),
            max_running=config.scheduler_config.max_num_seqs,
            max_step_tokens=config.scheduler_config.max_num_batched_tokens,
            # The first of the served names, which vLLM's metrics also use.
            served_name=str(config.model_config.served_model_name or ""),
            steps_alone=config.parallel_config.data_parallel_size == 1,
        )


def may_span_hosts(config: Any) -> bool:
    parallel = config.parallel_config
    return bool(parallel.world_size > 1 and (parallel.nnodes_within_dp > 1 or parallel.use_ray))


def _local_replicas(parallel: Any) -> int:
    if parallel.data_parallel_size > 1 or parallel.data_parallel_external_lb:
        return max(int(parallel.data_parallel_size_local), 1)
    # vLLM tells each replica of a dense model that it is alone. Only this limit still shows how many replicas there
    # are, and it counts those on all hosts.
    return int(parallel.elastic_ep_max_dp_size)
