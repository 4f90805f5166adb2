"""The keys that the first release derives. If one changes, users lose their chunks: mend the code."""

import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from trtllm_driver import HEAD_SIZE, Driver, Request, Variation, arguments, write_model

from kvplug.testing import ServerProcess

RELEASED = json.loads(Path(__file__).with_name("released_keys.json").read_text())
V2 = Variation(manager_v2=True)
IMAGE = {"multimodal_hashes": [[1] * 8], "multimodal_positions": [10], "multimodal_lengths": [20]}
CASES = {
    "manager V1": {},
    "manager V2": {"variation": V2},
    "manager V2 with fp8": {"variation": V2, "kv": {"dtype": "fp8"}},
    "settings": {"dtype": "bfloat16", "attn_backend": "TRTLLM", "max_seq_len": 4096, "load_format": "auto"},
    "Hugging Face checkpoint": {"checkpoint_format": "HF", "load_format": SimpleNamespace(name="AUTO")},
    "second of two ranks": {"rank": 1, "tensor_parallel_size": 2},
    "replicated, second of two ranks": {"rank": 1, "tensor_parallel_size": 2, "latent": True},
    "salt": {"fields": {"cache_salt": "tenant"}},
    "salt id": {"variation": Variation("G2"), "fields": {"cache_salt_id": 7}},
    "image": {"fields": IMAGE},
}


@pytest.fixture(scope="module")
def server():
    with ServerProcess({"tiers": [{"type": "cpu", "size": "8MiB"}]}) as server:
        yield server


def derive(variation=None, rank=0, latent=False, fields=None, **settings):
    """The key of a request's last chunk."""
    write_model(Path("model"), **{"kv_lora_rank": HEAD_SIZE - 1, "qk_rope_head_dim": 1} if latent else {})
    ranks = SimpleNamespace(rank=rank, allgather=lambda value: [value])
    with closing(Driver(arguments("model", **settings), variation, ranks, latent=latent)) as engine:
        from kvplug_trtllm.keys import keys_of

        model, request = engine.worker.model, engine.add(Request(range(600), fields=fields or {}))
        keys = keys_of(model, engine.worker.engine, engine._shown(request), request.tokens)
        return str(model.chunk_keys(keys)[-1])


@pytest.mark.parametrize("case", CASES)
def test_keys(server, tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)  # the model's path is in its keys
    monkeypatch.setenv("KVPLUG_CONFIG", str(server.config_file))
    found = derive(**CASES[case])
    assert found == RELEASED[case]
