"""The copy extension. Arguments out of bounds raise ValueError; failures of the system or of CUDA, RuntimeError."""

import mmap
from collections.abc import Sequence

SKIP_BLOCK: int
with_cuda: bool

def instruction_sets() -> list[str]:
    """The ways in which this CPU can copy, the best first."""

def checksum(buffers: Sequence[bytes | memoryview]) -> int:
    """Of the buffers joined; see docs/format.md."""

def filtered_sizes(length: int, width: int) -> tuple[int, int]:
    """The two parts that the float filter makes of `length` bytes: the rest, and the exponents."""

def filter_floats(values: memoryview, width: int, filtered: memoryview) -> None: ...
def unfilter_floats(
    rest: bytes | memoryview, exponents: bytes | memoryview, width: int, values: memoryview
) -> None: ...
def has_sha256() -> bool: ...
def sha256_chain(marker: bytes, previous: bytes, data: bytes, piece: int) -> list[bytes]: ...
def sha256_chain_of_tokens(marker: bytes, previous: bytes, tokens: list[int], chunk_tokens: int) -> list[bytes]:
    """As `sha256_chain` of the packed tokens. Raises ValueError if a whole chunk has a token that cannot be packed."""

def pack_tokens(tokens: list[int]) -> bytes:
    """As unsigned 32-bit little-endian integers."""

def create_sealed_memory(name: str, size: int) -> int:
    """The descriptor of a new memfd, whose size cannot be changed."""

def map_aligned(descriptor: int, size: int) -> memoryview:
    """A shared mapping that can have huge pages. Its last view unmaps it."""

def allocate_huge_pages(memory: HostMemory, offset: int, length: int) -> bool:
    """In such a mapping, keeping its bytes. False if the kernel will not, or has none to give."""

def bind_to_nodes(memory: HostMemory, nodes: Sequence[int]) -> None: ...
def interleave_over_nodes(memory: HostMemory) -> None: ...
def has_memory_policy() -> bool:
    """Whether this thread has a NUMA policy, as under numactl."""

def reset_memory_policy() -> None: ...
def free_gpu_memory(device: int) -> int:
    """In bytes. Present if `with_cuda`."""

class HostMemory:
    """A mapping that blocks are copied to and from. The mapping cannot be closed while this lives."""

    def __init__(self, buffer: mmap.mmap | memoryview, piece_bytes: int = ...) -> None: ...
    @property
    def buffer(self) -> mmap.mmap | memoryview: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def pinned_bytes(self) -> int: ...
    def fault_in(self, offset: int, length: int) -> None: ...
    def pin_next_piece(self, device: int) -> None: ...
    def unpin_last_piece(self) -> None: ...
    def unpin(self) -> None: ...

class DeviceMemory:
    """A staging buffer on a GPU. Present if `with_cuda`."""

    def __init__(self, device: int, size: int) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    def make_current(self) -> None: ...
    def free(self) -> None: ...

class BlockMemory:
    """An engine's blocks. A region is its allocation's address and size, then its offset, stride and length."""

    def __init__(self, regions: Sequence[tuple[int, int, int, int, int]], block_count: int) -> None: ...

class SliceScheduler:
    """Copies that share one take turns by the slice, the shortest first."""

class LayerProgress:
    """How far a load by layer has come."""

    @property
    def reached(self) -> int: ...
    def end(self) -> None: ...
    def wait(self, layer: int, seconds: float) -> bool:
        """Until this layer is reached or `end` is called. False if the time ran out first."""

class LayerEvents(LayerProgress):
    """Present if `with_cuda`. A layer is reached once its copies are queued."""

    def __init__(self, device: int, layers: int) -> None: ...
    def hold_stream(self, layer: int, stream: int) -> None: ...

class Plan:
    """One copy. `blocks` is divided evenly among `chunks`, each of them a list of (offset, length) in `host`."""

    def __init__(
        self,
        engine: BlockMemory,
        blocks: Sequence[int],
        host: HostMemory | DeviceMemory,
        chunks: Sequence[Sequence[tuple[int, int]]],
        to_host: bool,
    ) -> None: ...
    def order_by_layer(self, layers: Sequence[Sequence[tuple[int, int, int]]]) -> None:
        """Each layer is a list of its parts of a block: a region's index, an offset in it, and a length."""

    @property
    def mean_fragment_bytes(self) -> int: ...
    @property
    def mean_strided_bytes(self) -> int:
        """Of a DMA copy that takes the same fragment from layers that are evenly spaced."""

    def run_on_cpu(
        self,
        threads: int,
        instruction_set: str,
        scheduler: SliceScheduler | None = None,
        progress: LayerProgress | None = None,
    ) -> None: ...
    def run_kernel_on_cpu(self, thread_blocks: int) -> None:
        """Run the GPU kernel's body for each of its threads in turn, to test its addressing."""

    def dma_copies(self, strided: bool) -> list[tuple[int, int, int, int, int, int]]:
        """The destination, source, width, rows and the two pitches of each copy that the DMA executor would make."""

class GpuExecutor:
    """Present if `with_cuda`. `ready` is a cudaEvent_t; a run returns when its copy has ended. Runs take turns."""

    def __init__(self, device: int, most_runs: int, batches: bool) -> None: ...
    def run_dma(self, plan: Plan, ready: int, strided: bool, layers: LayerProgress | None = None) -> None: ...
    def run_kernel(self, plan: Plan, ready: int, thread_blocks: int, layers: LayerProgress | None = None) -> None: ...
    def checksum(self, memory: DeviceMemory, length: int, thread_blocks: int) -> int: ...
    def close(self) -> None: ...
