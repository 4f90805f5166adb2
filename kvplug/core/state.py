"""What the service's handlers work on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvplug.core.observe.recorder import Recorder
from kvplug.core.pool.pool import Pool
from kvplug.core.registry import Registry

if TYPE_CHECKING:  # asyncio is slow to import
    from kvplug.core.backing.tiers import BackingTiers


@dataclass
class State:
    """Whoever uses it holds the pool's lock."""

    pool: Pool
    registry: Registry
    recorder: Recorder
    backing: "BackingTiers | None"
    """A reload may set it, and never takes it away."""
