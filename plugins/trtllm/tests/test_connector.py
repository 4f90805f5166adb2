"""The adapter in the driver, which fills free blocks with junk and checks every byte that a request reads."""

import itertools
import json
import logging
import multiprocessing
import re
import shutil
import signal
import sys
import time
from contextlib import ExitStack, closing
from importlib.metadata import requires
from types import SimpleNamespace

import pytest
from trtllm_driver import HEAD_SIZE, PROMPT, Driver, Request, Variation, arguments, write_model
from trtllm_ranks import run_rank

import kvplug
from kvplug.client import transfers
from kvplug.testing import MockTier, ServerProcess, assert_idle

VARIATIONS = [
    Variation(generation, v2, first, overlap, chunk, layer_hooks=not first)
    for (generation, v2), first, overlap, chunk in itertools.product(
        [("G1", False), ("G2", False), ("G3", False), ("G3", True)], [False, True], [False, True], [96, 4096]
    )
]


@pytest.fixture(scope="module")
def shared_server():
    with ServerProcess({"tiers": [{"type": "cpu", "size": "8MiB"}], "chunk_tokens": 64}) as server:
        yield server


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def start(shared_server, model, monkeypatch):
    monkeypatch.setenv("KVPLUG_CONFIG", str(shared_server.config_file))
    with kvplug.Cache() as cache, ExitStack() as stack:

        def start(variation=None, block_size=32, **settings):
            return stack.enter_context(closing(Driver(arguments(model, **settings), variation, block_size=block_size)))

        start.cache = cache
        yield start
        assert_idle(cache)
        cache.clear()


@pytest.mark.parametrize("variation", VARIATIONS, ids=lambda variation: "-".join(map(str, vars(variation).values())))
def test_a_fresh_engine_reuses_prompts_and_answers(start, variation):
    first = Request(PROMPT, 22)
    assert start(variation).run(first, Request(PROMPT[::-1][:128], 2)) == [0, 0]
    requests = [
        Request([*first.tokens, 7]),
        Request(PROMPT[:256]),  # its last token must be computed
        Request(PROMPT, local=96),
        Request(PROMPT, local=50),
        Request(PROMPT[::-1], 2),
    ]
    engine = start(variation)
    assert engine.run(*requests) == [320, 192, 160, 0, 128]
    assert engine.run(Request(PROMPT[::-1])) == [256]
    assert len(engine.free) == 128


@pytest.mark.parametrize("outputs", [20, 21])
def test_the_last_token_has_no_kv_and_is_not_saved(start, outputs):
    start().run(first := Request(PROMPT, outputs))
    assert start().run(Request([*first.tokens, 7])) == [256 if outputs == 20 else 320]


