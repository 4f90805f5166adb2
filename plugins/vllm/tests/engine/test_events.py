"""What a cache-aware router learns from vLLM's event stream."""

import json
import signal
import time

import msgspec
import pytest
import zmq
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVEventBatch
from vllm_process import Served, prompt, transfer
from vllm_standin import StandIn

import kvplug
from kvplug.testing import MockEngine, MockGroup, MockRequest, MockTier, ServerProcess, wait_until


class Router:
    """It fails on an event of kvplug's that does not say of a block what vLLM's own did."""

    def __init__(self, drops_orphans=False):
        self._drops_orphans = drops_orphans
        self.blocks = {"GPU": set(), "CPU": set(), "STORAGE": set()}
        self.block_size, self._described = 0, {}
        self.orphans = 0
        """Events whose parent it did not know, which llm-d drops."""

    def publish(self, batch):
        for event in msgspec.msgpack.decode(msgspec.msgpack.encode(batch), type=KVEventBatch).events:
            if isinstance(event, BlockStored):
                self._stored(event)
            elif isinstance(event, BlockRemoved):
                self.blocks[event.medium] -= {(event.group_idx, each) for each in event.block_hashes}
            else:
                self.blocks = {medium: set() for medium in self.blocks}

    def counts(self):
        return len(self.blocks["CPU"]), len(self.blocks["STORAGE"])

    def shutdown(self):
        pass

    def _stored(self, event):
        parents = [event.parent_block_hash, *event.block_hashes]
        self.block_size = size = event.block_size
        parent = event.group_idx, event.parent_block_hash
        if not (event.parent_block_hash is None or any(parent in each for each in self.blocks.values())):
            self.orphans += 1
            if self._drops_orphans:
                return
        for at, each in enumerate(event.block_hashes):
            own = [rows and rows[at] for rows in (event.extra_keys, getattr(event, "lookahead_token_ids", None))]
            facts = (parents[at], event.token_ids[at * size :][:size], *own, event.kv_cache_spec_kind, event.lora_name)
            # vLLM's own events skip some blocks of a window, so their fields do not line up.
            if event.kv_cache_spec_kind != "sliding_window":
                assert self._described.setdefault(each, facts) == facts
            self.blocks[event.medium].add((event.group_idx, each))


@pytest.fixture
def watched(closing):
    def start(server, **more):
        settings = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        engine = closing(StandIn(transfer({**server.config, "chunk_tokens": 32}), kv_events_config=settings, **more))
        engine.scheduler.kv_event_publisher = router = Router()
        return engine, router

    return start


@pytest.mark.parametrize("more", [{}, {"drafts": True}, {"window": 64}], ids=str)
def test_blocks_are_announced_as_vllm_names_them(watched, server, more):
    engine, router = watched(server, **more)
    engine.add(prompt(100), 40, cache_salt="tenant")
    engine.run()
    assert len(router.blocks["CPU"]) == 8 * (2 if "window" in more else 1)
    ours, own = ({each for _, each in router.blocks[medium]} for medium in ("CPU", "GPU"))
    assert ours <= own


def test_each_way_of_leaving_a_tier(watched, closing, tmp_path):
    tiers = [MockTier(tmp_path / name) for name in "ab"]
    server = closing(ServerProcess({"tiers": [{"type": "cpu", "size": "1MiB"}, *(tier.config for tier in tiers)]}))
    (engine, router), cache = watched(server), closing(kvplug.Cache(server.config))

    def counts_after(tokens, **more):
        time.sleep(0.05)
        engine.add(tokens, 20, **more)
        engine.scheduler.connector._scheduler._announcer.linger()
        engine.run()
        return router.counts()

    assert counts_after(prompt(70, seed=1), params={"kvplug": {"tags": {"a": "b"}}}) == (0, 0)
    assert counts_after(prompt(70)) == (4, 4)
    cache.clear(tier="mock")
    assert counts_after(prompt(5)) == (4, 4), "the other tier still has them"
    MockEngine(cache, groups=[MockGroup(block_shape=(2, 4, 16))], chunk_tokens=4, blocks=256).save(
        MockRequest(range(1024))
    )
    assert counts_after(prompt(5)) == (0, 4)
    cache.clear(tier="mock-2")
    assert counts_after(prompt(5)) == (0, 0)
    assert counts_after(prompt(70, seed=2)) == (4, 4)
    server.stop(signal.SIGKILL)
    assert counts_after(prompt(5)) == (0, 0)


def test_what_an_engine_without_events_stored_is_announced_at_its_first_hit(watched, server, standin):
    standin({"chunk_tokens": 32}).ask(prompt(70))
    engine, router = watched(server)
    for _ in range(2):
        assert engine.ask(prompt(70)) == 64
        assert router.counts() == (4, 0)
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert engine.ask(prompt(20)) == 0
    assert router.counts() == (0, 0)


def step_until(engine, condition):
    def stepped():
        engine.scheduler.connector._scheduler._announcer.linger()
        engine.step()
        return condition()

    wait_until(stepped)


