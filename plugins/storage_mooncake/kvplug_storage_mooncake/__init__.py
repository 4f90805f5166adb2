"""The `mooncake` tier: a Mooncake Store, over TCP or RDMA."""

import kvplug
from kvplug_storage_mooncake.options import Options
from kvplug_storage_mooncake.tier import MooncakeTier, create_tier

__all__ = ["MooncakeTier", "Options"]

PLUGIN_API = 1


@kvplug.hookimpl
def kvplug_tiers() -> list[kvplug.Provider[kvplug.BackingTier]]:
    return [kvplug.Provider("mooncake", create_tier, Options)]
