"""The `cpu` tier: a pool of host memory."""

import kvplug
from kvplug.builtin.cpu.tier import CpuTier, Options, attach


@kvplug.hookimpl
def kvplug_tiers() -> list[kvplug.Provider[kvplug.PoolTier]]:
    return [kvplug.Provider("cpu", CpuTier, Options, attach)]
