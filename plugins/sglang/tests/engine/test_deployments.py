"""Several hosts, Ray, decode workers, copies of a model and LongRoPE, on SGLang's real arguments and host pools."""

import json
import pickle
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing as closed

import pytest
from sglang.srt import runtime_context
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang_pools import attach, mha_pool, mla_pool, publish_arguments, resolved_arguments, slots
from sglang_process import MODELS, long_rope

import kvplug
from kvplug.builtin.metrics.figures import _of_service
from kvplug.testing import MockTier, ServerProcess, wait_until
from kvplug_sglang import decode

pytestmark = [pytest.mark.ci, pytest.mark.usefixtures("hooks")]


def save(storage):
    assert storage.batch_set_v1(["page"], slots(storage.mem_pool_host, [0])) == [True]


def missing_ranks(cache):
    return next(m for m in _of_service(cache.status()) if m.name == "kvplug_missing_ranks").samples[0].value


@pytest.mark.parametrize(
    ("sizes", "places"),
    [
        ({"nnodes": 2, "tp_size": 4}, [{"tp_rank": rank, "tp_size": 4} for rank in (2, 3)]),
        (
            {"nnodes": 2, "tp_size": 2, "pp_size": 2},
            [{"tp_rank": rank, "tp_size": 2, "pp_rank": 1, "pp_size": 2} for rank in (0, 1)],
        ),
        ({"nnodes": 2, "pp_size": 4}, [{"pp_rank": rank, "pp_size": 4} for rank in (0, 1)]),
        (
            {"nnodes": 2, "tp_size": 4, "pp_size": 2},
            [{"tp_rank": rank, "tp_size": 2, "dp_rank": dp, "pp_size": 2} for rank in (0, 1) for dp in (0, 1)][:3],
        ),
        ({"tp_size": 2}, [{"tp_rank": rank, "tp_size": 2, "attn_cp_rank": rank, "attn_cp_size": 2} for rank in (0, 1)]),
    ],
    ids=["tensor", "a stage on each", "two stages on each", "data-parallel attention", "context, on one host"],
)
def test_only_a_rank_of_this_host_can_be_missing(backend, cache, sizes, places):
    publish_arguments()
    runtime_context.get_context().override("test", **sizes)
    for place in places:
        assert place is places[0] or missing_ranks(cache) == 1
        storage = backend({"kv": mha_pool("page_first")}, run="one engine", **place)
        storage.batch_exists(["page"])
    assert (missing_ranks(cache), cache.status().counters.missed_tokens["rank_missing"]) == (0, 0)


def as_a_ray_actor(launched):
    """An actor gets a copy of the arguments, and records its address in them."""
    arguments = pickle.loads(pickle.dumps(launched))
    declare_resolution(arguments, "ray.scheduler_actor", dist_init_addr="127.0.0.1:1")
    runtime_context.publish(arguments, role="scheduler")


@pytest.mark.parametrize("inherited", [None, "that of the Ray cluster's first engine"])
def test_under_ray_an_engines_ranks_share_one_private_server_and_another_engine_does_not(closing, inherited):
    def rank(launched, number):
        as_a_ray_actor(launched)
        config, pools = {"tiers": [{"type": "cpu", "size": "4MiB"}]}, {"kv": mla_pool("page_first")}
        return closing(closed(attach(config, pools, inherited, is_mla_model=True, tp_rank=number, tp_size=2)))

    first, second = resolved_arguments(), resolved_arguments()
    first.check_server_args(), second.check_server_args()
    save(rank(first, 0))
    assert [rank(first, 1).batch_exists(["page"]), rank(second, 1).batch_exists(["page"])] == [1, 0]


def test_under_ray_a_launcher_without_the_plugin_is_an_error(backend):
    as_a_ray_actor(resolved_arguments())
    with pytest.raises(kvplug.ConfigError, match="SGLANG_PLUGINS"):
        backend({"kv": mha_pool("page_first")})


def publish_decode_worker():
    publish_arguments()
    runtime_context.get_context().override("test", disaggregation_mode="decode")


