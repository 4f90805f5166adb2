"""An engine of eight ranks on several hosts, each with a cache of its own."""

import pickle
import random
import signal
import time

import msgspec
import pytest

import kvplug
from kvplug.connector import Report, Scheduler, Step, Worker
from kvplug.testing import MockCluster, MockEngine, MockGroup, MockRequest, MockTier, assert_idle, wait_until

REQUEST = MockRequest(range(81))
FULL, STATE = [MockGroup()], [MockGroup(), MockGroup("state", recurrent=True)]
WINDOW = [MockGroup(), MockGroup("window", window=8)]


class Engine:
    """All of it runs in this process. Its messages are encoded, as between processes."""

    def __init__(self, caches, groups=FULL, tp_size=8, pp_size=1):
        ranks = [
            kvplug.Rank(tp=tp, tp_size=tp_size, pp=pp, pp_size=pp_size)
            for pp in range(pp_size)
            for tp in range(tp_size)
        ]
        each = len(ranks) // len(caches)
        self.hosts = [
            MockEngine(cache, groups=groups, blocks=32, ranks=ranks[n * each : (n + 1) * each], instance="one")
            for n, cache in enumerate(caches)
        ]
        self.workers = [Worker(model) for host in self.hosts for model in host.models]
        servers = {rank: caches[n // each].server_id for n, rank in enumerate(ranks)}
        self.scheduler, self.steps = Scheduler(self.hosts[0].models[0], servers=servers), 0
        self.blocks = {group.name: list(range(21)) for group in groups}
        self.settle()

    def step(self):
        step = msgspec.msgpack.decode(msgspec.msgpack.encode(self.scheduler.step()), type=Step)
        for worker in self.workers:
            worker.start_loads(step)
            worker.start_saves(step)
        time.sleep(0.001)
        self.steps += 1
        report = sum((Report.of(worker.poll()) + worker.answers() for worker in self.workers), Report())
        return self.scheduler.update(pickle.loads(pickle.dumps(report)))

    def settle(self):
        while self.scheduler.has_jobs:
            self.step()

    def match(self, request=REQUEST, name="request"):
        self.scheduler.begin(name, self.hosts[0].keys(request), len(request.tokens))
        while (tokens := self.scheduler.match(name, 0)) is None:
            self.step()
        return tokens

    def serve(self, request=REQUEST, save=True):
        """Returns the tokens that were loaded, of which every rank has checked every byte."""
        for host in self.hosts:
            host.overwrite(range(32))
        tokens = self.match(request)
        self.scheduler.claim("request", self.blocks, tokens)
        self.settle()
        for host in self.hosts:
            for rank in host.memory:
                host.check(request, self.blocks, rank, 0, tokens)
            host.compute(request, self.blocks)
        if save:
            self.scheduler.save("request", self.blocks, len(request.tokens))
        self.scheduler.finish("request")
        self.settle()
        return tokens


def store_with_states_at(host, chunks):
    with host.blocks_for(REQUEST) as blocks:
        host.compute(REQUEST, blocks)
        states = [block if (n + 1) / 2 in chunks else None for n, block in enumerate(blocks["state"])]
        for model in host.models:
            model.store(host.keys(REQUEST), {**blocks, "state": states}).result()


@pytest.mark.parametrize(("hosts", "tp_size", "pp_size"), [(2, 8, 1), (4, 4, 2), (2, 2, 4)])
@pytest.mark.parametrize(
    "groups", [FULL, WINDOW, STATE, [MockGroup(replicated=True)]], ids=["full", "window", "state", "MLA"]
)
def test_every_rank_gets_its_bytes(open_cache, groups, hosts, tp_size, pp_size):
    engine = Engine([open_cache() for _ in range(hosts)], groups, tp_size, pp_size)
    assert [engine.serve(), engine.serve()] == [0, 80]


def test_a_replicated_group_is_kept_once_on_each_host(open_cache):
    caches = [open_cache(), open_cache()]
    Engine(caches, [MockGroup(replicated=True)]).serve()
    assert [cache.status().tiers[0].chunks for cache in caches] == [10, 10]


def test_ranks_with_one_server_are_looked_up_without_a_step(cache):
    engine = Engine([cache, cache])
    engine.serve()
    before = engine.steps
    assert (engine.match(), engine.steps, engine.scheduler.spans_hosts) == (80, before, False)
    engine.scheduler.close()


def test_the_hit_is_the_shortest_hosts_and_is_counted_once(open_cache):
    caches = [open_cache(), open_cache()]
    engine = Engine(caches)
    engine.hosts[0].save(REQUEST)
    engine.hosts[1].save(REQUEST, end=24)
    assert engine.serve() == 24
    counters = [cache.status().counters for cache in caches]
    assert [(each.hit_tokens, each.missed_tokens["rank_missing"]) for each in counters] == [(24, 56), (0, 0)]
    assert [(model.ranks, model.ranks_elsewhere) for cache in caches for model in cache.status().models] == [(4, 4)] * 2


@pytest.mark.parametrize("seed", range(12))
def test_the_hit_ends_at_the_last_state_that_every_host_has(open_cache, seed):
    engine, chance = Engine([open_cache() for _ in range(4)], STATE, tp_size=4), random.Random(seed)
    states = [set(chance.sample(range(1, 11), 6)) for _ in engine.hosts]
    for host, chunks in zip(engine.hosts, states, strict=True):
        store_with_states_at(host, chunks)
    assert engine.serve(save=False) == 8 * max(set.intersection(*states), default=0)


def test_a_common_state_is_found_in_a_backing_tier(open_cache, tmp_path):
    caches = [open_cache(tiers=[{"type": "cpu", "size": "4MiB"}, MockTier(tmp_path).config]), open_cache()]
    engine = Engine(caches, STATE, tp_size=2)
    store_with_states_at(engine.hosts[0], {3, 9})
    store_with_states_at(engine.hosts[1], {3, 7})
    caches[0].flush()
    caches[0].clear(tier="cpu")
    assert engine.serve(save=False) == 24


@pytest.mark.parametrize("steps", range(4))
def test_an_abort_at_any_step_leaves_nothing_held(open_cache, steps):
    caches = [open_cache(), open_cache()]
    engine = Engine(caches, STATE)
    store_with_states_at(engine.hosts[0], {3, 9})
    store_with_states_at(engine.hosts[1], {3, 7})
    engine.scheduler.begin("aborted", engine.hosts[0].keys(REQUEST), 81)
    for _ in range(steps):
        engine.step()
    engine.scheduler.finish("aborted")
    engine.settle()
    for cache in caches:
        assert_idle(cache)


def test_a_burst_takes_a_small_pool_on_one_host_in_turn(open_cache, tmp_path):
    caches = [open_cache(), open_cache(tiers=[{"type": "cpu", "size": "256KiB"}, MockTier(tmp_path).config])]
    engine, requests = Engine(caches, tp_size=4), [MockRequest([100 + n, *range(80)]) for n in range(16)]
    for request in requests:
        engine.serve(request)
        caches[1].flush()
    for name, request in enumerate(requests):
        engine.scheduler.begin(name, engine.hosts[0].keys(request), 81)
    hits = {}
    while len(hits) < len(requests):
        engine.step()
        for name in set(range(len(requests))) - hits.keys():
            if (tokens := engine.scheduler.match(name, 0)) is not None:
                hits[name] = tokens
                engine.scheduler.finish(name)
    engine.settle()
    assert set(hits.values()) == {80}


def test_a_worker_that_never_answers_costs_a_miss(open_cache, monkeypatch):
    monkeypatch.setattr("kvplug.client.hosts.lookups._LOST_SECONDS", 0)
    caches = [open_cache(faults=True, lookup_seconds=0), open_cache()]
    engine = Engine(caches)
    engine.serve()
    engine.workers[4].answers = Report
    assert (engine.serve(), caches[0].faults) == (0, {"lookup": 1})


def test_the_servers_are_checked(cache):
    model = MockEngine(cache, tp_size=2).models[0]
    with pytest.raises(kvplug.InputError, match="each of the engine's 2 ranks"):
        Scheduler(model, servers={model.rank: "another"})
    with pytest.raises(kvplug.InputError, match="cannot wait"):
        Scheduler(model, servers={model.rank: "another"}, wait_seconds=1)


def test_a_server_that_hangs_or_dies_costs_only_hits(start_server):
    servers = [start_server(lookup_seconds=0.1), start_server(lookup_seconds=0.1)]
    with MockCluster(servers[0].config, other_hosts=[servers[1].config], groups=WINDOW, step_tokens=96) as cluster:

        def reused():
            return cluster.serve(REQUEST).reused

        assert [reused(), reused()] == [0, 80]
        servers[1].process.send_signal(signal.SIGSTOP)
        assert reused() == 0
        servers[1].process.send_signal(signal.SIGCONT)
        wait_until(lambda: reused() == 80)
        for server in servers:
            server.stop(signal.SIGKILL)
            assert reused() == 0
            server.start()
            wait_until(lambda: reused() == 80, 30)
        assert cluster.blocks_in_use == 0
        for server in servers:
            with kvplug.Cache(server.config) as cache:
                assert_idle(cache)
