"""Every setting of vLLM is known to change the KV or not to, and those that do are in the keys."""

import dataclasses
import os
import shutil
import typing
from pathlib import Path
from unittest import mock

import pytest
from vllm import EngineArgs, envs
from vllm.config import VllmConfig
from vllm_process import MODELS, prompt
from vllm_standin import engine_config, recurrent_layers, setting

from kvplug_vllm import releases, settings

pytestmark = pytest.mark.ci


def config_fields(config=VllmConfig, prefix=""):
    for field in dataclasses.fields(config):
        kinds = [kind for kind in (field.type, *typing.get_args(field.type)) if dataclasses.is_dataclass(kind)]
        if kinds and (config is VllmConfig or field.name == "multimodal_config"):
            yield from config_fields(kinds[0], f"{field.name}.")
        else:
            yield prefix + field.name


def not_in_keys():
    prefix = ""
    for line in Path(__file__).with_name("not_in_keys.txt").read_text().splitlines():
        section, _, names = line.partition("#")[0].rpartition(":")
        prefix = f"{section}." if section else prefix * line.startswith(" ")
        yield from (prefix + name for name in names.split())


def test_every_setting_is_classified():
    fields = set(config_fields())
    field_names = {part for path in fields for part in path.split(".")}
    arguments = {f"EngineArgs.{each.name}" for each in dataclasses.fields(EngineArgs) if each.name not in field_names}
    present = fields | arguments | set(envs.environment_variables)

    always = {**settings.ALWAYS, "multimodal_config": settings.MEDIA}
    classified = [f"{section}.{name}" for section, names in always.items() for name in names.split()]
    keyed = [*classified, *settings.FIELDS_IF_CHANGED, *settings.VARIABLES_IF_CHANGED]
    classified = [*keyed, *not_in_keys()]
    assert not sorted(present - set(classified)), "vLLM has new settings; see the head of not_in_keys.txt"
    assert len(classified) == len(set(classified)), "some are listed twice"
    assert not [name for name in keyed if releases.has(name) != (name in present)], "releases.py is wrong about these"


def test_the_defaults_that_keys_leave_out_are_vllms():
    with mock.patch.dict(os.environ, clear=True):
        defaults = {name: value for name, value in settings.VARIABLES_IF_CHANGED.items() if releases.has(name)}
        defaults["VLLM_ROCM_USE_AITER_FP4BMM"] |= releases.RELEASE == 32  # so there it is in most keys
        assert {name: getattr(envs, name) for name in defaults} == defaults
    config = engine_config(None, drafts=True, enable_lora=True)
    for path, default in settings.FIELDS_IF_CHANGED.items():
        section, name = path.split(".")
        assert not releases.has(path) or getattr(getattr(config, section), name) == default, path
    assert (config.cache_config.replayssm_buffer_len, config.mamba_config.backend.name == "FLASHINFER") == (16, False)


def first_hits(standin, *engines):
    return [standin(**each).ask(prompt(300)) for each in engines]


def test_a_setting_that_is_not_the_default_is_in_the_key(standin, monkeypatch):
    changed = {"additional_config": {"transposed_kv": True}}
    kernel = {"additional_config": {"gdn_prefill_backend": "triton"}}
    other_class = setting("model_config.model_class_overrides", {"LlamaForCausalLM": "mine:Llama"})
    assert first_hits(standin, {}, kernel, changed, changed, other_class) == [0, 256, 0, 256, 0]
    monkeypatch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "0")
    assert first_hits(standin, {}) == [256]
    monkeypatch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1")
    assert first_hits(standin, {}, {}) == [0, 256]


@pytest.mark.parametrize("load_format", ["tensorizer", "modelexpress", "ipc_cache", "npcache", "a_plugins_own"])
def test_weights_from_elsewhere_are_shared_with_no_engine(standin, load_format):
    elsewhere = setting("load_config.load_format", load_format)
    assert first_hits(standin, {}, elsewhere, elsewhere) == [0, 0, 0]


def test_a_loaders_config_is_in_the_key_but_not_shown(standin, cache):
    def loader(**extra):
        return {"extra": {"revision": "v1"}, **setting("load_config.model_loader_extra_config", extra)}

    first, second = (loader(tensorizer_uri=uri, s3_secret_access_key="hidden") for uri in ("s3://a", "s3://b"))
    assert first_hits(standin, loader(), loader(num_threads=2), first, second, first) == [0, 256, 0, 0, 256]
    assert "hidden" not in repr(cache.status())


def test_a_format_that_reads_other_files_of_the_same_folder(standin, tmp_path):
    folder = shutil.copytree(MODELS / "llama", tmp_path / "model")
    (folder / "pytorch_model.bin").write_text("other weights")
    auto = setting("model_config.model", str(folder))
    assert first_hits(standin, auto, {**auto, "load_format": "pt"}, {**auto, "load_format": "pt"}) == [0, 0, 256]
    (folder / "model.safetensors").unlink()
    assert first_hits(standin, auto, {**auto, "load_format": "pt"}) == [0, 256]


def test_the_conv_states_order_changes_only_the_recurrent_group(standin, monkeypatch):
    def layouts():
        return list(standin(more_layers=recurrent_layers()).worker.get_handshake_metadata().layouts.values())

    default = layouts()
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "SD")
    assert layouts() == default
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    assert {one.kind: one == other for one, other in zip(default, layouts(), strict=True)} == {
        "full": True,
        "recurrent": False,
    }
