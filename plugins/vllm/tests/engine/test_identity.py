"""Whatever changes the KV changes its key, and what is not understood is refused."""

import logging
import shutil
import subprocess
import sys
import threading

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file
from vllm.distributed.kv_transfer.kv_connector.utils import get_kv_connector_cache_layout
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.single_type_kv_cache_manager import RSWAManager
from vllm.v1.worker.utils import allocate_kv_cache
from vllm_process import MODELS, prompt, transfer
from vllm_releases import only_from
from vllm_standin import engine_config, recurrent_layers, setting

import kvplug
from kvplug.testing import wait_until
from kvplug_vllm import releases

pytestmark = pytest.mark.ci


def lora(folder, number, value):
    folder.mkdir(exist_ok=True)
    save_file({"a": torch.full([4], value)}, folder / "adapter_model.safetensors")
    return {"lora_request": LoRARequest("same name", number, str(folder))}


def image(name, offset=300):
    place = PlaceholderRange(offset=offset, length=20)
    return {"mm_features": [MultiModalFeatureSpec(data=None, modality="image", identifier=name, mm_position=place)]}


def keys(engine, tokens, **more):
    """For what the stand-in cannot run."""
    request = engine.add(tokens, **more)
    digests = engine.scheduler.connector._scheduler._scheduler._requests[request.request_id].keys.digests
    engine.abort(request)
    return digests


def test_salts_and_tags(standin):
    engine = standin()
    variants = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    variants += [{"params": {"kvplug": {"tags": tags}}} for tags in ({"a": "1"}, {"a": "2"}, {"lora": "1"})]
    assert [engine.ask(prompt(300), **each) for each in variants * 2] == [0] * 6 + [256] * 6


def test_a_request_can_skip_the_save_or_the_load(standin):
    engine = standin()
    asked = [{"save": False}, {}, {"load": False}, {"save": False}]
    assert [engine.ask(prompt(300), params={"kvplug": each}) for each in asked] == [0, 0, 0, 256]
    assert engine.ask(prompt(300), sampling={"skip_reading_prefix_cache": True}) == 0


@pytest.mark.parametrize("options", [{"tag": {}}, {"tags": {"a": 1}}, "yes", {"load": "no"}])
def test_a_request_with_bad_options_runs_uncached_and_is_told_why(standin, options):
    engine = standin()
    assert [engine.ask(prompt(300), params={"kvplug": options}), engine.ask(prompt(300))] == [0, 0]
    assert "takes tags, load and save" in engine.replies["r0"]["kvplug"]["not_cached"]
    assert engine.count("uncached_requests") == 1


def test_a_lora_is_known_by_its_files(standin, tmp_path):
    engine = standin()
    assert engine.ask(prompt(300)) == 0
    first = lora(tmp_path / "a", 1, 1.0)
    assert [engine.ask(prompt(300), **first) for _ in range(2)] == [0, 256]
    assert engine.ask(prompt(300), **lora(tmp_path / "copy", 2, 1.0)) == 256
    # The workers may have either under the old id.
    changed = lora(tmp_path / "a", 1, 2.0)
    assert [engine.ask(prompt(300), **changed) for _ in range(2)] == [0, 0]
    renamed = lora(tmp_path / "a", 3, 2.0)
    assert [engine.ask(prompt(300), **renamed) for _ in range(2)] == [0, 256]


def test_what_vllm_kept_of_a_loras_old_files_is_not_saved_as_the_new(standin, tmp_path):
    engine = standin()
    engine.ask(prompt(300), **(old := lora(tmp_path / "a", 1, 1.0)))
    new = lora(tmp_path / "a", 2, 2.0)
    new["lora_request"].lora_name = old["lora_request"].lora_name
    request = engine.add(prompt(300), **new)
    engine.run()
    assert engine.cached[request.request_id] == 288
    assert [engine.ask(prompt(300), **new) for _ in range(2)] == [0, 256]
    for file in (tmp_path / "a").iterdir():
        file.chmod(0o400)
    assert engine.ask(prompt(300), **new) == 256


