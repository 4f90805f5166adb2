"""What a hit needs of each kind of KV that vLLM declares, and which kinds are refused."""

import math
from dataclasses import replace
from typing import Any, Literal

from kvplug_vllm import releases
from kvplug_vllm.facts import Group
from kvplug_vllm.internals import interface
from kvplug_vllm.support import refusal

_IN_HOST_MEMORY = "its KV lies in host memory, outside vLLM's blocks"

# The keys are the names of vLLM's manager classes. A subclass may keep other blocks than its parent, so only exact
# names count.
SERVED: dict[str, Literal["full", "window", "draft window", "chunked", "recurrent", "scratch"]] = {
    "FullAttentionManager": "full",
    "SinkFullAttentionManager": "full",  # the sinks are weights, and lie in no request's blocks
    "SlidingWindowManager": "window",
    "DFlashSlidingWindowManager": "draft window",
    "ChunkedLocalAttentionManager": "chunked",
    "MambaManager": "recurrent",
    "CircularBufferManager": "scratch",
}
REFUSED = {
    "CrossAttentionManager": "its KV follows from an encoder's input, not from a prefix",
    "RSWAManager": "the KV of an answer depends on where its prompt ended",
    "HiSparseSourceManager": _IN_HOST_MEMORY,
    "HiSparseHostManager": _IN_HOST_MEMORY,
    "HiSparseDeviceManager": _IN_HOST_MEMORY,
    "HiSparseHotManager": _IN_HOST_MEMORY,
    "HiSparseResidentManager": _IN_HOST_MEMORY,
}


def check_groups(config: Any, kv_config: Any) -> None:
    with interface():
        for group in releases.groups(kv_config):
            name = group.manager_cls.__name__
            if name not in SERVED:
                reason = REFUSED.get(name, "it is new, and kvplug does not know what a hit needs of it")
                raise refusal(f"layers that vLLM manages with {name}: {reason}")
            if SERVED[name] == "recurrent" and not config.cache_config.enable_prefix_caching:
                raise refusal("recurrent layers without --enable-prefix-caching: vLLM then keeps no state to save")
            if group.prefix_cacheable and (group.host_resident or not group.enable_kv_transfer):
                raise refusal("layers whose KV vLLM keeps in host memory, or gives to no connector")
        if not any(group.prefix_cacheable for group in releases.groups(kv_config)):
            raise refusal("a model of which vLLM's own prefix cache keeps nothing")


def read_groups(config: Any, kv_config: Any) -> list[Group]:
    """Returns the groups that a hit needs.

    The others are rings, which vLLM starts afresh after a hit, and windows that it recomputes.
    """
    shares = config.parallel_config.decode_context_parallel_size
    groups = [
        _group(index, group, shares) for index, group in enumerate(releases.groups(kv_config)) if group.prefix_cacheable
    ]
    # A chunk is at least this long. With chunks of this length, every possible end of a hit is a chunk's end.
    unit = math.lcm(*(group.block_size for group in groups))
    return [replace(group, trim=_is_shorter(group, unit)) for group in groups]


def _group(index: int, group: Any, context_shares: int) -> Group:
    kind = SERVED[group.manager_cls.__name__]
    # With decode context parallelism one block id stands for a block on each rank, each with its share of the tokens.
    shares = context_shares if context_shares > 1 and group.dcp_sharded else 1
    is_alike = (spec.tp_replicated if kind == "recurrent" else spec.max_tp_shards == 1 for spec in group.distinct_specs)
    window = None
    if kind in ("window", "draft window"):
        window = max(group.sliding_window_reach, 1)
    elif kind == "chunked":
        window = group.manager_config.params.attention_chunk_size
    return Group(
        str(index),
        group.block_size * shares,
        window,
        recurrent=kind == "recurrent",
        replicated=shares == 1 and all(is_alike),
        chunked=kind == "chunked",
        is_at_prompt_end=kind == "draft window",
    )


def _is_shorter(group: Group, unit: int) -> bool:
    return group.window is not None and not group.chunked and group.window <= unit - group.block_size
