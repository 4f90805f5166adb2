"""LMCache's config keys, and what takes their place in kvplug."""

from fnmatch import fnmatchcase

NO_EQUIVALENT = "no equivalent"

# Patterns, with spaces between them. The first that matches counts.
_EQUIVALENTS = {
    "chunk_size": "`chunk_tokens`",
    "local_cpu": "the pool is always on, as the `cpu` entry of `tiers`",
    "max_local_cpu_size": 'set `size`, with a unit as in "40GiB", or the `size` of the `cpu` entry of `tiers`',
    "local_disk": "the `path` of a `disk` entry of `tiers`",
    "max_local_disk_size": 'the `size` of a `disk` entry of `tiers`, with a unit as in "500GiB"',
    "remote_url": "a `valkey`, `s3` or `mooncake` entry of `tiers`",
    "remote_serde": "a tier's `codec`, which is lossless: `lz4` or `none`",
    "gds_path": "the `path` of a `gds` entry of `tiers`",
    "use_gds": "`cufile` in a `gds` entry of `tiers`",
    "save_unfull_chunk discard_partial_chunks": "`tails = true` keeps the last partial chunk",
    "cache_policy": "`eviction`, which is `lru` or `reuse`",
    "pre_caching_hash_algorithm": "`hasher`, which is `sha256` or `blake3`",
    "lookup_timeout_ms": "`lookup_seconds`",
    "blocking_timeout_secs": "`backing.call_seconds`",
    "pin_timeout_sec": "`hold_seconds`",
    "numa_mode": "`numa_nodes` in the `cpu` entry of `tiers`",
    "enable_lazy_memory_allocator lazy_memory_*": "`prefault = false` in the `cpu` entry of `tiers`",
    "extra_config": "each entry of `tiers` has options of its own",
    "save_decode_cache": "generated tokens are always saved",
    "enable_async_loading": "loads are always asynchronous",
    "use_layerwise": "no key; docs/vllm.md says when loads go by layer",
    "min_retrieve_tokens": "no key; `skip_slow_tiers` skips a load that is slower than computing",
    "enable_blending blend_*": "segments, with `segment_marker` and `segment_recompute_tokens`; see docs/segments.md",
    "enable_pd enable_xpyd pd_* enable_nixl nixl_* transfer_channel": (
        "no key; for prefill and decode, use `kvplug launch-args vllm --role`"
    ),
    "enable_p2p p2p_*": "no key; hosts share KV through a `valkey`, `s3` or `mooncake` entry of `tiers`",
    "enable_controller controller_* lmcache_instance_id lmcache_worker_*": (
        "no controller; use `kvplug status` and `kvplug clear`"
    ),
    "internal_api_server_*": "the `metrics` entry of `plugins` serves /metrics and /health",
    "enable_kv_events": "no key; turn on vLLM's `--kv-events-config`",
    "enable_chunk_statistics chunk_statistics_*": "the `trace` entry of `plugins`, and `kvplug simulate`",
    "mp_host mp_port lmcache.mp.*": "`server`, the address of `kvplug serve`",
    "storage_plugins remote_storage_plugins external_backends": "an installed tier is named in `tiers`",
    "local_cpu_* reserve_local_cpu_size local_disk_* gds_* cufile_buffer_size weka_path maru_* "
    "retrieve_locations store_location external_lookup_client py_enable_gc priority_limit hit_miss_ratio "
    "*plugin_locations lookup_server_worker_ids enable_scheduler_bypass_lookup script_allowed_imports "
    "pin_check_interval_sec remote_config_url use_gpu_connector_v3 *hidden_state* cost_aware_* "
    "audit_actual_remote_url use_native lmcache.*": NO_EQUIVALENT,
}


def equivalent_of(key: str) -> str | None:
    """kvplug's equivalent of an LMCache key, or None for any other key. The key may have vLLM's prefix `lmcache.`."""
    spellings = key, key.removeprefix("lmcache.")
    for patterns, equivalent in _EQUIVALENTS.items():
        if any(fnmatchcase(spelling, pattern) for pattern in patterns.split() for spelling in spellings):
            return equivalent
    return None
