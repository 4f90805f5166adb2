"""Bad input raises a KVPlugError that names the cause, and changes nothing."""

from types import SimpleNamespace

import pytest
import torch

import kvplug
from kvplug import PagedKV, Region

META = torch.zeros(4, 2, device="meta")


@pytest.fixture
def t(cache):
    tensor = torch.randn(16, 4, 8)
    model = cache.register("m", revision="", kv=PagedKV([tensor], 4))
    other = cache.register("other", revision="", kv={"a": PagedKV([tensor], 16), "b": PagedKV([tensor], 16)})
    cached = model.keys(range(16))
    model.store(cached, range(4)).result()
    with model.lookup(cached) as hit:
        kv, new = PagedKV([tensor], 4), model.keys(range(1, 17))
        yield SimpleNamespace(cache=cache, tensor=tensor, model=model, other=other, kv=kv, new=new, hit=hit)


CALLS = [
    (lambda t: t.model.store(t.new, [0, 1, 2, 16]), "block id 16 at position 3 .* out of range"),
    (lambda t: t.model.store(t.new, [0, -1, 2, 3]), "block id -1 .* out of range"),
    (lambda t: t.model.store(t.new, [0, 1, 2, 2**70]), "out of range"),
    (lambda t: t.model.store(t.new, [0, 1, 2]), "too few blocks.* need 4, not 3"),
    (lambda t: t.model.store(t.new, [0, 1, 2, 1.0]), "1.0 .* not an integer"),
    (lambda t: t.model.store(t.new, [0, 1, 2, True]), "True .* not an integer"),
    (lambda t: t.model.store(t.new, [0, None, 2, 3]), "position 1 .* is None"),
    (lambda t: t.model.store(t.new, {0, 1, 2, 3}), "must be a list, not set"),
    (lambda t: t.model.store(t.new, None), "must be a list"),
    (lambda t: t.model.store(t.new, {"kw": [0, 1, 2, 3]}), "'kw'.*'kv'"),
    (lambda t: t.model.store(t.new, range(4), start=-4), "start must be"),
    (lambda t: t.model.store(t.new, range(4), start=3), "inside a block"),
    (lambda t: t.model.store(list(range(16)), range(4)), "model.keys"),
    (lambda t: t.model.store(t.other.keys(range(16)), range(4)), "chunks of 16 tokens, not of 8"),
    (lambda t: t.other.store(t.other.keys(range(16)), [0]), "mapping.*'a', 'b'"),
    (lambda t: t.model.retrieve(t.hit, [8, 9, 10, 99]), "block id 99"),
    (lambda t: t.model.retrieve(t.hit, [8, 9, 10]), "too few blocks"),
    (lambda t: t.model.retrieve(t.hit, [8, 9, 10, 8]), "block id 8 appears twice"),
    (lambda t: t.model.retrieve(t.hit, [None, 9, 10, 11]), "is None"),
    (lambda t: t.model.retrieve(t.new, range(4)), "hit that lookup returned"),
    (lambda t: t.model.lookup(t.new, end="8"), "end must be"),
    (lambda t: t.model.put(["a"], [0]), "too few blocks"),
    (lambda t: t.model.put(["a"], [0, 1, 2]), "too many blocks"),
    (lambda t: t.model.keys(META[0]), "meta device"),
    (lambda t: t.model.lookup(t.new, seconds=-1), "seconds must be"),
    (lambda t: t.cache.clear(tier="cup"), "nearest is 'cpu'"),
    (lambda t: t.cache.offload("m", "e", t.new, range(4), instance="i"), "needs a server"),
    (lambda t: PagedKV({t.tensor}, 4), "order differs"),
    (lambda t: PagedKV([t.tensor[1:], t.tensor[:-1]], 4), "different blocks overlap"),
    (lambda t: kvplug.Layout(block_size=1, block_bytes=1, dtype=torch.half, arrangement=""), "must be strings"),
    (lambda t: t.model.put([1], [0, 1]), "bytes or a string"),
    (lambda t: t.model.exists("abc"), "must be a list"),
    (lambda t: t.model.get(["a"], [0, 1], group="kw"), "nearest is 'kv'"),
    (lambda t: t.other.exists(["a"]), "several groups"),
    (lambda t: t.model.keys([1, -5, 3]), "token -5 at position 1 is negative"),
    (lambda t: t.model.keys(torch.tensor([1, -5])), "negative"),
    (lambda t: t.model.keys([2**32]), "too large"),
    (lambda t: t.model.keys(torch.ones(3)), "not an integer"),
    (lambda t: t.model.keys(torch.ones(1, 3, dtype=torch.long)), "not a batch"),
    (lambda t: t.model.keys("text"), "not str"),
    (lambda t: t.model.keys(b"text"), "not bytes"),
    (lambda t: t.model.keys([1], salt=5), "salt must be a string"),
    (lambda t: t.model.keys([1], tags={"lora": 5}), "tag 'lora' must be a string"),
    (lambda t: t.model.keys([1], tags=["lora"]), "tags must be a mapping"),
    (lambda t: t.model.keys([1], media=["cat.png"]), "kvplug.Media"),
    (lambda t: t.new.extend([1], media=[kvplug.Media("late", 3, 2)]), "already have keys"),
    (lambda t: t.cache.register(None, revision="", kv=t.kv), "name must be a string"),
    (lambda t: t.cache.register("m", revision=None, kv=t.kv), "revision must be a string"),
    (lambda t: t.cache.register("m", revision="", kv=[t.tensor]), "PagedKV"),
    (lambda t: t.cache.register("m", revision="", kv={}), "at least one group"),
    (lambda t: t.cache.register("m", revision="", kv=t.kv, settings={"a": object()}), "JSON"),
    (lambda t: t.cache.register("m", revision="", kv=t.kv, rank=0), "kvplug.Rank"),
    (lambda t: t.cache.register("m", revision="", kv=t.kv, rank=kvplug.Rank(tp=2, tp_size=2)), "tp < tp_size"),
    (lambda t: t.cache.register("m", revision="", kv=t.kv, rank=kvplug.Rank(pp_size=2)), "layers"),
    (lambda t: t.cache.register("m", revision="", kv=t.kv, chunk_tokens=2**18), "takes 8 MiB.* holds 4 MiB"),
    (lambda t: PagedKV([t.tensor, t.tensor[1:]], 4), "tensor 1 has 15 blocks, but tensor 0 has 16"),
    (lambda t: PagedKV([torch.zeros(4, 2), META], 4), "cpu and meta"),
    (lambda t: PagedKV([], 4), "at least one tensor"),
    (lambda t: PagedKV(None, 4), "torch tensor"),
    (lambda t: PagedKV([t.tensor.numpy()], 4), "torch tensor, not ndarray"),
    (lambda t: PagedKV([t.tensor[:0]], 4), "holds no blocks"),
    (lambda t: PagedKV([t.tensor.to_sparse()], 4), "sparse"),
    (lambda t: PagedKV([t.tensor[:1].expand(8, 4, 8)], 4), "overlaps itself along axis 0"),
    (lambda t: PagedKV([t.tensor], 0), "block_size"),
    (lambda t: PagedKV([t.tensor], 4, window=0), "window"),
    (lambda t: PagedKV([t.tensor], 4, window=8, recurrent=True), "either"),
    (lambda t: PagedKV.from_regions([Region(t.tensor, 4, 128, 128)], 4, block_count=16, format=""), "spans 2048"),
    (lambda t: PagedKV.from_regions([Region(t.tensor, 0, 64, 128)], 4, block_count=2, format=""), "overlap"),
    (lambda t: PagedKV.from_regions([Region(t.tensor, -4, 8, 8)], 4, block_count=2, format=""), "offset"),
    (lambda t: PagedKV.from_regions([t.tensor], 4, block_count=2, format=""), "kvplug.Region"),
    (lambda t: kvplug.Key.parse("llama@0@abc"), "not a kvplug key"),
]


