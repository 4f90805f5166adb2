"""The exact prefix arrives layer by layer, during the first forward pass."""

from types import SimpleNamespace

import pytest
import torch
from tiny_models import FAMILIES, tiny

import kvplug
from kvplug.client.copiers import Copy
from kvplug_transformers import CachedGenerator
from kvplug_transformers.tensors import CacheShape

PROMPT = torch.randint(1, 128, (1, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def late_layers(monkeypatch):
    """A layer holds NaN until its wait. The layer `fails_at` never arrives; at "end", the result is empty."""
    load, made = SimpleNamespace(fails_at=None, waits=[]), []
    retrieve, empty_tensors = kvplug.Model.retrieve, CacheShape.empty_tensors

    def late(model, hit, blocks, by_layer=False):
        future = retrieve(model, hit, blocks, by_layer=by_layer)
        if not by_layer:
            return future
        loaded, tensors = future.result(), made[-1]
        arrived = [tensor.clone() for tensor in tensors]
        for tensor in tensors:
            tensor.fill_(torch.nan)

        def wait_layer(layer):
            load.waits.append(layer)
            if layer == load.fails_at:
                return False
            for index in (2 * layer, 2 * layer + 1):
                tensors[index].copy_(torch.zeros(()) if load.fails_at == "end" else arrived[index])
            return future.wait_layer(layer)

        result = kvplug.Loaded(0, 0) if load.fails_at == "end" else loaded
        return SimpleNamespace(wait_layer=wait_layer, result=lambda: result)

    monkeypatch.setattr(CacheShape, "empty_tensors", lambda *given: made.append(empty_tensors(*given)) or made[-1])
    monkeypatch.setattr(kvplug.Model, "retrieve", late)
    return load


def check_a_hit(generator, streams=False, **arguments):
    generator.generate(PROMPT, max_new_tokens=1)
    results = []
    for generate in (generator.model.generate, generator.generate):
        streamed = []
        streamer = SimpleNamespace(put=streamed.append, end=lambda streamed=streamed: streamed.append(0))
        scored = {"output_logits": True, "return_dict_in_generate": True, "streamer": streamer if streams else None}
        torch.manual_seed(1)
        output = generate(PROMPT, max_new_tokens=3, **scored, **arguments)
        results.append((output.sequences, output.logits, streamed))
    torch.testing.assert_close(*results, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_layer_is_read_before_its_wait(cache, late_layers, family):
    check_a_hit(generator := CachedGenerator(tiny(family), cache))
    assert (late_layers.waits, generator.reused_tokens) == ([0, 1], 32)


@pytest.mark.parametrize("fails_at", [None, 0, 1, "end"])
@pytest.mark.parametrize(
    "arguments", [{"streams": True, "do_sample": True}, {"num_beams": 3}, {"prefill_chunk_size": 7}], ids=str
)
def test_a_load_that_fails_midway_gives_the_right_tokens(cache, late_layers, fails_at, arguments):
    late_layers.fails_at = fails_at
    check_a_hit(generator := CachedGenerator(tiny(), cache), **arguments)
    assert (late_layers.waits[0], generator.reused_tokens) == (0, 32)


def test_the_prompt_is_computed_if_every_load_fails(monkeypatch):
    run = Copy.run
    monkeypatch.setattr(Copy, "run", lambda copy, *more: run(copy, *more) if copy.to_host else 1 / 0)
    with kvplug.Cache({"chunk_tokens": 16, "tiers": [{"type": "cpu", "size": "4MiB"}]}) as cache:
        check_a_hit(generator := CachedGenerator(tiny(), cache), streams=True)
        assert (generator.reused_tokens, cache.faults) == (0, {"retrieve": 2})
