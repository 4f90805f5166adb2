"""Eight ranks save long prompts in steps. Each call is about one rank's span, and no step holds up the others."""

import gc
from contextlib import ExitStack

import pytest
import torch

import kvplug
from kvplug.assembly import create_service
from kvplug.core import calls
from kvplug.core.faults import Faults
from kvplug.core.keys import fingerprint
from kvplug.core.namespace import Identity, Registration
from kvplug.core.service import InlineCaller, Operation, Service
from kvplug.core.steps import SLICE_KEYS
from kvplug.plugins import Plugins
from kvplug.testing import MockEngine, MockRequest

RANKS, PAGE = 8, 4096


def engine(cache, chunks):
    memories = [torch.arange(2 * chunks, dtype=torch.int32).view(-1, 1) * RANKS + tp for tp in range(RANKS)]
    ranks = [kvplug.Rank(tp=tp, tp_size=RANKS) for tp in range(RANKS)]
    return memories, [
        cache.register("m", revision="", kv=kvplug.PagedKV([memory], 1), rank=rank)
        for memory, rank in zip(memories, ranks, strict=True)
    ]


def save(models, keys, step):
    for start in range(0, keys.tokens, step):
        for model in models:
            model.store(keys, range(keys.tokens), start=start, end=start + step).result()


def hit_tokens(models, keys):
    with models[0].lookup(keys) as hit:
        return hit.tokens


def test_a_store_and_a_load_of_several_spans_move_the_right_bytes(open_cache):
    chunks = 2 * calls.MAX_STORED_CHUNKS + 7
    memories, models = engine(open_cache(size=chunks * RANKS * PAGE, chunk_tokens=1), chunks)
    save(models, keys := models[0].keys(range(chunks)), chunks)
    with models[0].lookup(keys, start=5) as hit:
        assert {model.retrieve(hit, range(chunks, 2 * chunks)).result().tokens for model in models} == {chunks - 5}
    for memory in memories:
        assert torch.equal(memory[chunks + 5 :], memory[5:chunks])
        assert not torch.equal(memory[chunks + 4], memory[4])


@pytest.mark.parametrize("eviction", ["lru", "reuse"])
@pytest.mark.parametrize("step", [7, 1000])
def test_heads_outlive_tails_and_every_rank_gets_its_room(open_cache, eviction, step):
    _, models = engine(open_cache(size=100 * RANKS * PAGE, chunk_tokens=1, eviction=eviction), 700)
    save(models, too_long := models[0].keys(range(700)), step)
    assert hit_tokens(models, too_long) == 100
    save(models, other := models[0].keys(range(30), salt="other"), step)
    assert (hit_tokens(models, too_long), hit_tokens(models, other)) == (70, 30)


def test_saving_one_more_chunk_sends_only_that_chunk(open_cache, monkeypatch):
    _, models = engine(open_cache(size=600 * RANKS * PAGE, chunk_tokens=1), 300)
    keys, made, start = models[0].keys(range(300)), [], Service.start
    for model in models:
        model.store(keys, range(300), end=299).result()
    monkeypatch.setattr(Service, "start", lambda *arguments: (made.append(arguments[1]), start(*arguments))[1])
    assert models[3].store(keys, range(300), start=299).result().tokens == 1
    reserve, commit = made
    assert (list(reserve.span.digests), reserve.earlier, type(commit)) == ([keys.digests[-1]], None, calls.Commit)


@pytest.fixture
def service(monkeypatch):
    """Every yield is a pause. Owner 0 has stored `PROMPT`."""
    monkeypatch.setattr("kvplug.core.service.STEP_SECONDS", 0)
    config = kvplug.load_config({"tiers": [{"type": "cpu", "size": len(PROMPT) * PAGE, "prefault": False}]})
    with ExitStack() as cleanup:
        service = create_service(config, Plugins(), faults := Faults(), cleanup)
        service.call(calls.Register(0, registration()))
        store(service, PROMPT)
        yield service
        assert not faults.counts()


PROMPT = [fingerprint(number) for number in range(6 * SLICE_KEYS)]


def registration(instance=""):
    layout = kvplug.Layout(block_size=1, block_bytes=64, dtype="", arrangement="")
    identity = Identity(name="m", revision="", hasher="")
    return Registration(identity=identity, chunk_tokens=1, groups={"kv": layout}, instance=instance)


def store(service, prompt):
    for first in range(0, len(prompt), 512):
        digests = prompt[first : first + 512]
        span = calls.Span(digests, {"kv": list(range(len(digests)))}, first, prompt[first - 1] if first else None)
        service.call(calls.Commit(0, service.call(calls.Reserve(0, span, prompt[:first])).ticket))


def begin(service, call):
    answers = []
    return Operation(service.state, call, InlineCaller(answers.append)), answers


