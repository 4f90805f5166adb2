"""What the scheduler class adds, in one real engine: segments, and loads by layer.

In their stored order segments are exact, so any misplaced or missing KV shows.
"""

import json
import shlex
import subprocess
import urllib.error
from contextlib import ExitStack

import pytest
import vllm_inside as inside
import vllm_late_copier as late
from vllm_process import Offline, Served, arguments, prompt, transfer

import kvplug
from kvplug.testing import ServerProcess, assert_idle
from kvplug_vllm import releases

needs_segments = pytest.mark.skipif(not releases.has("segments"), reason="segments need vLLM 0.35")

OURS = {"scheduler_cls": "kvplug_vllm.Scheduler"}
UNCACHED = {"load": False, "save": False}


def documents(*seeds):
    """A system text, a document for each seed, and a question."""
    tokens, segments = prompt(37, seed=-1), []
    for seed in seeds:
        document = prompt(150 + seed * 53 % 170, seed)
        segments.append([len(tokens), len(tokens) + len(document)])
        tokens += document
    return tokens + prompt(9, seed=-2), segments


def loadable(segments):
    return sum(end - start - 16 for start, end in segments)


def ask(engine, tokens, count=4, salt=None, **options):
    return engine.call(inside.run_together, [(tokens, options, count)], salt=salt)[0]


@pytest.fixture(scope="module")
def shared():
    """Its cache is small enough to preempt, its steps short enough to cut gaps, and they overlap."""
    limits = {"max_num_batched_tokens": 160, "max_num_seqs": 4, "max_model_len": 2048, "num_gpu_blocks_override": 24}
    with ExitStack() as stack:
        server = stack.enter_context(ServerProcess({"tiers": [{"type": "cpu", "size": "512MiB"}]}))
        settings = arguments("llama", kv_transfer_config=transfer(server.config), **OURS, **limits)
        engine = stack.enter_context(
            Offline(settings | {"async_scheduling": True, "scheduler_reserve_full_isl": False})
        )
        assert engine.call(inside.steps_overlap)
        yield engine, stack.enter_context(kvplug.Cache(server.config))


@pytest.fixture
def engine(shared):
    engine, cache = shared
    yield engine
    assert engine.call(inside.finish_copies) == 0
    assert_idle(cache)
    engine.call(inside.undo_patches)
    engine.forget()
    cache.clear()


def store(engine, tokens, segments, exact_tokens=0, **options):
    """Leaves the segments in kvplug, and little or nothing of the exact prefix anywhere."""
    engine.call(inside.save_exactly_at_most, exact_tokens)
    cold, reply = ask(engine, tokens, segments=segments, **options)
    engine.call(inside.finish_copies)
    engine.forget()
    return cold, reply


@pytest.mark.ci
@needs_segments
def test_the_stored_order_gives_the_cold_answer(engine):
    tokens, segments = documents(1, 2, 3, 4)
    cold, reply = store(engine, tokens, segments)
    assert (cold.cached, reply) == (0, {"approximate_tokens": 0})

    loaded, reply = ask(engine, tokens, segments=segments[::-1])
    assert (loaded.cached, reply) == (loadable(segments), {"approximate_tokens": loadable(segments)})
    assert loaded.equals(cold)


@pytest.mark.ci
@needs_segments
def test_the_exact_prefix_comes_first_and_new_documents_are_computed_and_saved(engine):
    tokens, segments = documents(1, 2, 3, 4)
    cold, _ = store(engine, tokens, [*segments[:2], segments[3]], exact_tokens=256)
    assert segments[1][0] + 16 == 256

    for cached in [segments[1], segments[3]], segments[1:]:
        loaded, reply = ask(engine, tokens, segments=segments)
        assert (loaded.cached, reply["approximate_tokens"]) == (256 + loadable(cached), loadable(cached))
        assert loaded.equals(cold)
        engine.call(inside.finish_copies)
        engine.forget()


@pytest.mark.ci
@pytest.mark.parametrize("where", ["vllm", "kvplug"])
@pytest.mark.parametrize("has_guard", [True, False])
@needs_segments
def test_an_exact_request_after_a_blended_one_is_exact_only_with_the_guard(engine, where, has_guard):
    store(engine, *documents(1, 2, 3, 4))
    engine.call(inside.undo_patches)
    tokens, segments = documents(3, 1, 4, 2)
    cold, _ = ask(engine, tokens, **UNCACHED)
    engine.forget()
    if not has_guard:
        engine.call(inside.remove_the_guard)
    blended, reply = ask(engine, tokens, segments=segments)
    assert (reply["approximate_tokens"], blended.equals(cold)) == (loadable(segments), False)

    engine.call(inside.finish_copies)
    if where == "kvplug":
        engine.forget()
    exact, reply = ask(engine, tokens, load=where == "kvplug")
    assert (exact.equals(cold), exact.cached == 0, reply) == (has_guard, has_guard, None)


