"""Each executor against torch indexing, and against an engine that is busy."""

import random
import threading

import pytest
import torch
from gpu_helpers import DMA, KERNEL, STRIDED, copier, engine, host_memory, noise

import kvplug
from kvplug import _native
from kvplug.client.copiers import Copy
from kvplug.client.copiers.through_torch import TorchCopier
from kvplug.testing import MockGroup, MockRequest, wait_until

WAYS = {
    "dma": (DMA, "pinned"),
    "dma from pageable memory": (DMA, "pageable"),
    "dma on the device": (DMA, "device"),
    "strided": (STRIDED, "pinned"),
    "strided from pageable memory": (STRIDED, "pageable"),
    "strided on the device": (STRIDED, "device"),
    "kernel": (KERNEL, "pinned"),
    "kernel from pageable memory": (KERNEL, "pageable"),
    "kernel on the device": (KERNEL, "device"),
}


@pytest.fixture(params=[*WAYS, pytest.param("torch", marks=pytest.mark.real)])
def way(request, gpu):
    """A copier, and 1 MiB for chunks."""
    method, place = WAYS.get(request.param, (None, "pinned"))
    memory = (
        _native.DeviceMemory(gpu.device.index, 2**20)
        if place == "device"
        else host_memory(gpu, 2**20, place == "pinned")
    )
    return TorchCopier(gpu.device) if method is None else copier(gpu, method), memory


def move(way, kv, blocks, to_host):
    # The chunk crosses from one pinned piece into the next.
    Copy(way[0], kv, blocks, to_host, way[0].fence()).run(way[1], [[(60 * 1024, len(blocks) * kv.layout.block_bytes)]])


