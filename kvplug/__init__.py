"""A KV-cache layer for LLM serving.

Every public name is here, or in `hookspecs`, `connector`, `segments` or `testing`.
"""

import importlib.util
import pkgutil

if importlib.util.find_spec("kvplug._native") is None:
    # Python was started in a clone, whose sources hide the installed package with its extension.
    __path__ = pkgutil.extend_path(__path__, __name__)

from kvplug._native import HostMemory, with_cuda
from kvplug.client.cache import Cache
from kvplug.client.exports import Export
from kvplug.client.layer_loads import LayerFuture
from kvplug.client.model import Model
from kvplug.client.paged import PagedKV
from kvplug.client.regions import Region
from kvplug.client.results import Hit, Loaded, Prefetched, Retained, Stored
from kvplug.client.weights import WeightFiles
from kvplug.config import Config, CopyConfig, load_config
from kvplug.core.contents import ChunkCount, Cleared, ClearError, Listing, TierCleared
from kvplug.core.errors import (
    ClosedError,
    ConfigError,
    InputError,
    KVPlugError,
    LayoutError,
    PluginError,
    ProtocolError,
    UnavailableError,
)
from kvplug.core.events import (
    Changes,
    ChunkNote,
    ChunksCleared,
    ChunksRemoved,
    ChunksStored,
    Event,
    LookedUp,
    Started,
    Stopping,
    Transferred,
)
from kvplug.core.eviction import EvictionPolicy
from kvplug.core.keys import Hasher, Key, Keys, Media, tenant_label, tenant_of
from kvplug.core.layout import Layout, Rank, TpSlice
from kvplug.core.size_limit import ListedTier, ListedValue, SizeLimit
from kvplug.core.sizes import Size, format_size
from kvplug.core.status import CAUSES, Counters, ModelLoads, ModelStatus, PinningState, Status, TierStatus, WorkerStatus
from kvplug.core.text import printable
from kvplug.core.tiers import (
    BackingLimits,
    BackingTier,
    BlockCopy,
    Buffers,
    Codec,
    DirectBackingTier,
    DirectTier,
    Location,
    Mover,
    PinningContext,
    PoolTier,
    Staging,
    Usage,
    WorkerReadTier,
)
from kvplug.hookspecs import PLUGIN_API, Demo, DemoAnswer, Engine, Provider, Request, hookimpl
from kvplug.server.protocol import Offloaded

__version__ = "0.1.0"

__all__ = [
    "CAUSES",
    "PLUGIN_API",
    "BackingLimits",
    "BackingTier",
    "BlockCopy",
    "Buffers",
    "Cache",
    "Changes",
    "ChunkCount",
    "ChunkNote",
    "ChunksCleared",
    "ChunksRemoved",
    "ChunksStored",
    "ClearError",
    "Cleared",
    "ClosedError",
    "Codec",
    "Config",
    "ConfigError",
    "CopyConfig",
    "Counters",
    "Demo",
    "DemoAnswer",
    "DirectBackingTier",
    "DirectTier",
    "Engine",
    "Event",
    "EvictionPolicy",
    "Export",
    "Hasher",
    "Hit",
    "HostMemory",
    "InputError",
    "KVPlugError",
    "Key",
    "Keys",
    "LayerFuture",
    "Layout",
    "LayoutError",
    "ListedTier",
    "ListedValue",
    "Listing",
    "Loaded",
    "Location",
    "LookedUp",
    "Media",
    "Model",
    "ModelLoads",
    "ModelStatus",
    "Mover",
    "Offloaded",
    "PagedKV",
    "PinningContext",
    "PinningState",
    "PluginError",
    "PoolTier",
    "Prefetched",
    "ProtocolError",
    "Provider",
    "Rank",
    "Region",
    "Request",
    "Retained",
    "Size",
    "SizeLimit",
    "Staging",
    "Started",
    "Status",
    "Stopping",
    "Stored",
    "TierCleared",
    "TierStatus",
    "TpSlice",
    "Transferred",
    "UnavailableError",
    "Usage",
    "WeightFiles",
    "WorkerReadTier",
    "WorkerStatus",
    "format_size",
    "hookimpl",
    "load_config",
    "printable",
    "tenant_label",
    "tenant_of",
    "with_cuda",
]
