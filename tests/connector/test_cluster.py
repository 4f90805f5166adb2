"""The connector and offloading, in a mock engine whose ranks are processes."""

import itertools
import random
import signal
import threading
from contextlib import ExitStack
from functools import partial

import pytest

import kvplug
from kvplug.testing import (
    MockCluster,
    MockEngine,
    MockGroup,
    MockRequest,
    MockTier,
    ServerProcess,
    assert_idle,
    wait_until,
)

HYBRID = [MockGroup(), MockGroup("window", window=10, block_size=2), MockGroup("state", recurrent=True)]
ENGINES = {"full": {}, "hybrid": {"groups": HYBRID, "pp_size": 2}, "synchronous": {"synchronous": True}}
names = itertools.count(1000)


def new_prompt(tokens=41):
    return MockRequest([next(names), *range(tokens - 1)])


@pytest.fixture(scope="module", params=ENGINES)
def rig(request, tmp_path_factory):
    tier = MockTier(tmp_path_factory.mktemp("tier"))
    config = {"tiers": [{"type": "cpu", "size": "8MiB"}, tier.config], "chunk_tokens": 8, "hold_seconds": 999}
    with ServerProcess(config) as server, MockCluster(server.config, **ENGINES[request.param]) as cluster:
        cluster.kind, cluster.server, cluster.tier = request.param, server, tier
        yield cluster


@pytest.fixture
def cluster(rig):
    yield rig
    rig.tier.misbehave()
    rig.on_workers("resume_copies")
    rig.run()
    assert rig.blocks_in_use == 0
    assert_idle(rig.cache)


@pytest.fixture
def asynchronous(cluster):
    if cluster.kind == "synchronous":
        pytest.skip("its steps wait for their copies")
    return cluster


def step_until(cluster, condition):
    wait_until(lambda: cluster.step() or condition())


def only_in_the_tier(cluster, request):
    cluster.serve(request)
    cluster.cache.flush()
    cluster.cache.clear(tier="cpu")


def test_a_prefix_is_saved_as_the_prefill_goes_and_reused(cluster):
    request = new_prompt()
    assert cluster.serve(request).reused == 0
    assert cluster.serve(request).reused == 40
    assert cluster.serve(MockRequest([*request.tokens[:20], 7, 7, 7, 7, 7])).reused == 16
    assert cluster.serve(MockRequest(request.tokens[:40])).reused == 32, "the last token must be computed"
    assert cluster.serve(MockRequest(request.tokens, salt="other")).reused == 0


def test_a_chats_next_turn_reuses_the_answer(cluster):
    request = new_prompt(17)
    only_in_the_tier(cluster, request)
    answered = cluster.serve(request, new_tokens=20)
    assert answered.reused == 16
    assert cluster.serve(MockRequest([*answered.request.tokens, 1, 2])).reused == 32


def test_the_engine_goes_on_while_a_tier_hangs(asynchronous):
    cluster, cold, warm = asynchronous, new_prompt(), new_prompt()
    only_in_the_tier(cluster, cold)
    cluster.serve(warm)
    cluster.tier.misbehave(read="hang")
    waiting, overtaking = cluster.submit(cold), cluster.submit(warm)
    step_until(cluster, lambda: overtaking.state == "ended")
    assert (waiting.state, overtaking.reused) == ("waiting", 40)
    cluster.tier.misbehave()
    cluster.run()
    assert waiting.reused == 40


@pytest.mark.parametrize("state", ["looking up", "matched", "loading", "saving"])
def test_abort_in_every_state(asynchronous, state):
    cluster, request = asynchronous, new_prompt()
    only_in_the_tier(cluster, MockRequest(request.tokens[:17]))
    if state == "looking up":
        cluster.tier.misbehave(read="hang")
    served = cluster.submit(request)
    if state == "matched":
        wait_until(lambda: cluster.scheduler.match(served.id, 0) == 16)
    if state == "saving":
        step_until(cluster, lambda: served.state == "running")
    if state in ("loading", "saving"):
        cluster.on_workers("pause_copies")
        step_until(cluster, lambda: cluster.scheduler.has_jobs)
        assert all(cluster.on_workers("wait_for_a_copy"))
    cluster.abort(served)
    cluster.step()
    assert (cluster.blocks_in_use > 0) == (state in ("loading", "saving"))
    cluster.tier.misbehave()
    cluster.on_workers("resume_copies")
    cluster.run()
    assert cluster.serve(request).reused == (32 if state == "saving" else 16)


