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
    """A handler uses it only while it holds the pool's lock."""

    pool: Pool
    registry: Registry
    recorder: Recorder
    backing: "BackingTiers | None"
    """None if there is no backing tier. A reload may set it, but never resets it to None."""
