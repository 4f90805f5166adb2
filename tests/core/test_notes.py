"""What an engine says of its chunks reaches the engines that follow `changes`, also after it has gone."""

import kvplug
from kvplug.core.observe import notes
from kvplug.testing import MockEngine, MockRequest, MockTier

REQUEST = MockRequest(range(32))


def leave_notes(engine, request=REQUEST, data=b"tokens"):
    keys = [key.namespace + key.digest for key in engine.models[0].chunk_keys(engine.keys(request))]
    engine.models[0].leave_notes(kvplug.ChunkNote(key, n, data) for n, key in reversed(list(enumerate(keys))))


def follower(cache, name="mock"):
    model = MockEngine(cache, name).models[0]
    assert not model.changes().result().is_whole
    return model


def news(model):
    """The position and tier of each stored chunk that came with a note."""
    changes = model.changes().result()
    positions = {note.key: note.position for note in changes.notes + changes.earlier_notes}
    stored = (event for event in changes.events if isinstance(event, kvplug.ChunksStored))
    return [(positions[key], event.tier) for event in stored for key in event.keys if key in positions]


def test_a_new_follower_is_told_of_each_tier_from_the_head_of_the_prompt(open_cache, tmp_path):
    cache = open_cache(tiers=[{"type": "cpu", "size": "4MiB"}, MockTier(tmp_path).config])
    engine = MockEngine(cache)
    leave_notes(engine)
    engine.save(REQUEST, end=24)
    cache.flush()
    engine.close()
    assert news(follower(cache)) == [(n, tier) for n in range(3) for tier in ("cpu", "mock")]
    assert news(follower(cache, "another model")) == []
    cache.clear(tier="cpu")
    assert news(follower(cache)) == [(n, "mock") for n in range(3)]
    cache.clear()
    assert news(follower(cache)) == []


def test_a_note_comes_once_whether_it_is_left_before_or_after_the_store(cache):
    engine, model = MockEngine(cache), follower(cache)
    engine.save(REQUEST, end=16)
    leave_notes(engine)
    assert set(news(model)) == {(0, "cpu"), (1, "cpu")}
    engine.save(REQUEST)
    assert sorted(news(model)) == [(2, "cpu"), (3, "cpu")]
    model.lookup(engine.keys(REQUEST)).release()
    assert news(model) == []


def test_a_note_goes_with_its_chunk(open_cache):
    cache = open_cache("32KiB")
    engine = MockEngine(cache)
    leave_notes(engine)
    engine.save(REQUEST)
    engine.save(MockRequest(range(100, 164)))
    engine.save(REQUEST)
    assert news(follower(cache)) == []


def test_a_long_backlog_comes_in_pages_and_the_oldest_notes_are_dropped(open_cache, monkeypatch):
    monkeypatch.setattr(notes, "_MAX_BYTES", 300 * 1400)
    cache = open_cache()
    engine = MockEngine(cache)
    for first in range(100):
        leave_notes(engine, request := MockRequest([first, *range(31)]), bytes(1000))
        engine.save(request)
    model = follower(cache)
    assert [len(news(model)) for _ in range(3)] == [256, 44, 0]


def test_news_comes_in_pages_too_and_again_for_a_follower_that_fell_behind(cache, monkeypatch):
    engine, model = MockEngine(cache), follower(cache)
    for first in range(100):
        leave_notes(engine, request := MockRequest([first, *range(31)]))
        engine.save(request)
    assert [len(news(model)) for _ in range(3)] == [256, 144, 0]
    monkeypatch.setattr("kvplug.core.observe.changes._MAX_UNTAKEN_KEYS", 2)
    engine.save(MockRequest(range(500, 532)))
    assert [len(news(model)) for _ in range(4)] == [0, 256, 144, 0]
