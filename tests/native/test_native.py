"""Every executor's addressing, against torch indexing."""

import ctypes
import itertools
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from kvplug import PagedKV, _native
from kvplug.client.copiers import Copy
from kvplug.client.copiers.through_torch import TorchCopier

PIECE = 16384


def replay_dma(plan, host, strided=False, **_):
    base = torch.frombuffer(host.buffer, dtype=torch.uint8).data_ptr()
    copies = plan.dma_copies(strided)
    random.Random(0).shuffle(copies)  # a batch has no order
    for destination, source, width, rows, to_pitch, from_pitch in copies:
        assert rows == 1 or (strided and width <= min(to_pitch, from_pitch))
        places = (destination - base, to_pitch), (source - base, from_pitch)
        ((offset, pitch),) = [place for place in places if 0 <= place[0] < host.size]
        assert offset // PIECE == (offset + (rows - 1) * pitch + width - 1) // PIECE, "a copy crosses two registrations"
        for row in range(rows):
            ctypes.memmove(destination + row * to_pitch, source + row * from_pitch, width)


def through_torch(kv, blocks, host, chunks, to_host, **_):
    Copy(TorchCopier(kv.device), kv, blocks, to_host, None).run(host, chunks)


EXECUTORS = {
    **{name: lambda plan, name=name, **_: plan.run_on_cpu(3, name) for name in ("avx512", "avx2", "memcpy")},
    "kernel on 1 SM": lambda plan, **_: plan.run_kernel_on_cpu(1),
    "kernel on 5 SMs": lambda plan, **_: plan.run_kernel_on_cpu(5),
    "dma": replay_dma,
    "strided dma": partial(replay_dma, strided=True),
    "torch": through_torch,
}


@pytest.fixture(params=EXECUTORS)
def execute(request):
    if request.param.startswith("avx") and request.param not in _native.instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")

    def execute(kv, blocks, host, chunks, to_host):
        plan = _native.Plan(kv._memory, blocks, host, chunks, to_host)
        EXECUTORS[request.param](plan=plan, kv=kv, blocks=blocks, host=host, chunks=chunks, to_host=to_host)

    return execute