def test_the_extension_shares_streams_and_events_with_torch(gpu):
    tensor, computed = noise(gpu, 1, 8192), noise(gpu, 1, 8192, seed=1)
    way = copier(gpu, DMA), host_memory(gpu, 2**17)
    kv = kvplug.PagedKV(tensor, 1)
    gpu.late_copy(tensor, computed)
    move(way, kv, [0], to_host=True)
    assert way[1].buffer[60 * 1024 :][:8192] == bytes(gpu.read(computed).flatten().tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("order", ["LB012", "LB021", "BL012", "L0B12", "0LB12", "B0L21"])
def test_every_layout_and_dtype(gpu, way, order, dtype):
    chance = random.Random(order)
    tensor = MockGroup(order=order, dtype=dtype, block_shape=(2, 4, chance.choice([64, 37]))).allocate(24)
    expected = tensor.random_(100).clone()
    tensor = tensor.to(gpu.device)
    kv = kvplug.PagedKV(tensor.view(dtype).unbind(), 4)
    blocks = list(range(24)) if dtype == torch.float32 else chance.sample(range(24), 24)
    move(way, kv, blocks[:10], to_host=True)
    move(way, kv, [_native.SKIP_BLOCK, *blocks[11:20]], to_host=False)
    expected[:, blocks[11:20]] = expected[:, blocks[1:10]]
    assert torch.equal(gpu.read(tensor), expected)


@pytest.mark.parametrize("method", [DMA, STRIDED, KERNEL], ids=["dma", "strided", "kernel"])
def test_many_slices_of_a_pool_that_is_partly_pinned(gpu, method):
    """Chunks of 3 MiB in a shuffled order, so that pinned and buffered slices alternate, and reuse their buffers."""
    tensor, memory, own = noise(gpu, 6, 128, 2**17), host_memory(gpu, 2**26, False, 2**24), copier(gpu, method)
    kv, expected, chance = kvplug.PagedKV(tensor.unbind(), 1), gpu.read(tensor), random.Random(0)
    blocks, chunks = (
        chance.sample(range(128), 128),
        [[(n * 3 * 2**20, 3 * 2**20)] for n in chance.sample(range(21), 16)],
    )
    memory.pin_next_piece(gpu.device.index)
    Copy(own, kv, blocks[:64], True, own.fence()).run(memory, chunks)
    for number, ((offset, length),) in enumerate(chunks):
        stored = torch.frombuffer(memory.buffer, dtype=torch.uint8)[offset : offset + length]
        assert torch.equal(stored, expected[:, blocks[4 * number : 4 * number + 4]].flatten())
    memory.pin_next_piece(gpu.device.index)
    Copy(own, kv, blocks[64:], False, own.fence()).run(memory, chunks)
    expected[:, blocks[64:]] = expected[:, blocks[:64]]
    assert torch.equal(gpu.read(tensor), expected)
    assert gpu.is_real or not gpu.count("copies that blocked")


@pytest.mark.real
@pytest.mark.parametrize("pitch", [2**22, 3 * 2**30])
def test_layers_in_a_reserved_range_with_gaps_as_in_vllms_growable_cache(gpu, open_cache, caplog, pitch):
    caplog.set_level("INFO", "kvplug")
    layers = gpu.layers_with_gaps(count=40, size=2**21, pitch=pitch)
    tensors = [layer.view(256, 8192).copy_(noise(gpu, 256, 8192, seed=n)) for n, layer in enumerate(layers)]
    cache = open_cache(tiers=[{"type": "cpu", "size": "64MiB"}], chunk_tokens=16)
    model, blocks = cache.register("m", revision="", kv=kvplug.PagedKV(tensors, 1)), list(range(255, -1, -1))
    wait_until(lambda: cache.status().tiers[0].details["gpu_pinned_bytes"] == 2**26)
    model.store(keys := model.keys(range(128)), blocks[:128]).result()
    with model.lookup(keys) as hit:
        assert model.retrieve(hit, blocks[128:]).result().tokens == 128
    assert all(torch.equal(tensor[:128], noise(gpu, 256, 8192, seed=n)[128:]) for n, tensor in enumerate(tensors))
    assert f"copied by {'strided DMA' if pitch < 2**31 else 'a kernel'}" in caplog.text


def test_loads_of_many_sizes_at_once(gpu, open_cache):
    tensor = noise(gpu, 40, 256, 8192)
    cache, expected = open_cache(tiers=[{"type": "cpu", "size": "64MiB"}], chunk_tokens=2), gpu.read(tensor)
    model = cache.register("m", revision="", kv=kvplug.PagedKV(tensor.unbind(), 1))
    prompts = [
        range(126, 62, -1),
        range(62, 30, -1),
        range(30, 14, -1),
        range(14, 6, -1),
        range(6, 2, -1),
        range(2, 0, -1),
    ]
    stores = [model.store(model.keys(prompt), prompt) for prompt in prompts * 2]
    assert [store.result().tokens for store in stores] == [*map(len, prompts)] * 2
    hits = [model.lookup(model.keys(prompt)) for prompt in prompts]
    loads = [model.retrieve(hit, [128 + block for block in prompt]) for hit, prompt in zip(hits, prompts, strict=True)]
    for hit, load in zip(hits, loads, strict=True):
        with hit:
            assert load.result().tokens == hit.tokens > 0
    expected[:, 129:255] = expected[:, 1:127]
    assert torch.equal(gpu.read(tensor), expected)


def test_a_store_waits_for_the_engine_and_is_over_when_it_returns(gpu, way):
    tensor, computed, later = (noise(gpu, 4, 8192, seed=seed) for seed in range(3))
    kv = kvplug.PagedKV(tensor, 1)
    gpu.late_copy(tensor, computed)
    move(way, kv, [0, 1], to_host=True)
    tensor.copy_(later)
    move(way, kv, [2, 3], to_host=False)
    assert torch.equal(gpu.read(tensor)[2:], gpu.read(computed)[:2]), "wrong bytes"


def test_a_load_follows_the_engines_earlier_writes_to_its_blocks(gpu, way):
    tensor, earlier = noise(gpu, 2, 8192), noise(gpu, 2, 8192, seed=1)
    kv, saved = kvplug.PagedKV(tensor, 1), gpu.read(tensor)[0]
    move(way, kv, [0], to_host=True)
    gpu.late_copy(tensor, earlier)
    move(way, kv, [1], to_host=False)
    assert torch.equal(gpu.read(tensor)[1], saved)


@pytest.mark.parametrize("length", [1, 31, 4096, 4097, 2**22 + 4096 + 13])
def test_the_checksum_on_the_device_is_the_hosts(gpu, length):
    tensor, own = noise(gpu, 1, length), copier(gpu, DMA)
    buffer = own.buffer(length, on_device=True)
    Copy(own, kvplug.PagedKV(tensor, 1), [0], True, own.fence()).run(buffer.memory, [[(0, length)]])
    expected = _native.checksum([bytes(gpu.read(tensor)[0].tolist())])
    assert buffer.view is None
    assert own.checksum(buffer, length, to_host=False) == expected, "wrong bytes"


def test_pinning_and_copies_do_not_break_a_graph_capture(gpu, open_cache, monkeypatch):
    capturing, pin = threading.Event(), kvplug.HostMemory.pin_next_piece

    def pin_the_pool_late(memory, device):
        assert memory.size <= 2**20 or capturing.wait(60)
        pin(memory, device)

    monkeypatch.setattr(kvplug.HostMemory, "pin_next_piece", pin_the_pool_late)
    cache = open_cache(tiers=[{"type": "cpu", "size": "40MiB"}])
    mock, tensor = engine(gpu, cache), noise(gpu, 1, 8192)
    own, kv = copier(gpu, KERNEL), kvplug.PagedKV(tensor, 1)
    fence = own.fence()
    with gpu.capturing():
        capturing.set()
        Copy(own, kv, [0], True, fence).run(host_memory(gpu, 2**20), [[(0, 8192)]])
        wait_until(lambda: cache.status().tiers[0].details["gpu_pinned_bytes"] == 40 * 2**20)
    assert mock.save(MockRequest(range(32))) == mock.load(MockRequest(range(32))) == 32
