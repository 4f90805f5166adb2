"""The sizes of a soak. Chunks have only 4 KiB, so that a small machine reaches production's counts."""

from dataclasses import dataclass

from kvplug.testing import MockGroup

LONGEST_PROMPT_TOKENS, STEP_TOKENS = 128 * 1024, 8 * 1024
RANKS, TENANTS, BURST_REQUESTS = 8, 100, 500
CHUNK_BYTES = 4096
STORED_CHUNK_BYTES = 2 * CHUNK_BYTES  # with its header

TIERS = ["cpu", "disk", "gds", "valkey", "mooncake"]
FULL_SIZE_MINUTES = 20


@dataclass(frozen=True)
class EngineKind:
    model: str
    groups: list[MockGroup]
    tp_size: int = 1
    pp_size: int = 1
    has_segments: bool = False


@dataclass(frozen=True)
class Shape:
    chunk_tokens: int
    prompts_in_tiers: tuple[float, ...]
    """In the largest engine's longest prompts. A tier gives hits only if it keeps more than the tiers before it."""
    max_age_seconds: float
    store_timeout_seconds: float
    erase_every_seconds: float
    fault_seconds: tuple[float, ...]
    """How long a fault may last. The first outlasts a store's timeout, and each kind of stall begins with it."""
    seconds_between_faults: float
    max_growth: dict[str, int]
    """Of each process in the second half, by the names in `memory.Usage`."""

    def chunks_in(self, tier):
        return int(self.prompts_in_tiers[TIERS.index(tier)] * RANKS * LONGEST_PROMPT_TOKENS / self.chunk_tokens)

    def engines(self):
        def group(name="kv", block_shape=(2, 2, 16), **options):
            return MockGroup(name, block_shape=block_shape, **{"block_size": self.chunk_tokens // 16, **options})

        window = group("window", window=3 * self.chunk_tokens // 2)
        state = group("state", (2, 32, 16), block_size=self.chunk_tokens, recurrent=True)
        dense = EngineKind("dense", [group()], has_segments=True)
        return {
            "large": EngineKind("large", [group(order="0LB12")], tp_size=RANKS // 2, pp_size=2),
            "dense": dense,
            "replica": dense,
            "latent": EngineKind("latent", [group(block_shape=(4, 15), order="BL01", replicated=True)], tp_size=2),
            "hybrid": EngineKind("hybrid", [group(), window, state]),
        }


FULL_SIZE = Shape(
    chunk_tokens=512,
    prompts_in_tiers=(1.5, 2, 3, 4, 5),
    max_age_seconds=300,
    store_timeout_seconds=5,
    erase_every_seconds=20,
    fault_seconds=(9, 0.1, 1, 3, 15),
    seconds_between_faults=8,
    max_growth={"objects": 20_000, "heap_bytes": 3 * 2**20, "resident_bytes": 12 * 2**20},
)
# Longer chunks make every count smaller, so that the tiers fill and chunks expire within seconds.
SMALL = Shape(
    chunk_tokens=2048,
    prompts_in_tiers=(1, 1.25, 1.75, 2.25, 3.25),  # a Mooncake node gives at least 16 MiB
    max_age_seconds=40,
    store_timeout_seconds=1.5,
    erase_every_seconds=4,
    fault_seconds=(2.5, 0.1, 0.5, 1),
    seconds_between_faults=1,
    max_growth={"objects": 20_000, "heap_bytes": 3 * 2**20},
)
