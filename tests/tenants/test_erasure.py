"""Erasing a tenant removes all of its chunks and no others, and says what it could not do."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import kvplug
from kvplug.connector import Report, Scheduler, Worker
from kvplug.core import calls
from kvplug.segments import Piece, SegmentStore
from kvplug.testing import MockEngine, MockRequest, MockTier, wait_until
from kvplug_storage_disk import DiskTier

ALICE, BOB, NOBODY = (MockRequest(range(64), salt) for salt in ("alice's secret", "bob's secret", None))
DATA = Path(__file__).parents[1] / "data"


def removed(result):
    return {tier.tier: tier.chunks for tier in result.tiers}


def erase_in_background(cache, salt):
    return ThreadPoolExecutor().submit(cache._runtime.service.call, calls.Clear(tenant=kvplug.tenant_label(salt)))


def test_a_label_never_changes():
    assert kvplug.tenant_label("alice") == "715fa4a9e14973ca7ef3b11734fae7bc"


@pytest.mark.parametrize("kind", ["disk", "gds", "gds first", "a third party's"])
def test_every_model_and_rank_after_a_restart(start, disk, tier, kind):
    below = tier.config if kind == "a third party's" else disk | {"type": kind.split()[0]}
    config = {"tiers": [below]} if kind == "gds first" else {}
    cache = start(below, **config)
    for name in ("kept", "retired"):
        engine = MockEngine(cache, name, tp_size=8)
        assert [engine.save(request) for request in (ALICE, BOB, NOBODY)] == [64] * 3
    cache = start(below, **config)
    assert cache.clear(tenant=ALICE.salt, dry_run=True).tiers[1].chunks == 128
    assert cache.clear(tenant=ALICE.salt).tiers[1] == kvplug.TierCleared(below["type"], 128, unlabelled_chunks=128)
    for name in ("kept", "retired"):
        engine = MockEngine(cache, name, tp_size=8)
        assert [engine.load(request) for request in (ALICE, BOB, NOBODY)] == [0, 64, 64]
    assert engine.save(ALICE) == engine.load(ALICE) == 64


def test_the_pool_frees_the_bytes_and_one_model_can_be_chosen(start):
    cache = start()
    first, second = MockEngine(cache, "first"), MockEngine(cache, "second")
    for engine in (first, second):
        engine.save(ALICE), engine.save(BOB)
    result = cache.clear(tenant=ALICE.salt, model="first")
    assert (removed(result), result.unlabelled_may_remain) == ({"cpu": 8}, False)
    assert [first.load(ALICE), second.load(ALICE), first.load(BOB)] == [0, 64, 64]
    labels = map(kvplug.tenant_label, (BOB.salt, ALICE.salt))
    assert list(cache.status().tiers[0].largest_tenants.items()) == list(
        zip(labels, [16 * 4096, 8 * 4096], strict=True)
    )


def test_no_file_and_no_log_has_the_salt_and_no_chunk_is_read(start, disk, files, caplog, monkeypatch):
    caplog.set_level("DEBUG")
    engine = MockEngine(cache := start(disk))
    engine.save(ALICE), engine.save(BOB), engine.save(NOBODY), cache.flush()
    assert len(files()) == 24
    assert not any(b"secret" in path.read_bytes() or b"secret".hex() in path.name for path in files())
    monkeypatch.setattr(DiskTier, "read", None)
    assert removed(cache.clear(tenant=ALICE.salt)) == {"cpu": 8, "disk": 8}
    assert "may be the erased tenant's" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize("kind", ["disk", "gds"])
def test_what_the_first_release_stored_hits_and_is_reported_until_it_is_removed(start, disk, kind):
    """Commit 71bf0b4 wrote that folder. Never write it again."""
    shutil.copytree(DATA / "folder-v1", disk["path"])
    salted, plain = MockRequest(range(16), "alice"), MockRequest(range(16))
    engine = MockEngine(cache := start(disk | {"type": kind}))
    result = cache.clear(tenant="alice")
    assert (result.chunks, result.unlabelled_may_remain, result.tiers[1].unlabelled_chunks) == (0, True, 4)
    assert engine.load(salted) == engine.load(plain) == 16
    (old,) = cache.list_chunks(tier=kind).counts
    assert (old.model[:8], old.chunks, old.oldest) == ("unknown ", 4, None)
    engine.save(BOB), cache.flush()
    assert cache.clear(unlabelled=True).tiers[1].chunks == 4
    assert not cache.clear(tenant="alice").unlabelled_may_remain
    assert [engine.load(request) for request in (salted, plain, BOB)] == [0, 0, 64]


def test_a_hit_on_an_unlabelled_chunk_renews_its_file_unless_they_are_not_looked_for(start, disk, files):
    shutil.copytree(DATA / "folder-v1", disk["path"])
    request, before = MockRequest(range(16), "alice"), max(path.stat().st_mtime_ns for path in files())
    assert MockEngine(start(disk, backing={"find_unlabelled": False})).load(request) == 0
    assert MockEngine(start(disk)).load(request) == 16
    wait_until(lambda: sum(path.stat().st_mtime_ns > before for path in files()) == 2)


@pytest.mark.parametrize("fault", [{"delete": "raise"}, {"delete": "lie"}, {"delete": "hang"}, {"read": "raise"}])
def test_a_tier_that_does_not_confirm_fails_the_erasure_of_that_tier_alone(start, disk, tier, fault):
    engine = MockEngine(
        cache := start(disk, tier.config, backing={"call_seconds": 0.1 if "hang" in fault.values() else 5})
    )
    engine.save(ALICE), cache.flush()
    wait_until(lambda: engine.save(ALICE) and len(tier.stored()) == 8)
    tier.misbehave(**fault)
    with pytest.raises(kvplug.ClearError, match=r"may not be clear: .*mock") as failure:
        cache.clear(tenant=ALICE.salt)
    assert (removed(failure.value.result)["cpu"], removed(failure.value.result)["mock"]) == (8, None)
    tier.misbehave()


def test_a_tier_with_only_the_five_methods_cannot_erase(start, tier, monkeypatch):
    monkeypatch.setattr(MockTier, "keys", kvplug.BackingTier.keys)
    engine = MockEngine(cache := start(tier.config))
    engine.save(ALICE), cache.flush()
    assert tier.stored() == set(map(bytes, engine.models[0].chunk_keys(engine.keys(ALICE))))
    with pytest.raises(kvplug.UnavailableError, match="mock: it cannot erase by tenant"):
        cache.clear(tenant=ALICE.salt)
    assert cache.list_chunks().errors == {"mock": "its plugin cannot list its chunks"}


@pytest.mark.parametrize("kind", ["disk", "gds"])
def test_stores_that_are_copying_or_queued_keep_nothing(start, disk, files, pause_copies, kind):
    cache = start(disk) if kind == "disk" else start(tiers=[disk | {"type": "gds"}])
    (model,), gate = MockEngine(cache).models, pause_copies()
    requests = [*(MockRequest([n, *range(63)], ALICE.salt) for n in range(4)), BOB]
    stores = [model.store(model.keys(it.tokens, salt=it.salt), range(16)) for it in requests]
    assert gate.reached.wait(30)
    erased = erase_in_background(cache, ALICE.salt)
    pool = cache._runtime.service.service.state.pool
    wait_until(lambda: pool.erasures.forbid(kvplug.tenant_label(ALICE.salt), 0))
    if kind == "disk":  # a worker's own write is waited for
        erased.result()
    gate.resume.set()
    erased.result().check()
    assert [store.result().tokens for store in stores][1:] == [0, 0, 0, 64]
    cache.flush()
    assert {count.tenant for count in cache.list_chunks().counts} == {kvplug.tenant_label(BOB.salt)}
    assert len(files()) == 8


def test_writes_that_are_under_way_or_queued_do_not_land_afterwards(start, tier):
    engine = MockEngine(cache := start(tier.config, backing={"threads": 1}))
    tier.misbehave(write="hang")
    engine.save(ALICE)
    wait_until(lambda: tier.calls("write"))
    engine.save(MockRequest(range(1, 65), ALICE.salt)), engine.save(BOB)
    erased = erase_in_background(cache, ALICE.salt)
    wait_until(lambda: cache.status().tiers[0].chunks == 8)
    assert not erased.done()
    tier.misbehave()
    erased.result().check(), cache.flush()
    assert tier.stored() == set(map(bytes, engine.models[0].chunk_keys(engine.keys(BOB))))


def test_a_read_under_way_brings_nothing_back_and_others_go_on(start, tier, monkeypatch):
    engine = MockEngine(cache := start(tier.config))
    engine.save(ALICE), engine.save(BOB), cache.flush(), cache.clear(tier="cpu")
    read, has_read, may_return = MockTier.read, [], []

    def slow_read(self, keys, into):
        lengths = read(self, keys, into)
        if not has_read:
            has_read.append(True)
            wait_until(lambda: may_return)
        return lengths

    monkeypatch.setattr(MockTier, "read", slow_read)
    lookup = engine.models[0].lookup_async(engine.keys(ALICE))
    wait_until(lambda: has_read)
    tier.misbehave(delete="hang")
    erased = erase_in_background(cache, ALICE.salt)
    wait_until(lambda: tier.calls("delete"))
    assert (engine.load(BOB), engine.load(ALICE), engine.save(ALICE)) == (64, 0, 0)
    tier.misbehave()
    erased.result().check()
    may_return.append(True)
    assert lookup.result().tokens == engine.load(ALICE) == 0


def test_a_held_hit_is_delivered_and_then_freed(start):
    engine = MockEngine(cache := start())
    engine.save(ALICE)
    (model,) = engine.models
    with engine.blocks_for(ALICE) as blocks, model.lookup(engine.keys(ALICE)) as hit:
        cache.clear(tenant=ALICE.salt)
        assert (engine.load(ALICE), model.retrieve(hit, blocks).result().tokens) == (0, 64)
        engine.check(ALICE, blocks, model.rank, 0, 64)
    wait_until(lambda: cache.status().tiers[0].used_bytes == 0)


def test_the_label_follows_every_way_of_storing(start_server, disk):
    """Through a server: a connector's job, a tail, `put`, an offload, and a prompt that is too long for the pool."""
    server = start_server(tiers=[{"type": "cpu", "size": "256KiB"}, disk])
    with kvplug.Cache(server.config) as cache:
        engine = MockEngine(cache, instance="one", blocks=512)
        (model,) = engine.models

        def keys(first, tokens=16):
            return model.keys(range(first, first + tokens), salt="alice")

        scheduler, worker = Scheduler(model), Worker(model)
        scheduler.begin(1, keys(0), 16, load=False), scheduler.save(1, range(4), 16)
        worker.start_saves(scheduler.step()), worker.wait(), scheduler.update(Report.of(worker.poll()))
        with model.for_tails(4) as tails:
            tails.store(tails.keys(range(4), salt="alice"), [0]).result()
        model.put(model.opaque_keys(["a"], salt="alice"), range(2)).result()
        with model.export("request", range(4)):
            assert cache.offload("mock", "request", keys(1), range(4), instance="one").result().tokens == 16
        cache.flush()
        assert model.store(keys(2, 800), range(200)).result().tokens == 800
        cache.flush()
        assert {count.tenant for count in cache.list_chunks().counts} == {kvplug.tenant_label("alice")}
        assert removed(cache.clear(tenant="alice"))["disk"] == 2 + 1 + 1 + 2 + 100
        assert cache.list_chunks().counts == []