@pytest.mark.parametrize("honoured", [0, 40, 128])
def test_an_offer_that_is_taken_in_part(start, honoured):
    variation = Variation(manager_v2=True, chunk=32, most_honoured=honoured)
    engine = start(variation)
    assert engine.run(Request(PROMPT[:200])) + engine.run(Request(PROMPT)) == [0, honoured]
    assert start(Variation(manager_v2=True)).run(Request(PROMPT)) == [256]


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("partial_reuse", [False, True])
def test_a_slow_save_is_over_before_the_engine_frees_its_blocks(start, monkeypatch, v2, partial_reuse):
    monkeypatch.setattr(
        transfers.Store, "run", lambda *args, run=transfers.Store.run: (time.sleep(0.05), run(*args))[1]
    )
    engine = start(Variation(manager_v2=v2), kv={"enable_partial_reuse": partial_reuse})
    assert engine.run(Request(PROMPT, 1)) + engine.run(Request(PROMPT)) == [0, 256]


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("tell", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_cancelled_request_caches_no_junk_and_is_forgotten(start, monkeypatch, steps, tell, v2):
    engine = start(Variation(manager_v2=v2, chunk=64))
    engine.run(Request(PROMPT[:70]))
    request = engine.add(Request(PROMPT, 100))
    for _ in range(steps):
        engine.step()
    engine.cancel(request, tell=tell)
    assert_idle(start.cache)
    with monkeypatch.context() as patch:
        later = time.monotonic() + 601
        patch.setattr(sys.modules["kvplug_trtllm.scheduler"], "time", SimpleNamespace(monotonic=lambda: later))
        engine.run(Request([1, 2]))
    assert (engine.scheduler._requests, engine.worker._computed) == ({}, {})
    saved = min(64 + 64 * steps, 256) if not v2 or (tell and steps == 5) else 64
    assert engine.run(Request(PROMPT)) == [saved]


@pytest.mark.parametrize("steps", [1, 8])
def test_a_replayed_request_is_saved_from_its_new_blocks(start, steps):
    engine = start(Variation(manager_v2=True, chunk=96))
    request = engine.add(Request(PROMPT, 12))
    for _ in range(steps):
        engine.step()
    engine.replay(request)
    engine.free.reverse()
    engine.run()
    assert engine.run(Request(PROMPT)) == [256]


def test_a_pass_that_fails_and_blocks_that_move_are_not_saved(start):
    engine = start(Variation(manager_v2=True))
    failing = engine.add(Request(PROMPT[:63], 9))
    engine.step()
    with pytest.raises(ZeroDivisionError):
        engine.step(in_pass=lambda: 1 / 0)
    engine.cancel(failing, tell=True)
    moved = engine.add(Request(PROMPT, 9))
    while len(moved.tokens) == len(PROMPT):  # a request with no answer yet is not saved in any case
        engine.step()
    moved.blocks.reverse()
    engine.cancel(moved, tell=True)
    engine.run()  # until any save has ended, or the next lookup would miss whatever is saved
    assert engine.run(Request(PROMPT)) == [0]
    assert engine.run(Request([*failing.tokens, 1])) == [0]


IMAGE = {"multimodal_hashes": [[1] * 8], "multimodal_positions": [100], "multimodal_lengths": [30]}


@pytest.mark.parametrize(
    ("generation", "one", "other", "shared"),
    [
        ("G3", {"cache_salt": "a"}, {"cache_salt": "b"}, 0),
        ("G3", {"cache_salt": ""}, {}, 0),
        ("G2", {"cache_salt_id": 0}, {}, 0),
        ("G3", IMAGE, {**IMAGE, "multimodal_hashes": [[2] + [1] * 7]}, 64),
    ],
)
def test_salts_and_media_are_in_the_key(start, generation, one, other, shared):
    engine = start(Variation(generation))
    assert [engine.run(Request(PROMPT, fields=fields)) for fields in (one, one)] == [[0], [256]]
    shown = engine._shown(engine.add(Request(PROMPT, fields=other)))
    assert engine.scheduler.get_num_new_matched_tokens(shown, 0) == (shared, False)
    engine.scheduler.request_finished(shown, [])


@pytest.mark.parametrize(
    ("fields", "token"),
    [
        ({"lora_task_id": 0}, 1),
        ({"prompt_embedding_table": "table"}, 1),
        ({"py_multimodal_data": {"image": 1}}, 1000),
        ({"py_multimodal_data": {"image": 1}}, 950),
        ({"multimodal_hashes": [[1] * 8], "multimodal_positions": None, "multimodal_lengths": None}, 1),
    ],
)
def test_what_cannot_be_identified_is_neither_saved_nor_loaded(start, model, fields, token):
    write_model(model, image_token_id=950)
    engine = start()
    for each in fields, {}, fields:
        assert engine.run(Request([token, *PROMPT], fields=each)) == [0]


@pytest.mark.parametrize("change", ["weights", "dtype", "block size"])
def test_another_engine_misses(start, model, change):
    start().run(Request(PROMPT))
    if change == "weights":
        (model / "model.safetensors").write_bytes(b"WEIGHTS")
    other = {"dtype": {"dtype": "bfloat16"}, "block size": {"kv": {"tokens_per_block": 64}, "block_size": 64}}
    assert start(**other.get(change, {})).run(Request(PROMPT, hidden=change)) == [0]


def test_copies_share_kv_under_a_model_name_and_the_log_says_when_they_do_not(
    shared_server, start, model, tmp_path, monkeypatch, caplog
):
    copy, tuned = (shutil.copytree(model, tmp_path / name, copy_function=shutil.copy) for name in ("copy", "tuned"))
    (tuned / "model.safetensors").write_bytes(b"weighty")

    def loaded(folder):
        with closing(Driver(arguments(folder))) as engine:
            return engine.run(Request(PROMPT, hidden="tuned" * (folder == tuned)))[0]

    assert [loaded(model), loaded(copy)] == [0, 0]
    assert len(re.findall("/copy shares no KV with another engine.*set model_name", caplog.text)) == 1

    named = {**shared_server.config, "model_name": "org/model", "fingerprint": "content"}
    (file := tmp_path / "named.json").write_text(json.dumps(named))
    monkeypatch.setenv("KVPLUG_CONFIG", str(file))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [loaded(folder) for folder in (model, copy, tuned)] == [0, 256, 0]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size=2"),
        ({"context_parallel_size": 2}, "context_parallel_size"),
        ({"max_beam_width": 4}, "max_beam_width"),
        ({"enable_attention_dp": True}, "attention_dp"),
        ({"speculative_config": object()}, "speculative"),
        ({"sparse_attention_config": object()}, "sparse_attention"),
        ({"model_kwargs": {"index_topk": 2048}}, "an index of its own"),
        ({"scheduler_config": SimpleNamespace(capacity_scheduler_policy="MAX_UTILIZATION")}, "policy"),
        ({"cache_transceiver_config": SimpleNamespace(backend="UCX")}, "transceiver"),
        ({"model_kwargs": {"layer_types": ["linear_attention"]}}, "recurrent"),
        ({"model_kwargs": {"num_hidden_layers": 3}}, "3 layers"),
        ({"kv": {"host_cache_size": 1}}, "host_cache_size"),
        ({"kv": {"max_attention_window": [512, 4096]}}, "window"),
        ({"kv": {"dtype": "nvfp4"}}, "NVFP4"),
        ({"block_size": 64}, "may have chosen 64"),
    ],
)
def test_what_cannot_be_served_is_refused_at_the_start(start, settings, reason):
    with pytest.raises(kvplug.KVPlugError, match=reason):
        start(**settings)


