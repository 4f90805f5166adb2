"""What differs between SGLang's releases, and what happens on one that was not tested."""

import json
import sys
from types import SimpleNamespace

import pytest
import sglang
from sglang.srt import runtime_context
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache import hicache_storage
from sglang_pools import mha_pool, mla_pool, publish_arguments, resolved_arguments, slots
from sglang_process import IS_OLD, MODELS

import kvplug
from kvplug_sglang import internals, releases
from kvplug_sglang.plugin import TESTED_VERSIONS

pytestmark = [pytest.mark.ci, pytest.mark.usefixtures("hooks")]


@pytest.fixture(autouse=True)
def arguments():
    publish_arguments()


def test_this_is_a_release_that_the_plugin_calls_tested(backend, caplog):
    backend({"kv": mha_pool("page_first")})
    assert (sglang.__version__, "is tested with" in caplog.text) == (TESTED_VERSIONS[0 if IS_OLD else -1], False)


@pytest.mark.parametrize("version", ["0.5.23.post1", "0.5.24"] if IS_OLD else ["1.0.2", "2.0.0rc1", "0.0.0.dev0"])
def test_an_untested_release_works_with_a_warning(backend, caplog, monkeypatch, version):
    monkeypatch.setattr(sglang, "__version__", version)
    releases.check_supported()
    storage = backend({"kv": (pool := mha_pool("page_first"))})
    assert (storage.batch_set_v1(["page"], slots(pool, [0])), storage.batch_exists(["page"])) == ([True], 1)
    assert f"0.5.23 and 1.0.1, not {version}" in caplog.text


@pytest.fixture
def not_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "kvplug_sglang.internals")


def test_an_older_release_is_refused_at_launch(not_imported, monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "0.5.22")
    with pytest.raises(kvplug.PluginError, match=r"needs SGLang 0\.5\.23 or later, not 0\.5\.22"):
        resolved_arguments().check_server_args()


def test_a_missing_interface_is_one_error_at_launch_and_harms_no_other_backend(not_imported, monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    monkeypatch.delattr(hicache_storage, "l3_page_span", raising=False)
    with pytest.raises(kvplug.PluginError, match=r"1\.1\.0 lacks an interface.*l3_page_span"):
        resolved_arguments().check_server_args()
    resolved_arguments(hicache_storage_backend_extra_config=json.dumps({"module_path": "another"})).check_server_args()


@pytest.mark.skipif(not IS_OLD, reason="this release has all the settings")
def test_a_newer_release_may_not_lack_the_settings_that_an_old_one_does(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    with pytest.raises(kvplug.PluginError, match="lacks a setting"):
        resolved_arguments().check_server_args()


def on_two_hosts(**sizes):
    runtime_context.get_context().override("test", nnodes=2, **sizes)


def test_mla_across_hosts(backend):
    def launch(**sizes):
        arguments = resolved_arguments(model_path=str(MODELS / "deepseek-v2"), nnodes=2, tp_size=2, **sizes)
        internals.check_launch(arguments)

    def second_rank():
        return backend({"kv": mla_pool("page_first")}, is_mla_model=True, tp_rank=1, tp_size=2)

    # Each host has a first rank of its own, and so a writer.
    launch(pp_size=2), launch(attn_dp_size=2)
    on_two_hosts(tp_size=2, pp_size=2), second_rank()
    on_two_hosts(tp_size=2, pp_size=1)
    if IS_OLD:
        for start in launch, second_rank:
            with pytest.raises(kvplug.ConfigError, match=r"0\.5\.23.*MLA model.*several hosts.*Use SGLang 1\.0\.1"):
                start()
    else:
        launch()
        controller = SimpleNamespace(storage_backend=(storage := second_rank()), storage_config=storage._storage)
        assert HiCacheController.backup_skip.fget(controller) is False


@pytest.mark.skipif(not IS_OLD, reason="test_pools.py shows that it works")
def test_a_multi_head_draft_beside_mla_is_refused_on_several_ranks(backend):
    pools = {"kv": mla_pool("page_first"), "draft": mha_pool("page_first")}
    backend(pools, is_mla_model=True)
    with pytest.raises(kvplug.ConfigError, match=r"0\.5\.23.*multi-head draft"):
        backend(pools, is_mla_model=True, tp_size=2)


def test_opening_and_closing_an_update_session_each_change_the_keys(backend, monkeypatch):
    monkeypatch.setattr(internals._Updates, "count", 0)
    monkeypatch.setattr(SchedulerWeightUpdaterManager, "__post_init__", lambda _: None)
    # There are no other ranks to wait for.
    if IS_OLD:
        monkeypatch.setattr("torch.distributed.barrier", lambda **_: None)
    else:
        monkeypatch.setattr("sglang.srt.distributed.communication_op._control_request_groups", list)
    storage = backend({"kv": (pool := mha_pool("page_first"))})

    def found_and_saved():
        found = storage.batch_exists(["page"])
        storage.batch_set_v1(["page"], slots(pool, [0]))
        return found

    assert found_and_saved() == 0
    others = dict.fromkeys(("draft_worker", "memory_saver_adapter", "flush_cache", "is_fully_idle"))
    manager = SchedulerWeightUpdaterManager(tp_worker=SimpleNamespace(weight_update_runners=list), **others)
    manager.tp_cpu_group, manager.scheduler = None, SimpleNamespace(wait_for_launched_forward=lambda: None)
    assert found_and_saved() == 1
    for step in manager.begin_weight_update, manager.end_weight_update:
        assert step(SimpleNamespace(selector="all")).success
        assert [found_and_saved(), found_and_saved()] == [0, 1]