@needs_segments
def test_segments_are_reported_as_loaded_and_erased_with_their_tenant(engine, shared):
    tokens, segments = documents(1, 2)
    for salt in "ab":
        store(engine, tokens, segments, salt=salt)
    assert not shared[1].clear(tenant="a").unlabelled_may_remain
    replies = [store(engine, tokens, segments, salt=salt, report=True)[1] for salt in "ab"]
    assert [reply["loaded_tokens_by_tier"] for reply in replies] == [{}, {"cpu": loadable(segments)}]


@pytest.mark.ci
@needs_segments
def test_tags_keep_segments_apart_and_load_and_save_are_heeded(engine):
    tokens, segments = documents(1, 2)
    store(engine, tokens, segments, save=False)
    assert store(engine, tokens, segments, tags={"team": "a"})[0].cached == 0
    assert store(engine, tokens, segments, tags={"team": "a"}, load=False)[0].cached == 0
    assert store(engine, tokens, segments, save=False)[0].cached == 0
    assert store(engine, tokens, segments, tags={"team": "a"})[0].cached == loadable(segments)


@pytest.mark.ci
@needs_segments
def test_a_burst_with_failed_loads_aborts_and_preemptions(engine):
    prompts = [documents(seed, seed + 20, seed + 40) for seed in range(16)]
    engine.call(inside.save_exactly_at_most, 256)
    storing = [(tokens, {"segments": segments, "load": False}, 100) for tokens, segments in prompts]
    cold = engine.call(inside.run_together, storing)
    engine.call(inside.finish_copies)
    engine.forget()
    engine.call(inside.fail_loads, 0.25)
    engine.call(inside.count_preemptions)
    requests = [(tokens, {"segments": ranges} if at % 4 else {}, 100) for at, (tokens, ranges) in enumerate(prompts)]

    results = engine.call(inside.run_together, requests, abort_share=0.4)
    assert all(answer.equals(cold[place][0]) for place, (answer, _) in results.items())
    assert 6 < len(results) < len(requests)
    assert len({reply["approximate_tokens"] for _, reply in results.values() if reply}) > 3
    assert engine.call(inside.count_preemptions) > 0


@pytest.mark.ci
@pytest.mark.skipif(releases.has("segments"), reason="this release has segments")
@pytest.mark.parametrize("segments", [[[10, 200]], [[50, 10]]], ids=["valid", "backwards"])
def test_a_release_without_segments_computes_them_and_says_why(engine, segments):
    answer, reply = ask(engine, prompt(300), segments=segments)
    assert (len(answer.tokens), reply["approximate_tokens"]) == (4, 0)
    assert reply["segments_not_used"]


def skip_the_hooks(llm):
    inside.mock.patch("kvplug_vllm.KVPlugConnector.wait_for_layer_load").start()


def act_as_a_full_cuda_graph(llm):
    from kvplug_vllm import KVPlugConnector

    start, context = KVPlugConnector.start_load_kv, inside.mock.Mock(attn_metadata=None)
    inside.mock.patch.object(KVPlugConnector, "start_load_kv", lambda self, *_, **__: start(self, context)).start()
    skip_the_hooks(llm)


@pytest.fixture
def saved(engine):
    """A prompt whose first 512 tokens only kvplug has, and its cold answer."""
    cold, _ = ask(engine, prompt(600))
    engine.call(inside.finish_copies)
    engine.forget()
    return prompt(600), cold


@pytest.mark.ci
@pytest.mark.parametrize("has_hooks", [True, False])
def test_layers_that_come_only_when_waited_for_give_the_cold_answer(engine, saved, has_hooks):
    tokens, cold = saved
    engine.call(late.deliver_late)
    if not has_hooks:
        engine.call(act_as_a_full_cuda_graph)
    engine.call(inside.count_preemptions)
    loaded, reply = ask(engine, tokens, count=1, report=True)
    assert reply["loaded_tokens"] == 512
    assert (loaded.cached, loaded.tokens, loaded.logprobs) == (
        512,
        cold.tokens[:1],
        pytest.approx(cold.logprobs[:1], abs=1e-3),
    )
    assert (engine.call(late.layers_delivered), engine.call(inside.count_preemptions)) == ([0, 1, 2, 3], 0)

    from_vllm, _ = ask(engine, tokens, **UNCACHED)
    assert (from_vllm.cached, from_vllm.equals(cold)) == (512, True)


@pytest.mark.ci
def test_a_load_that_fails_midway_gives_no_request_a_wrong_token(engine, saved):
    tokens, cold = saved
    engine.call(late.deliver_late, fails_at=2, junk=3.0)
    engine.call(inside.count_preemptions)
    # The second arrives while the first is loading, and must not take its blocks from vLLM's cache.
    results = engine.call(inside.run_together, [(tokens, {}, 4), (tokens, UNCACHED, 4)], start_alone=True)
    assert [answer.equals(cold) for answer, _ in results.values()] == [True, True]
    assert (engine.call(late.layers_delivered), engine.call(inside.count_preemptions)) == ([0, 1], 1)


