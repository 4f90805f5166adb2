"""Loads by layer, for which the engine's stream waits and its thread does not."""

import pytest
import torch
from gpu_helpers import noise

import kvplug
from kvplug.testing import wait_until

LAYERS, BLOCKS = 6, 16
SOURCES, TARGETS = [7, 2, 5, 0, 1, 3, 6, 4], [9, 15, 8, 12, 13, 10, 14, 11]


def stored(gpu, open_cache, layout="layer outermost", pinned=True, **copy):
    cache = open_cache(chunk_tokens=4, copy=copy)
    whole = noise(gpu, LAYERS, BLOCKS, 8192) if layout == "layer outermost" else noise(gpu, BLOCKS, LAYERS, 8192)
    layers = whole.unbind(0 if layout == "layer outermost" else 1)
    model = cache.register("m", revision="", kv=kvplug.PagedKV(dict(enumerate(layers)), 1))
    if pinned:
        wait_until(lambda: cache.status().tiers[0].details["gpu_pinned_bytes"])
    assert model.store(model.keys(range(8)), SOURCES).result().tokens == 8
    return model, whole, layers


@pytest.mark.parametrize("kernel_below", [0, 2**30], ids=["dma", "kernel"])
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "pageable"])
@pytest.mark.parametrize("layout", ["layer outermost", "block outermost"])
def test_each_layer_is_there_for_the_engines_next_kernel(gpu, open_cache, monkeypatch, layout, pinned, kernel_below):
    if not pinned:
        monkeypatch.setattr("kvplug.builtin.cpu.tier._PoolMover.pin", lambda *_: None)
    model, whole, layers = stored(gpu, open_cache, layout, pinned, kernel_below=kernel_below)
    expected = [gpu.read(layer)[SOURCES] for layer in layers]
    with model.lookup(model.keys(range(8))) as hit, gpu.copies_kept_running(if_pinned=pinned):
        # The engine's earlier work on these blocks must not land on top of the load.
        gpu.late_copy(whole, noise(gpu, *whole.shape, seed=1))
        load = model.retrieve(hit, TARGETS, by_layer=True)
        for name, layer in enumerate(layers):
            assert load.wait_layer(name)
            assert torch.equal(gpu.read(layer)[TARGETS], expected[name]), "wrong bytes"
    assert load.result().tokens == 8


@pytest.mark.simulated
def test_the_engines_thread_waits_for_no_copy(gpu, open_cache):
    model, _, layers = stored(gpu, open_cache)
    before = layers[0][TARGETS]
    with model.lookup(model.keys(range(8))) as hit, gpu.copies_kept_running():
        load = model.retrieve(hit, TARGETS, by_layer=True)
        assert all(load.wait_layer(name) for name in range(LAYERS))
        assert torch.equal(layers[0][TARGETS], before), "the simulated runtime copies only when a thread waits"
    assert load.result().tokens == 8


@pytest.mark.real
def test_the_engines_thread_passes_every_wait_while_the_gpu_is_still_busy(gpu, open_cache):
    model, _, _ = stored(gpu, open_cache)
    with model.lookup(model.keys(range(8))) as hit:
        torch.cuda._sleep(2_000_000_000)
        load = model.retrieve(hit, TARGETS, by_layer=True)
        assert all(load.wait_layer(name) for name in range(LAYERS))
        assert not load.done()
        assert load.result().tokens == 8


@pytest.mark.simulated
def test_a_load_that_fails_midway_is_false_for_the_layers_that_it_did_not_reach(gpu, open_cache):
    model, _, _ = stored(gpu, lambda **config: open_cache(faults=True, **config), kernel_below=0)
    gpu.fail("cudaMemcpyBatchAsync", after=2)
    with model.lookup(model.keys(range(8))) as hit:
        load = model.retrieve(hit, TARGETS, by_layer=True)
        assert not load.wait_layer(2)
        assert load.result().tokens == 0
