"""SmolLM2, from Hugging Face. Equal tokens alone prove little, so these compare log-probabilities."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

import kvplug
from kvplug.cli import app
from kvplug_transformers import CachedGenerator
from kvplug_transformers.demo import DEFAULT_MODEL

pytestmark = pytest.mark.slow

DOCUMENT = " ".join(f"Shelf {number} holds {number * 7 % 23} jars." for number in range(20))
GREEDY = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
COLD_RUN = f"""
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({DEFAULT_MODEL!r}, dtype=torch.float32)
torch.save(torch.cat(model.generate(torch.load(sys.argv[1]), **{GREEDY}).logits), sys.argv[1])
"""


def test_a_reused_prefix_gives_the_cold_runs_log_probabilities_and_zeroed_kv_does_not(cache, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    first, second = (tokenizer(f"{DOCUMENT} Shelf {n} holds", return_tensors="pt") for n in (3, 11))
    torch.save(second.input_ids, tmp_path / "tensor")
    subprocess.run([sys.executable, "-c", COLD_RUN, tmp_path / "tensor"], check=True)
    cold = torch.load(tmp_path / "tensor").log_softmax(-1)

    generator = CachedGenerator(model, cache)

    def difference_from_cold():
        output = generator.generate(**second, **GREEDY)
        assert generator.reused_tokens >= len(tokenizer.encode(DOCUMENT)) // 16 * 16 > 100
        return (torch.cat(output.logits).log_softmax(-1) - cold).abs().max()

    generator.generate(**first, max_new_tokens=1)
    assert generator.reused_tokens == 0
    assert difference_from_cold() < 1e-3

    pool = cache._runtime.service.service.pool_tier.memory()
    pool[:] = bytes(len(pool))
    assert difference_from_cold() > 1


def test_the_demo():
    arguments = ["--json", "--segments", "--document-tokens", "256", "--answer-tokens", "2"]
    result = CliRunner().invoke(app, ["demo", *arguments])
    assert result.exit_code == 0, result.output
    answers = json.loads(result.stdout)
    assert [(answer["reused_tokens"], answer["agrees"]) for answer in answers[:4]] == [(0, True)] + [(256, True)] * 3
    scenes = [(answer["scene"], answer["approximate_tokens"]) for answer in answers]
    assert scenes == [("prefix", 0)] * 4 + [("segments", 256 - 4 * 16)] * 2


@pytest.mark.parametrize(("approximate_tokens", "shown", "exit_code"), [(0, "NO", 1), (8, "no", 0)])
def test_the_demos_exit_code_judges_only_exact_answers(monkeypatch, approximate_tokens, shown, exit_code):
    same = kvplug.DemoAnswer("q", "a", 20, 16, 1.0, 2.0, agrees=True)
    other = dataclasses.replace(same, agrees=False, scene="segments", approximate_tokens=approximate_tokens)
    monkeypatch.setattr("kvplug_transformers.demo.run", lambda _: [same, other])
    result = CliRunner().invoke(app, ["demo", "--segments"])
    assert result.exit_code == exit_code
    assert re.search(rf"(?s)Q1.*yes.*in a new order.*Q2.* {shown} ", result.stdout)


def test_the_demo_on_a_users_document(tmp_path):
    (tmp_path / "shelves.txt").write_text(DOCUMENT[:100], "utf-16")
    (tmp_path / "kv.toml").write_text("chunk_tokens = 64")
    files = ["--document", str(tmp_path / "shelves.txt"), "--config", str(tmp_path / "kv.toml")]
    result = CliRunner().invoke(app, ["demo", *files, "--question=[/a]?", "--question=b?", "--answer-tokens=1"])
    assert result.exit_code == 0, result.output
    assert [line.split("│")[3].strip() for line in result.stdout.splitlines() if "yes" in line] == ["0", "64"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--engine", "transfomers"], "the nearest is 'transformers'"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--document", "absent.txt"], "--question"),
    ],
)
def test_the_demo_explains_mistakes(arguments, message):
    command = [Path(sys.executable).with_name("kvplug"), "demo", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