def scattered(rng, chunks, size):
    """Extents for each chunk, in any order and with gaps; the last of a chunk has room to spare."""
    pieces = []
    for chunk in range(chunks):
        cuts = sorted({0, size, *(rng.randrange(size) // rng.choice([1, 16]) for _ in range(rng.randrange(3)))})
        pieces += [(chunk, begin, stop - begin + 5 * (stop == size)) for begin, stop in itertools.pairwise(cuts)]
    offset, placed = 0, []
    for chunk, begin, length in rng.sample(pieces, len(pieces)):
        offset += rng.choice([-offset % 4096, rng.randrange(9)])
        placed.append((chunk, begin, offset, length))
        offset += length
    return [[(at, length) for owner, _, at, length in sorted(placed) if owner == c] for c in range(chunks)], offset


def round_trip(execute, rng, lengths, layers=1):
    """Each length is that of several evenly spaced layers, which have a storage each."""
    count, per_chunk, chunks = 24, rng.randint(1, 4), rng.randint(1, 3)
    generator = torch.Generator().manual_seed(rng.randrange(2**30))
    padded = []
    for n in lengths:
        shape = layers, count, n + rng.choice([0, 0, 3, 16])
        whole = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        whole = whole.transpose(0, 1).contiguous().transpose(0, 1) if rng.random() < 0.3 else whole
        padded += map(torch.from_dlpack, whole)
    lengths = [n for n in lengths for _ in range(layers)]
    tensors = [tensor[:, :n] for tensor, n in zip(padded, lengths, strict=True)]
    kv = PagedKV(tensors, 1)
    ids = list(range(count)) if rng.random() < 0.4 else rng.sample(range(count), count)
    sources, destinations = ids[: chunks * per_chunk], ids[12 : 12 + chunks * per_chunk]
    extents, size = scattered(rng, chunks, per_chunk * sum(lengths))
    host = _native.HostMemory(mmap.mmap(-1, size), PIECE)

    execute(kv, sources, host, extents, to_host=True)
    expected = torch.zeros(size, dtype=torch.uint8)
    for chunk, places in enumerate(extents):
        data = torch.cat([t[sources[chunk * per_chunk : (chunk + 1) * per_chunk]].flatten() for t in tensors])
        expected[torch.cat([torch.arange(at, at + length) for at, length in places])[: len(data)]] = data
    assert torch.equal(torch.frombuffer(host.buffer, dtype=torch.uint8), expected)

    destinations = [_native.SKIP_BLOCK if rng.random() < 0.2 else block for block in destinations]
    wanted = [tensor.clone() for tensor in padded]
    for source, destination in zip(sources, destinations, strict=True):
        for tensor, n in zip(wanted, lengths, strict=True):
            if destination != _native.SKIP_BLOCK:
                tensor[destination, :n] = tensor[source, :n]
    execute(kv, destinations, host, extents, to_host=False)
    assert all(map(torch.equal, padded, wanted))


def test_random_plans(execute):
    rng = random.Random(0)
    for _ in range(60):
        round_trip(execute, rng, rng.choices([1, 7, 36, 64, 511, 577, 2048, 8192, 20000], k=rng.randint(1, 5)))


def test_random_plans_over_evenly_spaced_layers(execute):
    rng = random.Random(0)
    for _ in range(30):
        round_trip(execute, rng, rng.choices([7, 64, 577, 2048], k=rng.randint(1, 3)), layers=rng.randint(2, 6))


def test_copies_that_take_turns_all_end_with_their_own_bytes():
    scheduler, sizes = _native.SliceScheduler(), [40, 5, 1, 20, 5, 9]

    def copy(mebibytes):
        tensor, host = torch.full((mebibytes, 2**20), mebibytes, dtype=torch.uint8), mmap.mmap(-1, mebibytes * 2**20)
        plan = _native.Plan(
            PagedKV(tensor, 1)._memory, range(mebibytes), _native.HostMemory(host), [[(0, len(host))]], True
        )
        # Enough for the oldest copy to be passed by more than it will bear.
        for _ in range(10):
            plan.run_on_cpu(2, "memcpy", scheduler)
        return host[:].count(mebibytes) // 2**20

    with ThreadPoolExecutor(len(sizes)) as threads:
        assert list(threads.map(copy, sizes)) == sizes


def test_a_copy_large_enough_for_several_threads(execute):
    round_trip(execute, random.Random(5), [2**20 + 64, 2**19, 3])


@pytest.fixture
def small():
    return PagedKV([torch.zeros(16, 64, dtype=torch.uint8) for _ in range(2)], 1), _native.HostMemory(
        mmap.mmap(-1, 4096)
    )


@pytest.mark.parametrize(
    ("blocks", "copies", "mean"), [([4, 5, 6, 7], 2, 256), ([4, 5, 7, 6], 6, 85), ([-1, 0, 1, -1], 2, 128)]
)
def test_adjacent_blocks_merge(small, blocks, copies, mean):
    kv, host = small
    plan = _native.Plan(kv._memory, blocks, host, [[(0, 512)]], False)
    assert (len(plan.dma_copies(strided=False)), plan.mean_fragment_bytes) == (copies, mean)


@pytest.mark.parametrize(
    ("blocks", "chunks", "cause"),
    [
        ([16], [[(0, 128)]], "block 16"),
        ([-2], [[(0, 128)]], "block -2"),
        ([-1], [[(0, 128)]], "block -1"),
        ([0], [[(0, 127)]], "room for 127"),
        ([0], [[]], "room for 0"),
        ([0], [[(3969, 128)]], "outside"),
        ([0], [[(2**64 - 64, 128)]], "outside"),
        ([0], [[(64, 2**64 - 1)]], "outside"),
        ([0, 1, 2], [[(0, 256)], [(256, 256)]], "do not make"),
        ([], [], "do not make"),
    ],
)
def test_plans_check_their_bounds(small, blocks, chunks, cause):
    kv, host = small
    with pytest.raises(ValueError, match=cause):
        _native.Plan(kv._memory, blocks, host, chunks, True)


@pytest.mark.parametrize(
    "region",
    [
        (4096, 64, 1, 16, 16),
        (4096, 64, 0, 2**63, 16),
        (4096, 64, 2**64 - 8, 16, 16),
        (4096, 64, 0, 8, 16),
        (0, 64, 0, 16, 16),
        (4096, 64, 0, 16, 0),
    ],
)
def test_regions_check_their_bounds(region):
    _native.BlockMemory([(4096, 64, 0, 16, 16)], 4)
    with pytest.raises(ValueError, match="region"):
        _native.BlockMemory([region], 4)


def test_host_memory_checks_its_bounds_and_stays_mapped(small):
    _, host = small
    with pytest.raises(ValueError, match="outside"):
        host.fault_in(1, 4096)
    with pytest.raises(BufferError):
        host.buffer.close()


@pytest.mark.skipif(os.environ.get("KVPLUG_CUDA") != "ON", reason="only a build with KVPLUG_CUDA=ON must have CUDA")
def test_the_cuda_code_was_compiled():
    assert _native.with_cuda
