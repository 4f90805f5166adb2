"""Where SGLang turns its own radix cache off, the engine starts, kvplug stays off, and the log says why."""

import json
from contextlib import closing

import pytest
from sglang.srt import runtime_context
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.model_config import ModelImpl
from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang_pools import attach, mha_pool, publish_arguments, resolved_arguments, slots

from kvplug_sglang import launch

pytestmark = [pytest.mark.ci, pytest.mark.usefixtures("hooks")]

DETERMINISTIC = {"enable_deterministic_inference": True, "attention_backend": "flashinfer"}


def storage_of(arguments):
    resolved = arguments.resolved_dict()
    return resolved["enable_hierarchical_cache"], resolved["hicache_storage_backend"]


def test_a_setting(caplog):
    assert (storage_of(resolved_arguments()), "kvplug" in caplog.text) == ((True, "dynamic"), False)
    assert storage_of(resolved_arguments(hicache_host_memory_mode="buffer_only", **DETERMINISTIC)) == (False, None)
    assert "kvplug stays off" in caplog.text
    assert "handle_deterministic_inference" in caplog.text


def test_a_model_that_sglang_looks_at_last(caplog):
    def step(arguments):
        declare_resolution(arguments, "a late step", disable_radix_cache=True)

    launch._after(step, arguments := resolved_arguments())
    assert (storage_of(arguments), "a late step" in caplog.text) == ((False, None), True)


@pytest.mark.parametrize(
    "flags",
    [
        {"disable_radix_cache": True},
        {"hicache_storage_backend_extra_config": json.dumps({"module_path": "another"}), **DETERMINISTIC},
    ],
    ids=["the user's own conflict", "another backend"],
)
def test_other_launches_are_left_to_sglang(flags):
    with pytest.raises(ValueError, match="mutually exclusive"):
        resolved_arguments(**flags)


@pytest.mark.parametrize("reason", ["for this model or these settings", "transformers backend"])
def test_a_backend_that_sglang_makes_all_the_same(server, cache, caplog, reason):
    publish_arguments()
    if reason == "transformers backend":
        model = runtime_context.process_model_config()
        model.is_multimodal, model._resolved_model_impl = True, ModelImpl.TRANSFORMERS
    else:
        runtime_context.get_context().override("test", disable_radix_cache=True)
    pools = {name: mha_pool("page_first") for name in ("kv", "swa")}
    with closing(attach(server.config, pools)) as storage:
        assert storage.batch_set_v1(["page"], slots(pools["kv"], [0])) == [False]
        assert storage.batch_get_v2([PoolTransfer("swa", slots(pools["swa"], [0]), keys=["page"])]) == {"swa": [False]}
        assert storage.batch_exists_v2(["page"], [PoolTransfer("swa")]).kv_hit_pages == 0
        storage.clear()
        assert cache.status().models == []
    assert "kvplug stays off" in caplog.text
    assert reason in caplog.text


def test_a_decode_server_still_saves(server):
    publish_arguments()
    runtime_context.get_context().override("test", disable_radix_cache=True, disaggregation_mode="decode")
    with closing(attach(server.config, {"kv": (pool := mha_pool("page_first"))})) as storage:
        assert storage.batch_set_v1(["page"], slots(pool, [0])) == [True]
