"""Loads by layer on a CPU. tests/gpu/test_layers.py has those on CUDA."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import replace

import kvplug
from kvplug.client.copiers import Copy
from kvplug.connector import Report, Scheduler, Step, Worker
from kvplug.testing import MockEngine, MockGroup, MockRequest, wait_until

LAYERS = 6
NAMES = [f"layers.{index}.attn" for index in (3, 10, 2, 7, 5, 4)]
SOURCES, TARGETS = [7, 2, 5, 0, 1, 3, 6, 4], [9, 15, 8, 12, 13, 10, 14, 11]
TOKENS = range(16)
REQUEST = MockRequest(range(33))


def layers_of(layout="layer outermost", numbers=16):
    shape = (LAYERS, 16, numbers) if layout == "layer outermost" else (16, LAYERS, numbers)
    whole = torch.arange(1, LAYERS * 16 * numbers + 1, dtype=torch.int32).view(shape)
    return whole.unbind(shape.index(LAYERS))


def named(layers, naming="mapping"):
    if naming == "mapping":
        return kvplug.PagedKV(dict(zip(NAMES, layers, strict=True)), 2)
    if naming == "layers":
        return kvplug.PagedKV(layers, 2, layers=NAMES)
    regions = [
        kvplug.Region(layer, 0, 4 * layer.stride(0), 4 * layer.shape[1], layer=name)
        for name, layer in zip(NAMES, layers, strict=True)
    ]
    return kvplug.PagedKV.from_regions(regions, 2, block_count=16, format="numbers")


def stored(cache, kv):
    model = cache.register("m", revision="", kv=kv)
    blocks = dict.fromkeys(kv, SOURCES) if isinstance(kv, dict) else SOURCES
    assert model.store(model.keys(TOKENS), blocks).result().tokens == 16
    return model


def load(model, blocks=TARGETS):
    with model.lookup(model.keys(TOKENS)) as hit:
        return model.retrieve(hit, blocks, by_layer=True)


def has_arrived(layer):
    return torch.equal(layer[TARGETS], layer[SOURCES])


@pytest.fixture
def linger(monkeypatch):
    """A load by layer does not end after its copy until the test says so, so only its progress can end a wait."""
    may_end, run = threading.Event(), Copy.run

    def lingering(copy, *arguments):
        run(copy, *arguments)
        assert copy.progress is None or may_end.wait(30)

    monkeypatch.setattr(Copy, "run", lingering)
    yield may_end
    may_end.set()


@pytest.mark.parametrize("naming", ["mapping", "layers", "regions"])
@pytest.mark.parametrize("layout", ["layer outermost", "block outermost"])
def test_each_layer_is_there_when_its_wait_ends(open_cache, linger, layout, naming):
    # Large enough for several threads, and for a wait that ends too early to find its last block missing.
    layers = layers_of(layout, numbers=2**16)
    future = load(stored(open_cache("16MiB", copy={"threads": 3}), named(layers, naming)))
    for name, layer in zip(NAMES, layers, strict=True):
        assert future.wait_layer(name)
        assert layer[TARGETS[-1], -1] == layer[SOURCES[-1], -1]
        assert has_arrived(layer)
    assert not future.done()
    linger.set()
    assert future.result().tokens == 16
    assert future.wait_layer(NAMES[0])


def test_through_the_server(start_server, linger):
    layers = layers_of()
    with kvplug.Cache(start_server().config) as cache:
        future = load(stored(cache, named(layers)))
        assert all(future.wait_layer(name) and has_arrived(layer) for name, layer in zip(NAMES, layers, strict=True))
        linger.set()
        assert future.result().tokens == 16


def test_a_layer_whose_tensors_are_not_known_comes_with_the_last(cache):
    layers = layers_of()
    future = load(stored(cache, kvplug.PagedKV(layers, 2, layers=range(16, 19))))
    assert future.wait_layer(16)
    assert all(map(has_arrived, layers))


@pytest.mark.parametrize("order", ["LB012", "BL012", "0LB12"])
def test_groups_of_every_kind_on_two_ranks(cache, order):
    kinds = {"full": {}, "window": {"window": 4, "trim": True}, "wide": {"window": 12}, "state": {"recurrent": True}}
    engine = MockEngine(cache, groups=[MockGroup(name, order=order, **own) for name, own in kinds.items()], tp_size=2)
    engine.save(REQUEST)
    with engine.blocks_for(REQUEST) as blocks, engine.models[0].lookup(engine.keys(REQUEST), start=4) as hit:
        for model in engine.models:
            future = model.retrieve(hit, blocks, by_layer=True)
            # All the groups have a layer of this name.
            assert future.wait_layer(1)
            engine.check(REQUEST, blocks, model.rank, 4, 32)
            assert future.result().end == 32


def test_a_load_that_fails_midway(open_cache, monkeypatch):
    first, second = layers_of(), layers_of()
    kv = {"first": named(first), "second": kvplug.PagedKV(second, 2, layers=range(LAYERS))}
    model, may_fail, run = stored(open_cache(faults=True), kv), threading.Event(), Copy.run

    def failing(copy, *arguments):
        if copy.kv is kv["second"] and may_fail.wait(30):
            raise OSError("the copy failed")
        run(copy, *arguments)

    monkeypatch.setattr(Copy, "run", failing)
    future = load(model, dict.fromkeys(kv, TARGETS))
    assert (future.wait_layer(NAMES[-1]), has_arrived(first[-1])) == (True, True)
    may_fail.set()
    assert (future.wait_layer(0), future.wait_layer(NAMES[-1]), future.result().tokens) == (False, False, 0)


def test_no_layer_is_whole_if_the_pool_has_lost_a_chunk(open_cache):
    cache = open_cache(hold_seconds=0.01)
    model = stored(cache, named(layers_of()))
    with model.lookup(model.keys(TOKENS)) as hit:
        wait_until(lambda: not cache.status().holds)
        cache.clear()
        model.store(model.keys(TOKENS[:8]), SOURCES).result()
        future = model.retrieve(hit, TARGETS, by_layer=True)
    assert (future.wait_layer(NAMES[0]), future.result().tokens) == (False, 8)


@pytest.mark.parametrize(("change", "tokens"), [("request.shorten(8)", 8), ("request.veto()", 0)])
def test_no_layer_is_whole_if_a_plugin_cuts_the_load_short(open_cache, install_plugin, change, tokens):
    source = f"""
        @kvplug.hookimpl(wrapper=True)
        def kvplug_retrieve(request):
            {change}
            return (yield)
        """
    install_plugin("cut", source)
    future = load(stored(open_cache(plugins=["cut"]), named(layers_of())))
    assert (future.wait_layer(NAMES[0]), future.result().tokens) == (False, tokens)


def test_a_miss_has_nothing_to_wait_for(cache):
    future = load(cache.register("m", revision="", kv=named(layers_of())))
    assert (future.wait_layer(NAMES[0]), future.result().tokens) == (True, 0)


def test_cancelling_a_queued_load_ends_its_waits(cache, pause_copies):
    model, gate = stored(cache, named(layers_of())), pause_copies()
    running, queued = load(model), load(model)
    assert gate.reached.wait(30)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(queued.wait_layer, NAMES[0])
        assert (running.cancel(), queued.cancel(), waiting.result(30)) == (False, True, False)
    gate.resume.set()
    assert running.wait_layer(NAMES[0])


def test_it_does_not_wait_behind_other_loads(cache, monkeypatch):
    model, may_copy, run = stored(cache, named(layers_of())), threading.Event(), Copy.run
    monkeypatch.setattr(Copy, "run", lambda copy, *more: (copy.progress or may_copy.wait(30)) and run(copy, *more))
    with model.lookup(model.keys(TOKENS)) as hit:
        others = [model.retrieve(hit, SOURCES) for _ in range(5)]
    assert load(model).result().tokens == 16
    assert not any(other.done() for other in others)
    may_copy.set()


def test_wrong_names_are_refused(cache):
    layers = layers_of()
    with pytest.raises(kvplug.InputError, match=r"no layer 'layers\.3\.atn'.*layers\.3\.attn"):
        load(stored(cache, named(layers))).wait_layer("layers.3.atn")
    with pytest.raises(kvplug.InputError, match="name the layers"):
        load(stored(cache, kvplug.PagedKV(layers, 2)))
    model = cache.register("two groups", revision="1", kv={"a": named(layers), "b": kvplug.PagedKV(layers_of(), 2)})
    with model.lookup(model.keys([])) as hit, pytest.raises(kvplug.InputError, match="name the layers"):
        model.retrieve(hit, {"a": [], "b": []}, by_layer=True)


def step_that_loads(engine, requests):
    scheduler = Scheduler(engine.models[0])
    for number, request in enumerate(requests):
        engine.save(request)
        scheduler.begin(number, engine.keys(request), 33)
        assert scheduler.match(number, 0) == 32
        scheduler.claim(number, range(9 * number, 9 * number + 9), 32)
    return scheduler, scheduler.step()


@pytest.mark.parametrize("by_layer", [True, False])
def test_a_worker_waits_for_all_the_loads_of_a_step(cache, by_layer):
    engine, requests = MockEngine(cache), [REQUEST, MockRequest(range(100, 133))]
    (scheduler, step), worker = step_that_loads(engine, requests), Worker(engine.models[0])
    assert worker.wait_layer(0)
    worker.start_loads(step, by_layer=by_layer)
    assert (worker.wait_layer(0), worker.wait_layer(1)) == (True, True)
    for number, request in enumerate(requests):
        engine.check(request, {"kv": range(9 * number, 9 * number + 9)}, kvplug.Rank(), 0, 32)
    worker.wait()
    assert [item.complete for item in scheduler.update(Report.of(worker.poll()))] == [True, True]


@pytest.mark.parametrize("by_layer", [True, False])
@pytest.mark.parametrize("cause", ["a failed copy", "a job that ends within a block"])
def test_a_workers_wait_is_false_for_a_short_load_until_the_next_step(open_cache, monkeypatch, by_layer, cause):
    fails = cause == "a failed copy"
    engine = MockEngine(open_cache(faults=fails))
    (scheduler, step), worker = step_that_loads(engine, [REQUEST]), Worker(engine.models[0])
    if fails:
        monkeypatch.setattr(Copy, "run", lambda *_: 1 / 0)
    else:
        step = Step((replace(step.loads[0], end=30),))
    worker.start_loads(step, by_layer=by_layer)
    assert not worker.wait_layer(0)
    assert [item.complete for item in scheduler.update(Report.of(worker.poll()))] == [False]
    worker.start_loads(Step(), by_layer=by_layer)
    assert worker.wait_layer(0)