@pytest.mark.parametrize("drafts", [False, True])
def test_images(standin, drafts):
    engine = standin(drafts=drafts)
    found = [keys(engine, prompt(600), **each) for each in (image("1abc"), image("2abc"), image("1abc", 301), {})]
    assert len({each[0] for each in found}) == 1
    assert len({each[1] for each in found}) == 4
    assert keys(engine, prompt(600), **image("1abc")) == found[0]
    assert keys(engine, prompt(600), **image("a", 0)) != keys(engine, prompt(600), **image("b", 0))


def test_images_that_vllm_only_numbers_are_not_cached(standin):
    engine = standin(enable_prefix_caching=False)
    with pytest.raises(KeyError):
        keys(engine, prompt(600), **image("0-image-0"))


def test_prompt_embeddings(standin):
    engine, rows = standin(), torch.randn(600, 8, generator=torch.manual_seed(0)).bfloat16()
    other = rows.clone()
    other[400, 3] += 1
    first, again, second = (keys(engine, None, prompt_embeds=each) for each in (rows, rows[:590].clone(), other))
    assert first == again
    assert (first[0] == second[0], first[1] == second[1]) == (True, False)
    assert keys(engine, [0] * 600, prompt_embeds=rows, prompt_is_token_ids=[True] + [False] * 599)[0] != first[0]


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": torch.bfloat16},
        setting("cache_config.cache_dtype", "fp8_e5m2"),
        setting("model_config.quantization", "fp8"),
        {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}},
        {"extra": {"revision": "v2"}},
        {"load_format": "dummy"},
    ],
    ids=["dtype", "KV format", "quantisation", "RoPE", "revision", "random weights"],
)
def test_settings(standin, change):
    assert standin().ask(prompt(300)) == 0
    engine = standin(**change)
    assert [engine.ask(prompt(300)), engine.ask(prompt(300))] == [0, 256]
    assert standin(**change).ask(prompt(300)) == (0 if "load_format" in change else 256)


def test_weights_that_changed_under_the_same_path(standin, tmp_path):
    folder = shutil.copytree(MODELS / "llama", tmp_path / "model")
    same = setting("model_config.model", str(folder))
    assert [standin(**same).ask(prompt(300)), standin({"revision": "v1"}, **same).ask(prompt(300))] == [0, 0]
    assert standin(**same).ask(prompt(300)) == 256
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][77, 5] += 1
    save_file(weights, folder / "model.safetensors")
    assert [standin(**same).ask(prompt(300)), standin({"revision": "v1"}, **same).ask(prompt(300))] == [0, 256]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (setting("parallel_config.prefill_context_parallel_size", 2), "context parallelism"),
        ({"enable_prefix_caching": False, "more_layers": recurrent_layers(False)}, "without --enable-prefix-caching"),
        ({"full_layers": 0, "managers": [RSWAManager.config(rswa_window=64)]}, "RSWAManager: the KV of an answer"),
    ],
)
def test_refusals(standin, change, reason):
    with pytest.raises(kvplug.ConfigError, match=reason):
        standin(**change)


@only_from(34, "only an engine with full CUDA graphs asks the connector anything so early")
@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"chunk_token": 4}, "nearest is 'chunk_tokens'"),
        ({"revision": 4}, "revision: Expected `str"),
        ({"tiers": [{"type": "cpuu"}]}, "nearest is 'cpu'"),
        ({"tiers": [{"type": "cpu", "sise": "1GiB"}]}, "nearest is 'size'"),
        ({"tiers": [{"type": "cpu"}, {"type": "disk", "pth": "kv"}]}, "nearest is 'path'"),
    ],
)
def test_a_typo_shows_while_vllm_reads_its_arguments(extra, reason):
    for given in transfer(extra), transfer({"connectors": [transfer(extra)]}, kv_connector="MultiConnector"):
        with pytest.raises(ValueError, match=reason):
            engine_config(given)


def test_a_missing_file_or_a_refused_setup_shows_before_compiling(tmp_path, caplog):
    config = engine_config(transfer({"config": str(file := tmp_path / "kv.json")}))
    assert "unless its workers can read it" in caplog.text or not releases.has("kv_cache_access")
    with pytest.raises(kvplug.ConfigError, match="cannot read"):
        get_kv_connector_cache_layout(config)
    file.write_text("{}")
    assert get_kv_connector_cache_layout(config) is None
    config.parallel_config.prefill_context_parallel_size = 2
    with pytest.raises(kvplug.ConfigError, match="context parallelism"):
        get_kv_connector_cache_layout(config)


