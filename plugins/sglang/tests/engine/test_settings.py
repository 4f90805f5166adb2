"""Every setting of SGLang is known to change the KV or not to, and those that do are in the keys."""

import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from sglang.srt import runtime_context
from sglang.srt.environ import EnvField, envs
from sglang.srt.server_args import ServerArgs, prepare_server_args
from sglang_pools import attach, mha_pool, publish_arguments, slots
from sglang_process import IS_OLD, MODELS

import kvplug
from kvplug_sglang import releases, settings

pytestmark = pytest.mark.ci


def listed(file):
    return re.sub("#.*", "", Path(__file__).with_name(file).read_text()).split()


def test_every_setting_is_classified():
    variables = [name for name, value in vars(type(envs)).items() if isinstance(value, EnvField)]
    present = {*ServerArgs(model_path="model").resolved_dict(), *variables}
    classified = [*settings.ARGUMENTS, *settings.FILE_ARGUMENTS, *settings.ARGUMENTS_IF_CHANGED]
    classified += settings.VARIABLES_IF_CHANGED
    classified += listed("not_in_keys.txt")
    if IS_OLD:
        only_old = listed("not_in_keys-0.5.23.txt")
        classified = [name for name in classified if name in present] + only_old
    else:
        classified = [name for name in classified if name not in releases.optional_settings()]
    assert not sorted(present - set(classified)), "SGLang has new settings; see the head of not_in_keys.txt"
    assert sorted(classified) == sorted(present), "these are gone from SGLang, or are listed twice"


def test_the_command_line_has_the_defaults_that_keys_leave_out():
    parsed, made = prepare_server_args(["--model-path", "model"]), ServerArgs(model_path="model")
    names = [name for name in settings.ARGUMENTS_IF_CHANGED if hasattr(made, name)]
    assert [name for name in names if getattr(parsed, name) != getattr(made, name)] == []


@pytest.fixture
def hits(server):
    """How many pages a new engine finds of the one that each engine writes."""

    def hits(resolved=None, **arguments):
        publish_arguments(**arguments)
        if resolved:
            runtime_context.get_context().override("test", **resolved)
        with closing(attach(server.config, {"kv": (pool := mha_pool("page_first"))})) as storage:
            found = storage.batch_exists(["page"])
            assert storage.batch_set_v1(["page"], slots(pool, [0])) == [True]
            return found

    return hits


def test_a_setting_that_is_not_the_default_is_in_the_key(hits, monkeypatch):
    hooks = {"forward_hooks": [{"name": "steer", "target_modules": ["model.layers.0"], "hook_factory": "mine:hook"}]}
    assert [hits(), hits(**hooks), hits(**hooks), hits(enable_decoder_swa_bounded_replay=True)] == [0, 0, 1, 0]
    # Where SGLang chooses by itself, bounded replay is the default.
    assert [hits({"enable_decoder_swa_bounded_replay": each}) for each in (True, False, False)] == [1, 0, 1]
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "0")
    assert hits() == 1
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    assert [hits(), hits()] == [0, 1]


def test_kv_dtypes_of_one_width_share_nothing(hits):
    """SGLang issue 33268. Both FP8 types lie in a pool of bytes, and 0.5.23 does not tell a backend which it is."""
    dtypes = "auto", "bfloat16", "fp8_e4m3", "fp8_e5m2", "fp8_e4m3"
    assert [hits({"kv_cache_dtype": dtype}) for dtype in dtypes] == [0, 0, 0, 0, 1]


def test_a_restored_checkpoint_counts_as_weights(hits, tmp_path):
    (checkpoint := tmp_path / "restored.pth").write_text("1")
    restore = {"modelopt_checkpoint_restore_path": str(checkpoint)}
    assert [hits(), hits(**restore), hits(**restore)] == [0, 0, 1]
    checkpoint.write_text("2")
    assert hits(**restore) == 0


def test_weights_from_elsewhere_are_shared_with_no_engine(hits):
    assert hits() == 0
    sources = [{"load_format": name} for name in ("remote", "private", "presharded", "expert_pack", "ipc_cache")]
    sources += [{"weight_cache_mode": "client"}, {"checkpoint_engine_wait_weights_before_ready": True}]
    assert [source for source in sources if hits(source) or hits(source)] == []


def test_a_format_that_reads_other_files_of_the_same_folder(hits, tmp_path):
    folder = shutil.copytree(MODELS / "llama", tmp_path / "model")
    (folder / "pytorch_model.bin").write_text("other weights")
    assert [hits(model_path=str(folder), load_format=name) for name in ("auto", "pt", "pt")] == [0, 0, 1]
    (folder / "model.safetensors").unlink()
    assert [hits(model_path=str(folder), load_format=name) for name in ("auto", "pt")] == [0, 1]


def test_a_setting_that_sglang_has_renamed_is_an_error(hits, monkeypatch):
    monkeypatch.setattr(settings, "ARGUMENTS", ["a_former_name"])
    with pytest.raises(kvplug.PluginError, match="a_former_name"):
        hits()