def test_a_decode_worker_may_pass_on_sglangs_own_keys(backend):
    own = {"prefetch_threshold": 16, "prefetch_timeout_base": 5, "prefetch_timeout_per_ki_token": 1}
    own["hicache_storage_pass_prefix_keys"] = True
    left, *values = HybridCacheController.parse_storage_backend_extra_config(json.dumps(own))
    assert (left, len(values)) == ({}, len(own)), "SGLang has other keys of its own now"
    publish_decode_worker()
    save(backend({"kv": mha_pool("page_first")}, own))


@pytest.mark.parametrize("stuck", ["tier", "server"])
def test_a_decode_workers_scheduler_does_not_wait(closing, tmp_path, caplog, stuck):
    tier = MockTier(tmp_path)
    config = {"tiers": [{"type": "cpu", "size": "4MiB"}, tier.config], "lookup_seconds": 60}
    server = closing(ServerProcess(config))
    publish_decode_worker()
    storage = closing(closed(attach(server.config, {name: mha_pool("page_first") for name in ("kv", "swa")})))
    save(storage)
    keys = ["page", "a page that only the tier could have"]
    tier.misbehave(contains="hang") if stuck == "tier" else server.process.send_signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        found = [storage.batch_exists(keys) for _ in range(100)]
        found.append(storage.batch_exists_v2(keys, [PoolTransfer("swa")]).kv_hit_pages)
        assert (set(found), time.monotonic() - began < 2) == ({0}, True)
        assert "so that decoding goes on" in caplog.text
        # SGLang's own threads may wait.
        with ThreadPoolExecutor() as thread:
            patient = thread.submit(storage.batch_exists, keys)
            time.sleep(4 * decode._WAIT_SECONDS)
            tier.misbehave(), server.process.send_signal(signal.SIGCONT)
            assert patient.result() == 1
    finally:
        tier.misbehave(), server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: storage.batch_exists(keys) == 1)


def test_a_decode_workers_lookups_share_one_allowance(closing):
    lookups = closing(closed(decode.DecodeLookups()))
    answers = [lookups.run(lambda: time.sleep(0.03) or "hit", "miss") for _ in range(50)]
    assert answers.count("hit") < 10
    wait_until(lambda: lookups.run(lambda: "hit", "miss") == "hit")


def test_copies_share_kv_under_a_model_name_and_the_log_says_when_they_do_not(backend, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first, second, tuned = (tmp_path / name for name in ("first", "second", "tuned"))
    for folder in first, second, tuned:
        subprocess.run(["cp", "-r", MODELS / "llama", folder], check=True)
        # From this size on, the quick fingerprint tells copies apart.
        with (folder / "large.safetensors").open("wb") as file:
            file.truncate(65 * 2**20)
            file.seek(5000), file.write(b"1" if folder == tuned else b"0")

    def engine(folder, **config):
        publish_arguments(model_path=str(folder))
        pools = {name: mha_pool("page_first") for name in ("kv", "swa")}
        named = {"model_name": f"{folder}-dtype_float32", "tp_size": 2}
        return [backend(pools, config, run=f"{folder} {config}", tp_rank=rank, **named) for rank in (1, 0)][-1]

    def hits(folder, **config):
        found = (storage := engine(folder, **config)).batch_exists(["page"])
        save(storage)
        return found

    assert [hits(first), hits(second)] == [0, 0]
    assert caplog.text.count('set model_name and fingerprint = "content" in both') == 1
    assert [hits(folder, model_name="org/quick") for folder in (first, second)] == [0, 0]
    named = {"model_name": "org/model", "fingerprint": "content"}
    assert [hits(folder, **named) for folder in (first, second, tuned)] == [0, 1, 0]
    engine(first, **named).clear()
    assert hits(second, **named) == 0


def test_long_rope_is_refused_unless_no_request_can_reach_its_long_factors(backend):
    too_long, short = ({"json_model_override_args": long_rope(1024), "context_length": n} for n in (1025, 1024))
    with pytest.raises(kvplug.ConfigError, match=r"LongRoPE.*--context-length 1024"):
        resolved_arguments(**too_long).check_server_args()
    resolved_arguments(**too_long, hicache_storage_backend="file").check_server_args()
    publish_arguments(**too_long, hicache_storage_backend="file")
    with pytest.raises(kvplug.ConfigError, match="LongRoPE"):
        backend({"kv": mha_pool("page_first")})
    resolved_arguments(**short).check_server_args()
    publish_arguments(**short)
    save(backend({"kv": mha_pool("page_first")}))