@pytest.mark.parametrize("keeps_blocks", [True, False])
def test_preemption_during_a_save_caches_no_new_bytes_if_the_engine_keeps_the_jobs_blocks(asynchronous, keeps_blocks):
    cluster, request = asynchronous, new_prompt()
    cluster.on_workers("pause_copies")
    served = cluster.submit(request)
    step_until(cluster, lambda: served.computed == 16)
    assert all(cluster.on_workers("wait_for_a_copy"))
    if not keeps_blocks:
        cluster._orders.overwrite.extend(served.blocks["kv"])
    cluster.preempt(served)
    cluster.abort(served)
    cluster.step()
    cluster.on_workers("resume_copies")
    cluster.run()
    if keeps_blocks:
        assert cluster.serve(request).reused == 16
    else:
        # The control: the mock engine does notice junk.
        ranks = {"groups": cluster.groups, "tp_size": 2, "pp_size": len(cluster.workers) // 2}
        with kvplug.Cache(cluster.server.config) as cache, pytest.raises(AssertionError, match="wrong bytes"):
            MockEngine(cache, **ranks).load(request)


def test_a_preempted_request_resumes_from_its_own_kv(cluster):
    served = cluster.submit(new_prompt(), new_tokens=20)
    step_until(cluster, lambda: served.computed == 50)
    served.state = "waiting for its saves"
    step_until(cluster, lambda: not cluster.scheduler.has_jobs)
    cluster.preempt(served)
    cluster.run()
    assert served.reused == 48


def test_a_failed_load_is_recomputed(asynchronous):
    cluster, request = asynchronous, new_prompt()
    cluster.serve(request)
    served = cluster.submit(request, new_tokens=5)
    wait_until(lambda: cluster.scheduler.match(served.id, 0) == 40)
    cluster.server.stop(signal.SIGKILL)
    step_until(cluster, lambda: served.state == "running")
    cluster.server.start()
    cluster.run()
    assert (served.failed_loads, served.reused) == (1, 0)
    other = new_prompt()
    wait_until(lambda: cluster.serve(other).reused == 40)


def test_random_arrivals_preemptions_and_aborts(cluster):
    rng, prompts = random.Random(0), [new_prompt(60) for _ in range(3)]
    served = []
    for _ in range(150):
        if rng.random() < 0.3:
            tokens = [*rng.choice(prompts).tokens[: rng.randint(1, 60)], *rng.choices(range(3), k=rng.randint(0, 9))]
            served.append(cluster.submit(MockRequest(tokens), new_tokens=rng.randint(0, 9)))
        if cluster.requests and rng.random() < 0.2:
            rng.choice([cluster.abort, cluster.preempt])(rng.choice(cluster.requests))
        cluster.step()
    cluster.run()
    assert sum(each.reused for each in served) > 200
    assert not any(each.failed_loads for each in served)


@pytest.fixture
def export(cluster):
    name, request = f"request {next(names)}", new_prompt(16)
    blocks = {group.name: [200, 201, 202, 203, 250, 251, 9, 8][: 16 // group.block_size] for group in cluster.groups}
    cluster.on_workers("export", name, request, blocks)
    cluster._free -= {*blocks["kv"], *blocks.get("window", ())}
    with kvplug.Cache(cluster.server.config) as router:
        router.offload = partial(router.offload, instance=cluster.instance)
        yield router, name, request, router.keys(request.tokens, chunk_tokens=8), blocks
    cluster.on_workers("release", name)
    cluster.on_workers("overwrite", [200, 201, 202, 203, 250, 251, 9, 8])
    cluster._free |= {*blocks["kv"], *blocks.get("window", ())}


def test_a_router_has_exported_blocks_saved(cluster, export):
    router, name, request, keys, blocks = export
    assert router.offload("mock", name, keys.digests[:1], blocks).result() == kvplug.Offloaded(8)
    assert router.offload("mock", name, keys, blocks).result() == kvplug.Offloaded(16)
    assert cluster.serve(MockRequest([*request.tokens, 0])).reused == 16


def test_only_blocks_that_are_held_for_export_qualify(cluster, export):
    router, name, request, keys, blocks = export

    def refusal(*arguments):
        result = router.offload(*arguments).result()
        assert result.tokens == 0
        return result.refusals[0]

    assert "block 99 of group 'kv' is not held" in refusal("mock", name, keys, {**blocks, "kv": [200, 201, 202, 99]})
    assert "at position 0" in refusal("mock", name, keys, {**blocks, "kv": blocks["kv"][::-1]})
    assert "too few blocks" in refusal("mock", name, keys, {**blocks, "kv": [200]})
    assert "chunks of 16 tokens" in refusal("mock", name, router.keys(request.tokens, chunk_tokens=16), blocks)
    assert "do not hold export 'other'" in refusal("mock", "other", keys, blocks)
    assert "do not hold" in refusal("nobody's", name, keys, blocks)
    cluster.workers[0].send("release", name)
    assert cluster.workers[0].receive()
    assert "1 of the ranks" in refusal("mock", name, keys, blocks)
    assert cluster.serve(MockRequest([*request.tokens, 0])).reused == 0


def test_an_export_is_not_free_while_it_is_copied_and_the_router_does_not_wait_for_ever(cluster, export):
    router, name, _, keys, blocks = export
    cluster.on_workers("pause_copies")
    assert "in time" in router.offload("mock", name, keys, blocks, seconds=0.1).result().refusals[0]
    assert all(cluster.on_workers("wait_for_a_copy"))
    assert not any(cluster.on_workers("release", name))
    cluster.on_workers("resume_copies")
    wait_until(lambda: all(cluster.on_workers("release", name)))


def test_an_engine_with_no_server_setting_and_a_rank_that_dies():
    config = {"tiers": [{"type": "cpu", "size": "1MiB"}], "chunk_tokens": 8}
    with MockCluster(config, private_server="cluster") as cluster:
        request = new_prompt()
        assert [cluster.serve(request).reused for _ in range(2)] == [0, 40]
        cluster.on_workers("pause_copies")
        cluster.submit(new_prompt())
        step_until(cluster, lambda: cluster.cache.status().leases == 2)
        cluster.workers[1].process.kill()
        wait_until(lambda: cluster.cache.status().leases == 1)
        cluster.scheduler.begin("late", cluster.cache.keys(request.tokens, chunk_tokens=8), 41)
        wait_until(lambda: cluster.scheduler.match("late", 0) == 0)


def test_an_offload_reaches_one_instance_and_counts_replicated_kv(start_server, pause_copies):
    server, groups = start_server(), [MockGroup(replicated=True)]
    requests, blocks = {"a": new_prompt(16), "b": new_prompt(16)}, {"kv": [0, 1, 2, 3]}
    with ExitStack() as cleanup:
        router = cleanup.enter_context(kvplug.Cache(server.config))
        with pytest.raises(kvplug.InputError, match="instance"):
            MockEngine(router).models[0].export("17", blocks)
        for instance, tp in itertools.product("ba", range(2)):
            cache, rank = cleanup.enter_context(kvplug.Cache(server.config)), kvplug.Rank(tp=tp, tp_size=2)
            engine = MockEngine(cache, groups=groups, ranks=[rank], instance=instance)
            engine.compute(requests[instance], blocks)
            engine.models[0].export("17", blocks)
        gate = pause_copies()
        threading.Timer(0.1, gate.resume.set).start()
        offloaded = router.offload("mock", "17", engine.keys(requests["a"]), blocks, instance="a")
        assert offloaded.result() == kvplug.Offloaded(16)
        assert engine.load(requests["a"]) == 16
        assert router.offload("mock", "17", engine.keys(new_prompt(16)), blocks, instance="c").result().tokens == 0

        engine.close()
        MockEngine(cache, groups=groups, ranks=[rank], instance="a").models[0].export("17", blocks)
