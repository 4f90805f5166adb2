"""Everything that differs between the supported releases of SGLang. Where possible, it tests for the feature itself."""

import logging
import re
from typing import Any

import sglang

import kvplug
from kvplug_sglang.plugin import TESTED_VERSIONS

log = logging.getLogger("kvplug")

_OLDEST = (0, 5, 23)
_UNKNOWN = (0, 0, 0)
"""The version that a build from source reports if it has no git tags."""

_SETTINGS_BEFORE_1_0 = "disable_fast_image_processor"
_SETTINGS_SINCE_1_0 = """
    training_free_loop inkling2_loop_num_passes inkling2_loop_share_cache indexer_kv_cache_dtype cp_kv_layout
    enable_token_space_processor enable_fp4_indexer enable_dsa_fp4_indexer enable_flashindexer
    SGLANG_ENABLE_MINIMAX_M3_AMD_QUICK_REDUCE_INT4 SGLANG_MINIMAX_M3_AMD_KV_FORMAT SGLANG_NVFP4_ONLINE_DENSE_LINEAR
    SGLANG_NPU_GLM_DSPARK_APPLY_QUAROT_TO_DRAFT SGLANG_ROCM_GDN_ONLINE_MXFP4 SGLANG_ROCM_MUSE_A4W4_MOE
"""


def check_supported() -> None:
    """An older release may have every name that kvplug uses, and yet leave a request's salt out of its page keys."""
    if _UNKNOWN < _number() < _OLDEST:
        raise kvplug.PluginError(f"kvplug-sglang needs SGLang {TESTED_VERSIONS[0]} or later, not {sglang.__version__}")


def warn_if_untested() -> None:
    if sglang.__version__.partition("+")[0] not in TESTED_VERSIONS:
        log.warning(
            "kvplug-sglang is tested with SGLang %s, not %s. If a new setting changes the KV, the keys miss it",
            " and ".join(TESTED_VERSIONS),
            sglang.__version__,
        )


def lacking(what: str, error: Exception) -> kvplug.PluginError:
    return kvplug.PluginError(
        f"SGLang {sglang.__version__} lacks {what} ({error}). It is tested with SGLang {' and '.join(TESTED_VERSIONS)}"
    )


def optional_settings() -> set[str]:
    """The settings that this release may lack.

    Any other missing setting may have been renamed, and still change the KV.
    """
    return {*_SETTINGS_BEFORE_1_0.split(), *(_SETTINGS_SINCE_1_0.split() if _is_before_1_0() else ())}


def check_interfaces() -> None:
    """Raises AttributeError if a new release lacks what `slots_per_key` or `is_replicated` looks for.

    They would otherwise take it for an old release.
    """
    if not _is_before_1_0():
        _ = _storage_module().l3_page_span, _storage_module().HiCacheStorageConfig.is_rank_replicated


def slots_per_key(pool: Any) -> int:
    """Before 1.0 a key is one page in every pool."""
    page_span = getattr(_storage_module(), "l3_page_span", None)
    return int(page_span(pool) if page_span else pool.page_size)


def is_replicated(storage_config: Any) -> bool:
    """Whether the main pool is the same on all tensor-parallel ranks. Since 1.0 an MLA pool need not be."""
    return bool(getattr(storage_config, "is_rank_replicated", storage_config.is_mla_model))


def check_replicated_kv_across_hosts() -> None:
    _require(
        "requires_rank_local_backup",
        "an MLA model whose tensor-parallel ranks are on several hosts: only the first host would get its KV",
    )


def check_multi_head_draft_beside_replicated_kv() -> None:
    _require(
        "rank_keyed_mha_drafts",
        "a multi-head draft model beside an MLA model on several ranks: only the first rank would save the draft's KV",
    )


def _require(flag: str, feature: str) -> None:
    """A release that does not declare a backend's flag ignores it, and every lookup would then miss."""
    if not hasattr(_storage_module().HiCacheStorage, flag):
        raise kvplug.ConfigError(
            f"with SGLang {sglang.__version__}, kvplug cannot serve {feature}. Use SGLang {TESTED_VERSIONS[-1]}"
        )


def _storage_module() -> Any:
    """Imported late, so that a release without this module gets the clear error from `internals`."""
    from sglang.srt.mem_cache import hicache_storage

    return hicache_storage


def _is_before_1_0() -> bool:
    return _UNKNOWN < _number() < (1, 0, 0)


def _number() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sglang.__version__)[:3]))