@pytest.mark.parametrize("variation", [Variation("G1"), Variation(manager_v2=True)], ids=["V1", "V2"])
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"attn_backend": "flashinfer"}, "FLASHINFER"),
        ({"attn_backend": "FLASHINFER_STAR_ATTENTION"}, "FLASHINFER_STAR_ATTENTION"),
        ({"attn_backend": "VANILLA", "block_size": 64}, "VANILLA"),
        ({"kv": {"enable_block_reuse": False, "dtype": "nvfp4"}}, "enable_block_reuse is off"),
        ({}, "FORCE_DETERMINISTIC"),
    ],
)
def test_it_stays_off_where_the_engine_reuses_no_blocks(start, caplog, monkeypatch, variation, settings, reason):
    monkeypatch.setenv("FORCE_DETERMINISTIC", "0" if settings else "1")
    engine = start(variation, **settings)
    assert engine.run(Request(PROMPT)) + engine.run(Request(PROMPT)) == [0, 0]
    assert (start.cache.status().models, len(engine.free)) == ([], 128)
    assert re.search(f"kvplug stays off.*{reason}", caplog.text)


@pytest.mark.parametrize(
    ("settings", "shared"),
    [
        ({"load_format": "dummy"}, 0),
        ({"load_format": SimpleNamespace(name="VISION_ONLY")}, 0),
        ({"checkpoint_format": "a plugin's own"}, 0),
        ({"checkpoint_loader": object()}, 0),
        ({"force_dynamic_quantization": True}, 256),
    ],
)
def test_other_weights_than_the_files_miss(start, settings, shared):
    assert [start(**each).run(Request(PROMPT))[0] for each in ({}, settings, settings)] == [0, 0, shared]


def test_a_wrong_block_size_is_caught_without_the_models_config(start, model):
    (model / "config.json").unlink()
    engine = start(block_size=64)
    assert engine.run(Request(PROMPT)) + engine.run(Request(PROMPT)) == [0, 0]


def test_a_slow_tier_is_waited_for_as_long_as_the_config_says(model, tmp_path, monkeypatch):
    def loaded(**config):
        (file := tmp_path / "kv.json").write_text(json.dumps({"server": server.address, **config}))
        monkeypatch.setenv("KVPLUG_CONFIG", str(file))
        with closing(Driver(arguments(model))) as engine:
            tokens = engine.run(Request(PROMPT))
            engine.worker.cache.flush()
            engine.worker.cache.clear(tier="cpu")
            return tokens[0]

    tier = MockTier(tmp_path / "tier")
    with ServerProcess({"tiers": [{"type": "cpu", "size": "1MiB"}, tier.config]}) as server:
        assert loaded() == 0
        tier.misbehave(contains=0.4)
        assert (loaded(), loaded(lookup_seconds=20)) == (0, 256)
        tier.misbehave(read="lie")
        assert loaded(lookup_seconds=20) == 0


def test_an_offer_survives_a_clear(start):
    engine = start()
    engine.run(Request(PROMPT))
    request = engine.add(Request(PROMPT))
    engine.step(after_lookups=start.cache.clear)
    engine.run()
    assert request.loaded == 256


MANAGER_V2 = {"use_kv_cache_manager_v2": True}


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_whose_load_is_lost_is_computed_and_the_others_go_on(model, monkeypatch, overlap):
    with ServerProcess({"tiers": [{"type": "cpu", "size": "1MiB"}], "chunk_tokens": 64}) as server:
        monkeypatch.setenv("KVPLUG_CONFIG", str(server.config_file))
        with closing(Driver(arguments(model, MANAGER_V2), Variation("G4", True, overlap=overlap))) as engine:
            engine.run(Request(PROMPT[:200]))
            lost, other = engine.add(Request(PROMPT)), engine.add(Request(PROMPT[::-1]))
            engine.step(after_lookups=lambda: server.stop(signal.SIGKILL))
            engine.run()
    assert [(each.failed_loads, each.loaded, each.sampled) for each in (lost, other)] == [(1, 0, 4), (0, 0, 4)]
    assert len(engine.free) == 128