@pytest.mark.parametrize("more", [{}, {"drafts": True}, {"window": 64}], ids=str)
def test_a_restarted_engine_announces_all_that_the_server_has(watched, closing, tmp_path, more):
    server = closing(ServerProcess({"tiers": [{"type": "cpu", "size": "64MiB"}, MockTier(tmp_path).config]}))
    (first, before), cache = watched(server, **more), closing(kvplug.Cache(server.config))
    for seed in range(3):
        first.add(prompt(3000, seed), 1)
        first.run()
    cache.flush()
    blocks = 3 * 186 * (2 if "window" in more else 1)
    step_until(first, lambda: before.counts() == (blocks, blocks))

    second, after = watched(server, **more)
    after._described = before._described
    step_until(second, lambda: after.counts() == (blocks, blocks))
    assert (after.blocks["CPU"], after.orphans) == (before.blocks["CPU"], 0)
    cache.clear(tier="cpu")
    step_until(second, lambda: after.counts() == (0, blocks))

    # This router subscribed only once the engine was ready.
    second.scheduler.kv_event_publisher = late = Router()
    second.add(prompt(5))
    step_until(second, lambda: late.counts() == (0, blocks))
    second.run()
    assert second.scheduler.reset_prefix_cache()
    second.run()
    assert (late.counts(), late.orphans) == ((0, blocks), 0)


def test_past_its_limit_a_restarted_engine_keeps_the_heads_of_prompts(watched, server, monkeypatch):
    first, _ = watched(server)
    for seed in range(4):
        first.ask(prompt(330, seed))
    monkeypatch.setattr("kvplug_vllm.events._MAX_CHUNKS", 20)
    second, router = watched(server)
    step_until(second, lambda: router.counts() == (40, 0))
    chunks = second.scheduler.connector._scheduler._announcer._chunks.values()
    assert sorted(chunk.position for chunk in chunks) == sorted([0, 1, 2, 3, 4] * 4)


def test_a_neighbours_stores_are_announced_unless_salted_or_of_other_weights(watched, server):
    (first, own), (second, router) = watched(server), watched(server)
    first.add(prompt(70, seed=1), cache_salt="secret")
    first.add(prompt(70))
    step_until(first, lambda: own.counts() == (8, 0))
    step_until(second, lambda: router.counts() == (4, 0))
    first.run()
    assert first.scheduler.reset_prefix_cache(reset_connector=True)
    first.ask(prompt(200, seed=2))
    assert own.counts() == (12, 0)
    second.ask(prompt(70, seed=3))
    first.ask(prompt(5))
    assert (own.counts(), router.counts()) == ((12, 0), (8, 0))


def test_a_neighbours_chunks_come_after_their_parents(watched, closing, tmp_path):
    server = closing(ServerProcess({"tiers": [{"type": "cpu", "size": "64MiB"}, MockTier(tmp_path).config]}))
    (first, _), (second, router) = watched(server), watched(server)
    step_until(second, lambda: second.ask(prompt(5)) == 0)
    first.ask(prompt(1000))
    step_until(second, lambda: router.counts() == (62, 62))
    assert router.orphans == 0


def test_a_router_that_subscribes_amid_the_announcements_gets_every_parent_first(watched, server, monkeypatch):
    first, before = watched(server)
    for seed in range(6):
        first.add(prompt(3300, seed), 1)
        first.run()
    blocks = 6 * 206
    step_until(first, lambda: before.counts() == (blocks, 0))

    monkeypatch.setattr("kvplug_vllm.events._MAX_REPEATED_IN_A_STEP", 1)
    second, early = watched(server)
    step_until(second, lambda: early.counts()[0])
    assert early.counts()[0] < blocks
    second.scheduler.kv_event_publisher = late = Router(drops_orphans=True)
    second.add(prompt(5))
    step_until(second, lambda: late.counts() == (blocks, 0))


def test_a_subscriber_to_real_vllm(closing, tmp_path):
    disk = {"type": "disk", "path": str(tmp_path / "kv"), "size": "1GiB"}
    server = closing(ServerProcess({"tiers": [{"type": "cpu", "size": "24MiB"}, disk]}))  # two chunks of SmolLM2
    events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"ipc://{tmp_path}/events"}
    flags = ["--kv-transfer-config", json.dumps(transfer(server.config)), "--kv-events-config", json.dumps(events)]
    flags += ["--scheduler-cls", "kvplug_vllm.Scheduler"]
    subscriber, router = closing(closing(zmq.Context()).socket(zmq.SUB)), Router()
    subscriber.connect(events["endpoint"])
    subscriber.subscribe(b"")

    def tokens():
        while subscriber.poll(10):
            router.publish(msgspec.msgpack.decode(subscriber.recv_multipart()[-1], type=KVEventBatch))
        return tuple(count * router.block_size for count in router.counts())

    with Served(tmp_path / "log", *flags) as engine:
        engine.ask(prompt(520))
        wait_until(lambda: tokens() == (512, 512))
        first = set(router.blocks["CPU"])
        assert first <= router.blocks["GPU"]
        engine.ask(prompt(520, seed=1))
        wait_until(lambda: tokens() == (512, 1024))
        assert first.isdisjoint(router.blocks["CPU"])

    tokens()  # a ZMQ socket renews its subscription only when it is used after the disconnection
    before, router = router, Router()
    with Served(tmp_path / "log", *flags) as engine, kvplug.Cache(server.config) as cache:
        engine.http("/health")
        wait_until(lambda: tokens() == (512, 1024))
        assert (router.blocks["STORAGE"], router.orphans) == (before.blocks["STORAGE"], 0)
        time.sleep(2)  # until the engine has stopped stepping
        cache.clear(tier="disk")
        wait_until(lambda: tokens() == (512, 0))
