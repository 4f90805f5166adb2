from collections import deque
from contextlib import closing

import pytest
import torch

import kvplug
from kvplug.segments import Piece, Rotation, SegmentStore
from kvplug.testing import assert_idle

CPU = torch.device("cpu")
SHAPES = [(2, 8), (2, 4)] * 2
ROTATIONS = [Rotation(torch.tensor([1.0, 0.1, 0.01])), Rotation(torch.empty(0))]
DOCUMENT = list(range(1000, 1150))
NAMESPACE = "1d576f473e30e1b5aeed0e34d6a23cdf7a3a2cb9d2af51d1"


def open_store(cache):
    kv = kvplug.PagedKV([torch.zeros(4, 8, 16)], 8, format="a layout")
    return closing(SegmentStore(cache.register("m", revision="1", kv=kv), SHAPES, torch.float32))


def kv_at(position, start=0, end=150):
    """The tokens [start, end) of the document, if it begins at `position`."""
    numbers = torch.Generator().manual_seed(0)
    tensors = [torch.randn(150, *shape, generator=numbers)[start:end] for shape in SHAPES]
    for rotation, keys in zip(ROTATIONS, tensors[::2], strict=True):
        rotation.rotate(keys, rotation.cos_sin(torch.arange(start, end) + position))
    return list(zip(tensors[::2], tensors[1::2], strict=True))


def save(store, position=7, start=0, end=150, **names):
    piece = Piece(store.keys(DOCUMENT, **names).digests, position, position + start, position + end)
    assert store.save([piece], kv_at(position, start, end), ROTATIONS, CPU).ends() == [piece.end]


def cached(store, tokens=DOCUMENT, **names):
    with store.model.lookup(store.keys(tokens, **names)) as hit:
        return hit.tokens


def check_load(store, *places):
    keys = store.keys(DOCUMENT)
    pieces = [Piece(keys.digests, position, position + start, position + end) for position, start, end in places]
    with store.model.lookup(keys):
        batch = store.load(pieces, CPU)
        assert batch.ends() == [piece.end for piece in pieces]
    by_layer = zip(*(kv_at(*place) for place in places), strict=True)
    expected = [tuple(map(torch.cat, zip(*layer, strict=True))) for layer in by_layer]
    torch.testing.assert_close(list(batch.layers(ROTATIONS)), expected)


def test_any_part_of_a_segment_is_placed_anywhere(cache):
    with open_store(cache) as store:
        save(store)
        check_load(store, (0, 0, 150), (100_003, 16, 150), (500, 70, 129), (900, 64, 128))


def test_a_segment_is_completed_from_another_position(cache):
    with open_store(cache) as store:
        save(store, end=64)
        assert cached(store) == 64
        save(store, position=333, start=64)
        check_load(store, (41, 0, 150))


def test_a_load_says_how_far_each_piece_got(cache):
    with open_store(cache) as store:
        save(store, end=64)
        digests = store.keys(DOCUMENT).digests
        assert store.load([Piece(digests, 10, 26, 160), Piece(digests, 200, 270, 350)], CPU).ends() == [74, 270]


def test_segments_come_back_from_disk_and_after_a_restart(tmp_path):
    config = {"tiers": [{"type": "cpu", "size": "4MiB"}, {"type": "disk", "path": str(tmp_path), "size": "4MiB"}]}
    with kvplug.Cache(config) as cache, open_store(cache) as store:
        save(store)
        cache.flush()
        cache.clear(tier="cpu")
        check_load(store, (50, 16, 150))
        assert_idle(cache)
    with kvplug.Cache(config) as cache, open_store(cache) as store:
        check_load(store, (3000, 16, 150))


def test_through_the_server_which_lists_no_second_model(start_server):
    with kvplug.Cache(start_server().config) as cache, open_store(cache) as store:
        save(store)
        check_load(store, (50, 16, 150))
        assert (len(cache.status().models), cache.status().counters.lookups) == (1, 0)
        cache.clear(model="m")
        assert cached(store) == 0


def test_tokens_salts_and_tags_keep_segments_apart(cache):
    names = {"salt": "a", "tags": {"lora": "sql"}}
    with open_store(cache) as store:
        save(store, **names)
        assert cached(store, **names) == 192
        assert [cached(store, **names | other) for other in ({"salt": "b"}, {"salt": None}, {"tags": None})] == [0] * 3
        others = DOCUMENT[:128], [*DOCUMENT, 0], [*DOCUMENT[:-1], 5]
        assert [cached(store, tokens, **names) for tokens in others] == [0] * 3


def test_long_pieces_are_cut_into_batches_at_chunks(cache, monkeypatch):
    monkeypatch.setattr("kvplug.segments.store._MAX_BATCH_BYTES", 2 * 64 * 48 * 4)
    waiting = deque([Piece((), 10, 26, 160, id=1), Piece((), 200, 216, 350, id=2)])
    with open_store(cache) as store:
        batches = [[(piece.id, piece.start, piece.end) for piece in store.take_batch(waiting)] for _ in range(4)]
    assert batches == [[(1, 26, 138)], [(1, 138, 160), (2, 216, 264)], [(2, 264, 350)], []]


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (
            {},
            [
                "6b3cc658fd0f8943c54d24e4b1a74f4c47a896b1c2baa4f2a65d80949adc9ab5",
                "ec6b472e8a2208db582c1b07567d1d2dca31b51dd74c99f9e30677757636da99",
                "4657bbc7e3601c263b447b8ed62ef216da486bfd8e66582c72d28cbd9603d9b5",
            ],
        ),
        (
            {"salt": "tenant", "tags": {"a": "1"}},
            [
                "8325f4fb93f4b8fe1c7f53cc9e9759480889e60983d80f006e495c2fd32d1392",
                "fe1ef0b9b5fb27b73366409b8b2baae2c224e3361e91da68a08a0eb76efa5d89",
                "30928d8d9766541d5ad11500f4768b3c6eeb5c393cdef8dbb4b0950ef62fe77b",
            ],
        ),
    ],
    ids=["plain", "salt and tags"],
)
def test_the_stored_keys(open_cache, tier, names, keys):
    """They are part of the format. If one changes, users lose their segments: mend the code."""
    cache = open_cache(tiers=[{"type": "cpu", "size": "4MiB"}, tier.config])
    with open_store(cache) as store:
        save(store, **names)
        cache.flush()
    assert sorted(key.hex() for key in tier.stored()) == sorted(NAMESPACE + key for key in keys)


def test_the_stored_bytes(open_cache, tier):
    """Each layer's keys as at position 0 and then its values, with zeros after the segment's end."""
    cache = open_cache(tiers=[{"type": "cpu", "size": "4MiB"}, {**tier.config, "codec": "none"}])
    with open_store(cache) as store:
        save(store)
        cache.flush()
        last = store.model.chunk_keys(store.keys(DOCUMENT))[-1]
    found = torch.frombuffer(bytearray(tier.file(bytes(last)).read_bytes()[4096:]), dtype=torch.float32)
    padded = [torch.cat([own, torch.zeros(42, *own.shape[1:])]) for layer in kv_at(0, 128) for own in layer]
    torch.testing.assert_close(found, torch.cat([tensor.flatten() for tensor in padded]))
