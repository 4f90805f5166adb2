"""What differs between vLLM's releases. CI runs all of this on the oldest and the newest."""

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.utils import get_kv_connector_cache_layout
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm_process import Offline, arguments, prompt, transfer
from vllm_releases import only_before
from vllm_standin import BLOCK, StandIn, engine_config, setting

import kvplug
from kvplug.testing import assert_idle
from kvplug_vllm import KVPlugConnector, releases
from kvplug_vllm.settings import FIELDS_IF_CHANGED


def test_a_restarted_engine_reuses_a_prefix(server, cache):
    settings = arguments("llama", kv_transfer_config=transfer(server.config))
    with Offline(settings) as engine:
        cold = engine.ask(prompt(1100))
    with Offline(settings) as engine:
        loaded = engine.ask(prompt(1100))
        assert (cold.cached, loaded.cached, loaded.equals(cold)) == (0, 1024, True)
        engine.forget()
        server.zero_pool()
        zeroed = engine.ask(prompt(1100))
        assert zeroed.cached == 1024
        assert zeroed.distance(cold) > 0.02
    assert_idle(cache)


@pytest.mark.ci
def test_release_numbers():
    numbers = {"0.32.0": 32, "0.35.1+cpu": 35, "0.99.0rc1": 99}
    numbers |= dict.fromkeys(["0.1.dev12+gabc", "dev", "1.0.0"], releases.NEWEST + 1)
    assert {version: releases.number_of(version) for version in numbers} == numbers
    with pytest.raises(kvplug.PluginError, match=r"needs vLLM 0\.32 or later, not 0\.31\.0"):
        releases.number_of("0.31.0")


@pytest.mark.ci
def test_a_newer_release_starts_with_a_warning_unless_it_lacks_a_setting(standin, monkeypatch, caplog):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    assert [standin().ask(prompt(300)) for _ in range(2)] == [0, 256]
    assert "not 0.99.0" in caplog.text
    monkeypatch.setitem(FIELDS_IF_CHANGED, "cache_config.renamed", None)
    with pytest.raises(kvplug.PluginError, match=r"0\.99\.0 lacks an interface.*renamed"):
        standin()


@pytest.mark.ci
def test_a_drafts_lookahead_is_in_the_keys_with_vllms_prefix_cache_off(standin):
    engine = standin(drafts=True, enable_prefix_caching=False)
    assert [engine.ask(tokens) for tokens in (prompt(600), [*prompt(512), 5, 6], prompt(600))] == [0, 256, 512]


@pytest.mark.ci
def test_loads_start_after_vllm_has_zeroed_blocks(standin, copies):
    """The older model runner, and 0.36's, call `handle_preemptions` before they do."""
    engine, loads = standin(), []
    engine.ask(prompt(300))
    copies.before_load = lambda: loads.append("load")
    engine.in_zeroing = lambda plan: plan.step.loads and (engine.worker._cache.flush(), loads.append("zeroing"))
    assert (engine.ask(prompt(300)), loads) == (256, ["zeroing", "load"])


@pytest.mark.ci
@pytest.mark.parametrize("own_process", ["0", "1"])
def test_sleep_is_refused_where_vllm_would_not_wait_for_saves(monkeypatch, own_process):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", own_process)
    config = engine_config(transfer())
    setting("model_config.enable_sleep_mode", True)["edit"](config)
    if (releases.RELEASE, own_process) == (32, "0"):
        with pytest.raises(kvplug.ConfigError, match=r"sleep mode.*use vLLM 0\.33"):
            get_kv_connector_cache_layout(config)
    else:
        get_kv_connector_cache_layout(config)


@pytest.mark.ci
@only_before(35, "MultiConnector keeps its children's handshakes apart")
def test_a_neighbour_with_a_handshake_is_refused(server):
    both = transfer({"connectors": [transfer(server.config)] * 2}, kv_connector="MultiConnector")
    with pytest.raises(kvplug.ConfigError, match=r"MultiConnector that also has KVPlugConnector.*use vLLM 0\.35"):
        StandIn(both)


@pytest.mark.ci
@only_before(35, "it goes by the model's name")
def test_kvplug_stays_off_for_layers_that_attend_both_ways(standin, caplog):
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=8, dtype=torch.float16)
    engine = standin(full_layers=0, more_layers=[FullAttentionManager.layer_config(spec, non_causal=True)] * 2)
    assert [engine.ask(prompt(300)) for _ in range(2)] == [0, 0]
    assert "attend in both directions" in caplog.text


@pytest.mark.ci
@only_before(34, "another hook checks the config")
def test_a_typo_shows_when_vllm_chooses_cuda_graphs():
    assert not KVPlugConnector.requires_piecewise_for_cudagraph({})
    with pytest.raises(kvplug.ConfigError, match="nearest is 'chunk_tokens'"):
        KVPlugConnector.requires_piecewise_for_cudagraph({"chunk_token": 4})


@pytest.mark.ci
@only_before(36, "it has that setting")
def test_a_nightly_build_warns_and_has_the_next_releases_settings_in_its_keys(standin, monkeypatch, caplog):
    monkeypatch.setattr(releases, "IS_NIGHTLY", True)
    changed = setting("cache_config.sliding_window_cache_dtype", "fp8")
    assert [standin(**options).ask(prompt(300)) for options in ({}, changed, {})] == [0, 0, 256]
    assert "is tested with vLLM" in caplog.text