def test_a_restarted_request_is_not_loaded_again_and_is_saved_from_its_new_blocks(start, monkeypatch):
    engine = start(Variation("G4", True), kv=MANAGER_V2)
    engine.run(Request(PROMPT[:200]))
    request = engine.add(Request(PROMPT))
    with monkeypatch.context() as patch:
        patch.setattr(transfers.Copy, "run", lambda *_: 1 / 0)
        engine.step()
    engine.free.reverse()
    engine.run()
    assert (request.failed_loads, request.loaded, engine.run(Request(PROMPT))) == (1, 0, [256])


def test_a_report_that_the_engine_does_not_take_ends_it(start, monkeypatch):
    engine = start(Variation("G4", True), kv=MANAGER_V2)
    engine.run(Request(PROMPT[:200]))
    monkeypatch.setattr(transfers.Copy, "run", lambda *_: 1 / 0)
    monkeypatch.setattr(engine, "_takes_failed_loads", False)
    monkeypatch.setattr(engine, "_forward", lambda *_: engine.worker.wait_for_save(None))
    engine.add(Request(PROMPT))
    for _ in "the pass", "the next step":
        with pytest.raises(kvplug.UnavailableError, match="lost it"):
            engine.step()


@pytest.mark.parametrize(
    ("variation", "settings"),
    [
        (Variation("G3", True), {"kv": MANAGER_V2}),
        (Variation("G4", False), {"kv": {"use_kv_cache_manager_v2": "auto"}}),
        (Variation("G4", True), {"kv": MANAGER_V2, "tensor_parallel_size": 2}),
    ],
    ids=["an older release", "a manager that is not known yet", "two ranks"],
)
def test_failed_loads_are_not_reported_where_the_engine_cannot_take_them(start, variation, settings):
    assert start(variation, **settings).worker.reports_failed_loads is False


@pytest.mark.parametrize("latent", [False, True])
def test_two_ranks_in_separate_processes_until_the_server_dies_after_an_offer(model, monkeypatch, latent):
    if latent:
        write_model(model, kv_lora_rank=HEAD_SIZE - 1, qk_rope_head_dim=1)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with ServerProcess({"tiers": [{"type": "cpu", "size": "1MiB"}]}) as server:
        monkeypatch.setenv("KVPLUG_CONFIG", str(server.config_file))
        other = context.Process(target=run_rank, args=(1, [theirs], model, latent, None), daemon=True)
        other.start()
        theirs.close()
        loaded = run_rank(0, [ours], model, latent, lambda: server.stop(signal.SIGKILL))
    other.join()
    chunks = 1 if latent else 2
    assert (loaded, other.exitcode) == ([0, 256, 192, chunks, 0, 256, 192, 2 * chunks], 0)


@pytest.mark.parametrize(("rank", "latent", "warnings"), [(0, False, 1), (1, False, 0), (0, True, 0)])
def test_the_pool_is_sized_for_all_ranks_and_a_small_one_is_warned_of_once(
    model, tmp_path, monkeypatch, caplog, rank, latent, warnings
):
    if latent:
        write_model(model, kv_lora_rank=HEAD_SIZE - 1, qk_rope_head_dim=1)
    rank_bytes = 2**16 if latent else 2**17
    (file := tmp_path / "kv.json").write_text(json.dumps({"tiers": [{"type": "cpu", "size": rank_bytes * 3 // 2}]}))
    monkeypatch.setenv("KVPLUG_CONFIG", str(file))
    asked, open_cache = [], kvplug.Cache
    monkeypatch.setattr(kvplug, "Cache", lambda *a, **k: asked.append(k["engine_kv_bytes"]) or open_cache(*a, **k))
    ranks = SimpleNamespace(rank=rank, allgather=lambda value: [value])
    Driver(arguments(model, tensor_parallel_size=2), ranks=ranks, latent=latent).close()
    assert (asked, caplog.text.count("smaller than the engine's own KV cache")) == ([2 * rank_bytes], warnings)


def test_it_does_not_require_the_engine():
    assert requires("kvplug-trtllm") == ["kvplug"]


def test_the_start_up_line_and_an_ignored_setting_show_without_a_logging_config(start, monkeypatch, capsys):
    log = logging.getLogger("kvplug")
    for name, value in {"handlers": [], "propagate": False, "level": logging.NOTSET}.items():
        monkeypatch.setattr(log, name, value)
    monkeypatch.setenv("KVPLUG_TP_SHARDS", "8")
    try:
        start()
    finally:
        log.setLevel(logging.NOTSET)  # which also empties the logger's cache of enabled levels
    printed = capsys.readouterr().err
    assert (printed.count(" is on: pool 8 MiB"), printed.count("`tp_shards` is ignored")) == (1, 1)
