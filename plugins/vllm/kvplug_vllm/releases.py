"""How vLLM's releases differ. The other modules are written for 0.35, and ask here for whatever differs from it.

Each difference goes by the release's number, not by whether a name exists: if a later release renames something that
the keys need, that must be an error, not a default.
"""

import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import vllm
from vllm import envs

import kvplug
from kvplug_vllm.plugin import TESTED_VERSIONS

OLDEST, NEWEST = (int(TESTED_VERSIONS[at].removeprefix("0.")) for at in (0, -1))


def number_of(version: str) -> int:
    """Returns the release's number, such as 35 for "0.35.1".

    A build with no tag calls itself 0.1. Like 1.0, it counts as newer than every tested release.
    """
    found = re.match(r"0\.(\d+)", version)
    number = int(found[1]) if found and int(found[1]) > 1 else NEWEST + 1
    if number < OLDEST:
        raise kvplug.PluginError(f"kvplug-vllm needs vLLM {TESTED_VERSIONS[0]} or later, not {version}")
    return number


RELEASE = number_of(vllm.__version__)
IS_NIGHTLY = ".dev" in vllm.__version__

# The hooks, settings and variables that kvplug uses and some releases lack. `_SINCE` gives the first release that has
# each, and `_UNTIL` the last.
_SINCE = {
    "unregister_kv_caches": 33,
    "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT": 33,
    "speculative_config.disable_lookahead_block_hashes": 33,
    "kv_cache_access": 34,
    "may_load_async": 34,
    "skip_reading_external_kv": 34,
    "supports_lookahead_block_hashes": 34,
    "speculative_config.draft_decode_context_parallel_size": 34,
    "speculative_config.speculator_options": 34,
    "VLLM_FP8_MOE_REQUANT": 34,
    "VLLM_FP8_MOE_REQUANT_ACT": 34,
    "on_kv_cache_ready": 35,
    "segments": 35,  # earlier schedulers lack what it takes to compute the gaps between them
    "supports_transfer_polling": 35,
    "keep_decode_resume_state": 35,
    "lora_config.enable_embedding_modules": 35,
    "speculative_config.subfolder": 35,
    "cache_config.sliding_window_cache_dtype": 36,
}
_UNTIL = {
    "VLLM_ROCM_AITER_MEGA_MOE_FUSE_SHARED_EXPERTS": 32,
    "VLLM_MARLIN_INPUT_DTYPE": 33,
    "speculative_config.use_heterogeneous_vocab": 33,
    "speculative_config.disable_eagle_block_drop": 34,
    "speculative_config.disable_lookahead_block_hashes": 34,
}


def has(name: str) -> bool:
    return _SINCE.get(name, OLDEST) <= RELEASE <= _UNTIL.get(name, RELEASE)


def setting(path: str, owner: Any, default: Any) -> Any:
    """Reads a setting, or gives `default` if this release lacks it. A nightly may have the next release's settings."""
    name = path.rpartition(".")[2]
    if has(path):
        return getattr(owner, name)
    return getattr(owner, name, default) if IS_NIGHTLY else default


# The config


def lookahead(config: Any) -> int:
    """How many later tokens a draft model's KV at one position depends on.

    Before 0.35, `num_hash_lookahead_tokens` is missing, or may be 0 with a connector, although the KV depends on them.
    """
    return int(config.num_hash_lookahead_tokens if RELEASE >= 35 else config.num_prefill_lookahead_tokens)


def attends_both_ways(kv_config: Any) -> bool:
    """Whether some layers are not causal.

    Before 0.35, vLLM turns its prefix cache off for such layers. Later releases decide by the model.
    """
    return RELEASE < 35 and any(
        getattr(spec, "non_causal", False) for group in groups(kv_config) for spec in group.distinct_specs
    )


def check_sleep(config: Any) -> None:
    """Refuses sleep mode where vLLM could unmap the blocks during a copy.

    An engine core in its own process sleeps only when all copies have ended. Any other needs `unregister_kv_caches` to
    tell kvplug.
    """
    can_sleep = config.model_config.enable_sleep_mode or config.model_config.enable_cumem_allocator
    if can_sleep and not has("unregister_kv_caches") and not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
        raise _refusal("sleep mode or the cumem allocator with VLLM_ENABLE_V1_MULTIPROCESSING=0", 33)


def check_neighbours(connector: Any) -> None:
    """Refuses, in a worker, a MultiConnector in which another connector also sends a handshake.

    Before 0.35, MultiConnector hands its first child's handshake to all its children.
    """
    from vllm.distributed import kv_transfer
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1

    if RELEASE < 35 and kv_transfer.has_kv_transfer_group():
        for other in getattr(kv_transfer.get_kv_transfer_group(), "_connectors", ()):
            kind = type(other)
            if other is not connector and kind.get_handshake_metadata is not KVConnectorBase_V1.get_handshake_metadata:
                raise _refusal(
                    f"a MultiConnector that also has {kind.__name__}, whose workers send a handshake too", 35
                )