@pytest.mark.parametrize(("call", "cause"), CALLS, ids=[cause for _, cause in CALLS])
def test_it_is_named_and_changes_nothing(t, call, cause):
    def state():
        t.cache.flush()
        status = t.cache.status()
        return t.tensor.tolist(), status.tiers[0].used_bytes, status.models, status.holds, status.counters

    before = state()
    with pytest.raises(kvplug.KVPlugError, match=cause):
        call(t)
    assert state() == before


def test_a_hit_serves_only_its_own_model_and_only_until_released(t):
    stranger = t.cache.register("m", revision="2", kv=t.kv)
    with pytest.raises(kvplug.InputError, match="another model"):
        stranger.retrieve(t.hit, range(4))
    t.hit.release()
    with pytest.raises(kvplug.ClosedError, match="released"):
        t.model.retrieve(t.hit, range(4))


@pytest.mark.parametrize("move", [lambda x: x.resize_(1000, 4, 8), lambda x: setattr(x, "data", x.clone())])
def test_memory_that_has_moved_is_not_copied(t, move):
    move(t.tensor)
    with pytest.raises(kvplug.LayoutError, match="resized or moved"):
        t.model.store(t.new, range(4))


@pytest.mark.parametrize("closed", ["cache", "model"])
def test_closed(closed):
    kv = PagedKV([torch.zeros(4, 8)], 128)
    with kvplug.Cache({"tiers": [{"type": "cpu", "size": "1MiB"}]}) as cache:
        model = cache.register("m", revision="", kv=kv)
        keys = model.keys(range(256))
        model.store(keys, [0, 1]).result()
        hit = model.lookup(keys)
        calls = [
            lambda: model.keys([1]),
            lambda: model.bind(kv),
            lambda: model.lookup(keys),
            lambda: model.store(keys, [0, 1]),
            lambda: model.retrieve(hit, [0, 1]),
            lambda: model.exists(keys),
        ]
        if closed == "cache":
            calls += [cache.flush, cache.status, lambda: cache.register("m", revision="", kv=kv)]
        (cache if closed == "cache" else model).close()
        for call in calls:
            with pytest.raises(kvplug.ClosedError, match=f"{closed} .*is closed"):
                call()
        assert not hit.claim()
        hit.release()


def test_a_load_may_not_overwrite_a_block_that_the_engine_has(cache):
    model = cache.register("m", revision="", kv=PagedKV([torch.randn(4, 4, 8)], 4))
    model.store(keys := model.keys(range(16)), range(4)).result()
    with model.lookup(keys, start=8) as hit:
        with pytest.raises(kvplug.InputError, match="block id 0 appears twice"):
            model.retrieve(hit, [0, 1, 0, 3])
        assert model.retrieve(hit, [0, 1, 2, 3]).result().tokens == 8