def test_an_unknown_layout_is_refused(standin):
    def doubled(*args):
        return {name: torch.stack([tensor, tensor]) for name, tensor in allocate_kv_cache(*args).items()}

    with pytest.raises(kvplug.LayoutError, match=r"model\.layers\.0\.attn has the shape"):
        standin(allocate=doubled)


def test_warnings(standin, monkeypatch, caplog):
    with caplog.at_level(logging.WARNING, "kvplug"):
        standin()
        assert not [record for record in caplog.records if record.name == "kvplug"]
        monkeypatch.setattr(vllm, "__version__", "0.350.0")
        standin(connector={"kv_load_failure_policy": "fail"})
    assert "0.35, 0.36, not 0.350.0" in caplog.text
    assert "kv_load_failure_policy" in caplog.text


def test_a_missing_interface_is_one_error_and_harms_no_engine_that_does_not_use_kvplug():
    code = """
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1
del KVConnectorBase_V1.on_new_request
import kvplug_vllm
kvplug_vllm.register(), kvplug_vllm.register()
print("registered")
kvplug_vllm.KVPlugConnector
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "registered" in result.stdout
    assert "lacks an interface that kvplug-vllm needs" in result.stderr.splitlines()[-1]
    assert "on_new_request" in result.stderr.splitlines()[-1]


def test_a_loras_files_are_not_read_on_the_schedulers_thread(standin, tmp_path, monkeypatch):
    engine, adapter, may_go_on = standin(), lora(tmp_path / "a", 1, 1.0), threading.Event()
    find = kvplug.WeightFiles.find
    monkeypatch.setattr(kvplug.WeightFiles, "find", lambda path: may_go_on.wait(60) and find(path))
    hung = engine.add(prompt(300), **adapter)
    plain = engine.add(prompt(300, seed=1))
    engine.run(until=plain.is_finished)
    assert not hung.num_computed_tokens
    may_go_on.set()
    engine.run()
    assert engine.ask(prompt(300), **adapter) == 256

    may_go_on.clear()
    monkeypatch.setattr("kvplug_vllm.scheduler.NAMING_SECONDS", 0.05)
    assert engine.ask(prompt(300), **adapter) == 0
    assert "cannot read its LoRA's files" in engine.replies["r3"]["kvplug"]["not_cached"]
    # While that read hangs, later requests do not queue behind it.
    monkeypatch.setattr("kvplug_vllm.adapters.NAMING_SECONDS", 0)
    assert engine.ask(prompt(300), **lora(tmp_path / "b", 2, 2.0)) == 0
    assert f"{tmp_path / 'a'} has not answered" in engine.replies["r4"]["kvplug"]["not_cached"]
    may_go_on.set()


def test_what_vllms_own_cache_has_is_not_held(standin, cache):
    engine = standin()
    engine.ask(prompt(600))
    engine.add(prompt(600))
    wait_until(lambda: cache.status().counters.lookups == 2)
    assert cache.status().holds == 0
    engine.run()


def test_copies_of_a_model_share_kv_by_name_and_content(standin, cache, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first, copy, tuned = (shutil.copytree(MODELS / "llama", tmp_path / name) for name in ("first", "copy", "tuned"))
    weights = load_file(tuned / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.weight"][3, 5] += 1
    save_file(weights, tuned / "model.safetensors")
    named = {"model_name": "m", "fingerprint": "content"}
    assert [standin(named, model=str(folder)).ask(prompt(300)) for folder in (first, copy, tuned)] == [0, 256, 0]

    assert [standin(model=str(folder)).ask(prompt(300)) for folder in (first, copy)] == [0, 0]
    hint = f"it is named '{first}' there; if the weights are the same, set model_name in both"
    assert hint in caplog.text
    assert cache.status().models[-1].differs == hint


def test_an_engine_that_a_reset_has_set_apart_says_so(standin, cache, caplog):
    engines = [standin(), standin()]
    engines[1].scheduler.reset_prefix_cache(reset_connector=True)
    assert ["reset_connector=False" in model.differs for model in cache.status().models] == [False, True]
    assert "no longer shares KV" in caplog.text