def _refusal(what: str, since: int) -> kvplug.ConfigError:
    return kvplug.ConfigError(f"on vLLM {vllm.__version__}, kvplug cannot serve {what}; use vLLM 0.{since} or later")


# Groups of layers


def groups(kv_config: Any) -> list[Any]:
    """Returns vLLM's groups, each with the attributes of 0.35's `KVCacheGroup`."""
    if RELEASE < 35:
        return [_group_from_spec(group) for group in kv_config.kv_cache_groups]
    if RELEASE > 35:
        pairs = zip(kv_config.kv_cache_groups, kv_config.global_kv_cache_groups, strict=True)
        return [_StageGroup(group, whole) for group, whole in pairs]
    return list(kv_config.kv_cache_groups)


class _StageGroup:
    """A group of 0.36 or later, where the specs of the other pipeline stages' layers are kept apart from the group."""

    def __init__(self, group: Any, whole: Any) -> None:
        self._group, self.distinct_specs = group, tuple(whole.kv_cache_specs.values())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


def _group_from_spec(group: Any) -> SimpleNamespace:
    """Before 0.35, a group has one spec or a wrapper of several, and a spec's class says how its blocks are kept."""
    from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    whole = group.kv_cache_spec
    by_layer = whole.kv_cache_specs if isinstance(whole, UniformTypeKVCacheSpecs) else {}
    specs = tuple(by_layer.values()) or (whole,)
    first = specs[0]  # the scheduler manages the group by its first spec
    manager = KVCacheSpecRegistry.get_manager_class(first, group.role)
    has_window = manager.__name__ == "SlidingWindowManager"
    return SimpleNamespace(
        layer_names=group.layer_names,
        kv_cache_specs={layer: by_layer.get(layer, whole) for layer in group.layer_names},
        distinct_specs=specs,
        block_size=first.block_size,
        dcp_sharded=first.dcp_sharded,
        manager_cls=manager,
        manager_config=SimpleNamespace(params=first),
        prefix_cacheable=whole.prefix_cacheable,
        prefix_replay_tokens=whole.prefix_replay_tokens,
        sliding_window_reach=first.sliding_window - 1 + first.extra_retained_tokens if has_window else 0,
        host_resident=group.host_resident,
        enable_kv_transfer=group.enable_kv_transfer,
    )


# The scheduler


def kv_hints(request: Any) -> Any:
    """Returns the request's `kv_hints`, or None on a release that has none."""
    return getattr(request, "kv_hints", None)


def may_load(request: Any) -> bool:
    return not (request.skip_reading_external_kv if RELEASE >= 34 else request.skip_reading_prefix_cache)


def admitted(output: Any) -> list[str]:
    """Lists the requests that start or resume in a step. The older model runner lists the resumed ones separately."""
    resumed = output.scheduled_cached_reqs.resumed_req_ids if RELEASE < 34 else ()
    return [*(request.req_id for request in output.scheduled_new_reqs), *resumed]


def cached_tokens(manager: Any) -> Callable[[Any], int]:
    """A function that says how much of a request vLLM's own prefix cache has, and changes nothing."""
    if RELEASE >= 34:
        return manager.get_num_cached_tokens  # type: ignore[no-any-return]
    may_look, find = manager.prefix_cache_lookup_enabled, manager.coordinator.find_longest_cache_hit
    return lambda request: find(request.block_hashes, request.num_tokens - 1)[1] if may_look(request) else 0


def cache_only_hashed_blocks(manager: Any) -> None:
    """Makes a release before 0.35 stop caching a request's blocks where its hashes end, as later releases do.

    A load by layer hides the request's hashes, so that no other request can hit its blocks before they are known good.
    """
    if RELEASE >= 35:
        return
    cache_blocks, hash_tokens = manager.coordinator.cache_blocks, manager.block_pool.hash_block_size

    def cache_hashed_blocks(request: Any, tokens: int) -> Any:
        return cache_blocks(request, min(tokens, len(request.block_hashes) * hash_tokens))

    manager.coordinator.cache_blocks = cache_hashed_blocks


def event_builders(pool: Any, build: Any) -> tuple[Any, Any]:
    """Returns two functions: one builds a `BlockStored` with its lookahead, and one makes a block's extra keys."""
    if RELEASE < 34:  # with a connector, these releases' hashes cover no later tokens
        from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

        return build if RELEASE < 33 else partial(build, lookahead_token_ids=None), generate_block_hash_extra_keys
    later_tokens = pool.get_lookahead_token_ids if pool.num_hash_lookahead_tokens else None

    def build_with_lookahead(request: Any, **fields: Any) -> Any:
        size = fields["block_size"]
        ends = range(fields["start_token_idx"] + size, fields["end_token_idx"] + 1, size)
        return build(request, **fields, lookahead_token_ids=later_tokens and [later_tokens(request, at) for at in ends])

    return build_with_lookahead, pool.generate_event_extra_keys
