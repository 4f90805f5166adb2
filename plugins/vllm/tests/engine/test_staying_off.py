"""Where vLLM turns its own prefix cache off, the engine starts, kvplug stays off, and the log says why."""

import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm
from vllm.config import PoolerConfig
from vllm.platforms import CpuArchEnum, current_platform
from vllm.v1.core.single_type_kv_cache_manager import ChunkedLocalAttentionManager
from vllm_process import Offline, arguments, prompt, transfer
from vllm_standin import engine_config, recurrent_layers, setting

from kvplug_vllm import support
from kvplug_vllm.releases import RELEASE

pytestmark = pytest.mark.ci

PLACES = {
    "config/vllm.py": 1,  # only the encoder of media
    "engine/arg_utils.py": 2,  # the model's default; RISC-V
    "model_executor/layers/attention/attention.py": 1,  # batch invariance
    "model_executor/layers/attention/mla_attention.py": 1,  # the same
    # Unlimited-OCR and HRM-Text; Unlimited-OCR-2 and Qwen3.5's slot decisions, for which vLLM refuses every connector
    "model_executor/models/config.py": 4,
    "platforms/cpu.py": 1,  # MLA
}
if RELEASE < 35:  # HRM-Text's layers say that they attend both ways, and two of the models are yet to come
    PLACES |= {"v1/engine/core.py": 1, "model_executor/models/config.py": 2 if RELEASE == 34 else 1}
if RELEASE > 35:  # an engine with no KV cache; a Nemotron that sets is_causal to false
    PLACES |= {"config/vllm.py": 2, "model_executor/models/config.py": 5}


def test_vllm_turns_its_cache_off_nowhere_else():
    root, found = Path(vllm.__file__).parent, Counter()
    for file in root.rglob("*.py"):
        if "benchmarks" not in file.parts and b"enable_prefix_caching" in (source := file.read_bytes()):
            found[str(file.relative_to(root))] = len(re.findall(rb"\.enable_prefix_caching = (?!True)", source))
    assert +found == PLACES, "kvplug_vllm/support.py must stay off in each of these cases"


def with_backend(name):
    """As in a worker that has loaded the model. The scheduler's process has no layers."""

    def edit(config):
        backend = type("Backend", (), {"get_name": staticmethod(lambda: name)})
        config.compilation_config.static_forward_context["layer"] = SimpleNamespace(get_attn_backend=lambda: backend)

    return {"edit": edit, "edit_scheduler": lambda config: config.compilation_config.static_forward_context.clear()}


def assert_off(engine, cache, caplog, reason):
    assert [engine.ask(prompt(300)), engine.ask(prompt(300))] == [0, 0]
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert (cache.status().models, cache.status().tiers[0].chunks) == ([], 0)
    (message,) = (record.getMessage() for record in caplog.records if record.name == "kvplug")
    assert re.search(f"kvplug stays off.*{reason}", message)


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (setting("model_config._architecture", "HrmTextForCausalLM"), "both directions"),
        (setting("model_config.hf_text_config.is_causal", False), "attend to later"),
        (setting("model_config.pooler_config", PoolerConfig(seq_pooling_type="MEAN")), "pooling"),
        (
            {
                **setting("model_config._architecture", "UnlimitedOCRForCausalLM"),
                "managers": [ChunkedLocalAttentionManager.config(attention_chunk_size=512)],  # otherwise refused
            },
            "UnlimitedOCR",
        ),
    ],
)
def test_models(standin, cache, caplog, change, reason, prefix_caching):
    assert_off(standin(enable_prefix_caching=prefix_caching, **change), cache, caplog, reason)


@pytest.mark.parametrize("backend", ["FLASHINFER", "TRITON_MLA"])
def test_batch_invariance_which_only_workers_know_of(standin, cache, caplog, monkeypatch, backend):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert_off(standin(**with_backend(backend)), cache, caplog, f"{backend} with VLLM_BATCH_INVARIANT")


def test_a_hybrid_model_that_vllm_runs_only_without_its_prefix_cache(standin, cache, caplog, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    standin(enable_prefix_caching=False, more_layers=recurrent_layers(False), **with_backend("FLASHINFER"))
    assert ("kvplug stays off" in caplog.text, cache.status().models) == (True, [])


def test_what_is_sound_still_hits(standin, monkeypatch):
    engines = [standin(enable_prefix_caching=False, enable_chunked_prefill=False, max_num_batched_tokens=4096)]
    engines.append(standin(**with_backend("FLASHINFER")))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    engines.append(standin(**with_backend("FLASH_ATTN")))
    for seed, engine in enumerate(engines):
        assert [engine.ask(prompt(300, seed)), engine.ask(prompt(300, seed))] == [0, 256]


def test_reasons_that_the_stand_in_cannot_run(monkeypatch):
    config = engine_config(None)
    assert support.why_off(config) is None
    assert "no KV cache" in support.why_off(config, SimpleNamespace(kv_cache_groups=[]))
    monkeypatch.setattr(type(config.model_config), "attn_type", "attention_free")
    assert support.why_off(config) is None  # the user has turned the prefix cache on
    config.cache_config.enable_prefix_caching = False
    assert "attention_free" in support.why_off(config)
    config.cache_config.enable_prefix_caching = True
    monkeypatch.setattr(current_platform, "get_cpu_architecture", lambda: CpuArchEnum.RISCV)
    assert "RISC-V" in support.why_off(config)
    monkeypatch.setattr(type(config), "is_mm_encoder_only", True)
    assert "only the encoder" in support.why_off(config)


def test_mla_on_a_cpu_answers_as_it_does_cold(server, cache, capfd):
    with Offline(arguments("deepseek-v2", kv_transfer_config=transfer(server.config))) as engine:
        cold, again = engine.ask(prompt(600)), engine.ask(prompt(600))
        assert (again.cached, again.equals(cold), cache.status().models) == (0, True, [])
    assert re.search("kvplug stays off.*MLA on a CPU", "".join(capfd.readouterr()))
