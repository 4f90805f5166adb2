"""`kvplug bench`. No test looks at a speed."""

import json

import pytest
from typer.testing import CliRunner

import kvplug
from kvplug.cli import app
from kvplug.cli.bench.report import Row, best_threshold


def bench(*arguments):
    small = ["bench", "--size", "2MiB", "--rounds", "1", "--shape", "llama-3.1-70b-tp8", "--device", "cpu"]
    return CliRunner().invoke(app, [*small, *map(str, arguments)], catch_exceptions=False).stdout


def test_every_tier_and_executor_has_its_rows_and_nothing_is_left(tmp_path, tier):
    tier.misbehave(read="raise")
    tiers = [{"type": name, "path": name, "size": "64MiB"} for name in ("disk", "gds")]
    (config := tmp_path / "kv.json").write_text(json.dumps({"chunk_tokens": 16, "tiers": [*tiers, tier.config]}))
    report = json.loads(bench("--config", config, "--json"))
    assert [(row["tier"], row["executor"], row["limit"]) for row in report["rows"] if row["operation"] == "store"] == [
        ("cpu", "one thread", "memcpy"),
        ("cpu", "threads", "memcpy"),
        ("disk", "as set", "plain files"),
        ("gds", "as set", "plain files"),
    ]
    assert ["plain file I/O" in report["notes"][0], "'mock' did not give back" in report["notes"][1]] == [True, True]
    assert (list(tmp_path.rglob("*.kv")), tier.stored(), report["kernel_below"]) == ([], set(), None)
    assert [step["name"] for step in report["steps"]] == ["faulting in, on one thread", "faulting in"]
    assert "x memcpy" in bench()


@pytest.mark.parametrize(
    "arguments", [("--shape", "lama"), ("--size", "big"), ("--pool-size", "1PiB"), ("--device", "cuda:99")]
)
def test_wrong_options(arguments):
    with pytest.raises(kvplug.InputError, match=arguments[0]):
        bench(*arguments)


@pytest.mark.parametrize(("dma", "below"), [((5, 20, 50), 32769), ((45, 48, 50), 0), ((5, 45, 50), 8193)])
def test_the_threshold(dma, below):
    rows = [
        Row("", size, "cpu", executor, "store", speed, None, None)
        for size, its_speed in zip((8192, 32768, 2**21), dma, strict=True)
        for executor, speed in (("dma", its_speed), ("kernel", 40))
    ]
    assert best_threshold(rows) == below
