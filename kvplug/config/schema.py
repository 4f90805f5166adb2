"""The settings that kvplug itself knows. Each plugin declares its own."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

from kvplug.core.sizes import Size
from kvplug.core.tiers import BackingLimits

POOL_TIER = "cpu"

Entry: TypeAlias = str | dict[str, Any]
"""A provider's name, or a table of its options with the name under `type`."""


class CopyConfig(msgspec.Struct, frozen=True, kw_only=True):
    threads: Annotated[int, Meta(ge=1, le=256)] | None = None
    kernel_below: Size = Size(32 * 1024)
    kernel_blocks: Annotated[int, Meta(ge=1, le=1024)] = 12
    strided_dma: bool = True
    batched_dma: bool = True
    min_free_gpu_memory: Size = Size(256 * 1024**2)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    server: str | None = None
    server_group: str | Annotated[int, Meta(ge=0, lt=2**32 - 1)] | None = None
    require_server: bool = True
    connect_seconds: Annotated[float, Meta(ge=0, le=86400)] = 5.0
    lookup_seconds: Annotated[float, Meta(ge=0, le=86400)] = 3.0
    skip_slow_tiers: bool = True
    drain_seconds: Annotated[float, Meta(ge=0, le=86400)] = 8.0
    backing: BackingLimits = BackingLimits()
    chunk_tokens: Annotated[int, Meta(ge=1, le=2**24)] = 256
    tails: bool = False
    segment_recompute_tokens: Annotated[int, Meta(ge=0, le=2**31)] = 16
    segment_marker: Annotated[str, Meta(min_length=1)] | Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    revision: str | None = None
    model_name: Annotated[str, Meta(min_length=1)] | None = None
    tp_shards: Annotated[int, Meta(ge=1, le=1024)] | None = None
    fingerprint: Literal["quick", "content"] = "quick"
    hasher: str = "sha256"
    eviction: Entry = "lru"
    hold_seconds: Annotated[float, Meta(gt=0, le=86400)] = 30.0
    max_age_seconds: Annotated[float, Meta(gt=0, le=10**10)] | None = None
    tenant_share: Annotated[float, Meta(gt=0, le=1)] | None = None
    retain_share: Annotated[float, Meta(ge=0, le=0.5)] = 0.25
    copy: CopyConfig = CopyConfig()
    tiers: list[Entry] = []
    plugins: list[Entry] = []
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"


TOP_LEVEL_KEYS = (*Settings.__struct_fields__, "size")
"""`size` is short for the pool's size in `tiers`, so a `Config` has no such attribute."""


class Config(Settings, frozen=True, kw_only=True):
    """The keys of a config file, as attributes; docs/config.md explains them."""

    source: Path | None = None
    """The file that the settings came from. Relative paths are resolved against its folder."""
    given: tuple[str, ...] = ()
    """The keys that were set, and not left to their defaults."""
    variables: dict[str, str] = {}
    """For each place that the environment set, such as `tiers[0].size`, the name of the variable."""