def test_segments_are_erased(start, disk):
    class NoRotation:
        def cos_sin(self, shifts):
            return torch.zeros(len(shifts), 1)

        def rotate(self, keys, cos_sin):
            pass

    store = SegmentStore(MockEngine(cache := start(disk)).models[0], [(1, 8), (1, 8)], torch.float32)
    keys, layer = store.keys(range(100), salt="alice"), torch.ones(100, 1, 8)
    assert store.save([Piece.of(keys, 0, 0, 100)], [(layer, layer)], [NoRotation()], "cpu").ends() == [100]
    cache.flush()
    assert removed(cache.clear(tenant="alice")) == {"cpu": 2, "disk": 2}
    assert store.model.lookup(keys).tokens == 0


def test_routers_and_notes_forget_what_is_erased(start, disk):
    engine = MockEngine(cache := start(disk))
    (model,) = engine.models
    model.changes().result()
    engine.save(ALICE), engine.save(NOBODY), cache.flush()
    model.leave_notes([kvplug.ChunkNote(bytes(model.chunk_keys(engine.keys(NOBODY))[0]), 0, b"tokens")])
    model.changes().result()
    cache.clear(tenant=ALICE.salt)
    gone = {(event.tier, key) for event in model.changes().result().events for key in event.keys}
    assert gone == {(tier, bytes(key)) for tier in ("cpu", "disk") for key in model.chunk_keys(engine.keys(ALICE))}
    notes = cache._runtime.service.service.state.recorder.journal._notes.by_key
    assert len(notes) == 1
    cache.clear(unlabelled=True)
    assert not notes


def test_plugins_see_the_label(start, install_plugin):
    source = """
        seen = []

        @kvplug.hookimpl
        def kvplug_store(request):
            seen.append(request.tenant)

        @kvplug.hookimpl
        def kvplug_events(events):
            seen.extend(event.tenant for event in events if isinstance(event, kvplug.LookedUp))
    """
    module = install_plugin("watcher", source)
    engine = MockEngine(cache := start(plugins=["watcher"]))
    engine.save(NOBODY), engine.save(ALICE), engine.load(BOB), cache.flush()
    assert __import__(module).seen == ["", kvplug.tenant_label(ALICE.salt), kvplug.tenant_label(BOB.salt)]


@pytest.mark.parametrize(
    "arguments", [{"tenant": None}, {"tenant": 7}, {"tenant": b"a"}, {"tenant": "a", "unlabelled": True}]
)
def test_bad_input_removes_nothing(start, arguments):
    engine = MockEngine(cache := start())
    engine.save(NOBODY)
    with pytest.raises(kvplug.InputError, match="tenant"):
        cache.clear(**arguments)
    assert engine.load(NOBODY) == 64