@pytest.mark.parametrize("call", [calls.Lookup(0, PROMPT, 0), calls.Clear(), calls.GetStatus()], ids=type)
def test_a_long_job_pauses_for_other_calls(service, call):
    for owner in range(1, 600):
        service.call(calls.Register(owner, registration(str(owner))))
    (operation, answers), pauses = begin(service, call), 0
    while operation.advance():
        assert service.call(calls.Exists(0, [bytes(32)], "kv")) == [False]
        pauses += 1
    assert pauses >= 5
    assert len(answers) == 1


@pytest.mark.parametrize("pauses", range(1, 12, 2))
def test_a_hit_whose_chunks_are_evicted_during_a_pause_is_shortened_and_held_whole(service, pauses):
    operation, answers = begin(service, calls.Lookup(0, PROMPT, 0))
    for _ in range(pauses):
        assert operation.advance()
    store(service, [fingerprint(["other", number]) for number in range(100)])
    while operation.advance():
        pass
    assert answers[0].end == len(PROMPT) - 100
    assert service.call(calls.GetStatus()).tiers[0].held_bytes == answers[0].end * PAGE


@pytest.mark.parametrize("pauses", [1, 8, 14])
def test_an_owner_that_leaves_during_a_pause_leaves_nothing_held(service, pauses):
    operation, _ = begin(service, calls.Lookup(0, PROMPT, 0))
    for _ in range(pauses):
        assert operation.advance()
    service.call(calls.Unregister(0))
    while operation.advance():
        pass
    status = service.call(calls.GetStatus())
    assert (status.holds, status.leases, status.tiers[0].held_bytes) == (0, 0, 0)


@pytest.mark.parametrize("eviction", ["lru", "reuse"])
def test_cached_chunks_give_the_garbage_collector_no_objects(open_cache, eviction):
    cache = open_cache(size=5000 * PAGE, chunk_tokens=1, eviction=eviction)
    model = cache.register("m", revision="", kv=kvplug.PagedKV([torch.ones(500, 1)], 1))
    gc.collect()
    before = len(gc.get_objects())
    for salt in "abcdefghijkl":
        model.store(model.keys(range(500), salt=salt), range(500)).result()
    gc.collect()
    assert len(gc.get_objects()) - before < 1000


def one_rank(cache, chunks):
    return cache.register("m", revision="", kv=kvplug.PagedKV([torch.ones(chunks, 1)], 1))


@pytest.mark.parametrize(("cleared", "kept"), [(None, 0), ("m", 0), ("another", 1200)])
def test_a_clear_discards_all_the_spans_of_a_store_under_way(open_cache, pause_copies, cleared, kept):
    model, gate = one_rank(cache := open_cache(size=2000 * PAGE, chunk_tokens=1), 1200), pause_copies()
    stored = model.store(model.keys(range(1200)), range(1200))
    assert gate.reached.wait(30)
    cache._runtime.service.call(calls.Clear(cleared))
    gate.resume.set()
    assert stored.result().tokens == cache.status().tiers[0].chunks == kept


def test_a_hit_outlives_two_clears(open_cache):
    model, hits = one_rank(cache := open_cache(chunk_tokens=1), 4), []
    for _ in range(2):
        model.store(keys := model.keys(range(4)), range(4)).result()
        hits.append(model.lookup(keys))
        cache.clear()
    hits.pop().release()
    with hits[0]:
        assert model.retrieve(hits[0], range(4)).result().tokens == 4


def test_a_put_of_several_spans_loses_its_last_keys_first(open_cache):
    model, keys = one_rank(open_cache(size=1500 * PAGE, chunk_tokens=1), 1500), [b"%d" % n for n in range(1500)]
    assert all(model.put(keys, range(1500)).result())
    model.store(model.keys(range(500)), range(500)).result()
    assert model.exists(keys) == [True] * 1000 + [False] * 500


def test_a_head_that_is_stored_after_its_tail_still_outlives_it(open_cache):
    model = one_rank(open_cache(size=80 * PAGE, chunk_tokens=1), 80)
    for start, end in (40, 80), (0, 40), (50, 80):
        model.store(keys := model.keys(range(80)), range(80), start=start, end=end).result()
    model.store(model.keys(range(30), salt="other"), range(30)).result()
    assert hit_tokens([model], keys) == 50


def test_the_way_to_the_tail_of_a_long_prompt_is_walked_in_steps(service):
    span = calls.Span([bytes(32)], {"kv": [0]})
    (operation, answers), pauses = begin(service, calls.Reserve(0, span)), 0
    while operation.advance():
        pauses += 1
    assert pauses > len(PROMPT) / 256
    assert list(answers[0].locations["kv"]) == [0]
    assert service.call(calls.Lookup(0, PROMPT, 0)).end == len(PROMPT) - 1


def test_the_service_takes_the_longer_spans_of_earlier_clients(open_cache, monkeypatch):
    monkeypatch.setattr(calls, "STORED_SPAN_CHUNKS", 512)
    engine, request = MockEngine(open_cache(), blocks=2048), MockRequest(range(8 * 600))
    assert (engine.save(request), engine.load(request)) == (8 * 600, 8 * 600)