@pytest.mark.ci
def test_a_model_that_calls_no_hooks_gives_the_cold_answer_and_then_waits_for_whole_loads(engine, saved):
    tokens, cold = saved
    engine.call(late.deliver_late, junk=3.0)
    engine.call(skip_the_hooks)
    engine.call(inside.count_preemptions)
    for _ in range(2):
        assert ask(engine, tokens)[0].equals(cold)
        assert engine.call(inside.count_preemptions) == 1
        engine.call(inside.finish_copies)
        engine.forget()


@needs_segments
def test_two_ranks_load_segments_from_disk_after_a_restart(tmp_path):
    tokens, segments = documents(1, 2, 3, 4)
    config = {
        "chunk_tokens": 2048,
        "tiers": [{"type": "cpu", "size": "256MiB"}, {"type": "disk", "path": str(tmp_path), "size": "1GiB"}],
    }
    answers = []
    for _ in range(2):
        with ServerProcess(config) as server, kvplug.Cache(server.config) as cache:
            settings = arguments("llama", kv_transfer_config=transfer(server.config), tensor_parallel_size=2, **OURS)
            with Offline(settings) as engine:
                answers.append(ask(engine, tokens, segments=segments)[0])
                engine.call(inside.finish_copies)
            cache.flush()
    assert [answer.cached for answer in answers] == [0, loadable(segments)]
    assert answers[1].equals(answers[0])


def test_two_ranks_load_by_layer(server):
    settings = arguments("llama", kv_transfer_config=transfer(server.config), tensor_parallel_size=2, **OURS)
    with Offline(settings) as engine:
        cold = engine.ask(prompt(600))
        engine.call(inside.finish_copies)
        engine.forget()
        engine.call(inside.count_preemptions)
        engine.call(inside.count_loads_by_layer)
        loaded = engine.ask(prompt(600))
        assert (loaded.cached, loaded.equals(cold), engine.call(inside.count_preemptions)) == (512, True, 0)
        assert engine.call(inside.count_loads_by_layer) == 1


def wrong_rope(llm):
    import torch

    inside.mock.patch("kvplug_vllm.segments.worker.find_rotations", _with_frequencies([torch.ones(32)])).start()


def _with_frequencies(frequencies):
    from kvplug.segments import find_rotations

    return lambda layers, positions, _: find_rotations(layers, positions, frequencies)


@pytest.mark.parametrize(
    ("model", "more", "reason"),
    [("llama", OURS, "failed the check"), ("gemma3", OURS, "sliding windows"), ("llama", {}, "--scheduler-cls")],
)
@needs_segments
def test_an_engine_that_cannot_use_segments_computes_them_and_says_why(server, capfd, model, more, reason):
    with Offline(arguments(model, kv_transfer_config=transfer(server.config), **more)) as engine:
        engine.call(wrong_rope)
        store(engine, *documents(1, 2))
        tokens, segments = documents(2, 1)
        answer, reply = ask(engine, tokens, segments=segments)
        assert engine.call(inside.finish_copies) == 0
    assert (answer.cached, reply["approximate_tokens"]) == (0, 0)
    assert reason in reply["segments_not_used"]
    assert "".join(capfd.readouterr()).count(reply["segments_not_used"]) == 1


@needs_segments
def test_served_with_the_printed_flags_chat_users_mark_documents_and_bad_ranges_are_errors(tmp_path):
    (config := tmp_path / "kvplug.toml").write_text('segment_marker = "<file_sep>"')
    flags = shlex.split(subprocess.check_output(["kvplug", "launch-args", "vllm", "--config", config], text=True))
    texts = [f"The {thing} is kept in room {room}. " * 12 for room, thing in enumerate(["ladder", "kettle"])]

    def chat(texts, **more):
        content = "<file_sep>".join(["Read these.", *texts, "Where is the kettle?"])
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, **more}
        return json.loads(engine.http("/v1/chat/completions", body))["kv_transfer_params"]

    with Served(tmp_path / "log", *flags) as engine:
        assert chat(texts) == {"kvplug": {"approximate_tokens": 0}}
        assert chat(texts[::-1], cache_salt="another tenant") == {"kvplug": {"approximate_tokens": 0}}
        approximate = chat(texts[::-1])["kvplug"]["approximate_tokens"]
        assert 150 < approximate == engine.metric("kvplug_approximate_tokens")
        assert chat(texts[::-1], kv_transfer_params={"kvplug": {"segments": []}})["kvplug"]["approximate_tokens"] == 0

        for segments, message in ([[0, 50], [49, 60]], "overlap"), ([[0, 101]], "out of range"), ("all", "pairs"):
            with pytest.raises(urllib.error.HTTPError) as error:
                engine.ask(prompt(100), kv_transfer_params={"kvplug": {"segments": segments}})
            assert (error.value.code, message in error.value.read().decode()) == (400, True)
