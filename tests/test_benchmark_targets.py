"""A benchmark that misses a target must fail."""

import shutil
import subprocess
import sys
from pathlib import Path

BENCHMARKS = """
from targets import check

def test_met():
    check("speed", 0.9, at_least=0.9)
    check("time", 2, at_least=1, at_most=2)

def test_too_low():
    check("speed", 0.89, at_least=0.9)
    check("a later figure", 1, at_most=2)

def test_too_high():
    check("time", 2.01, at_least=1, at_most=2)

def test_not_a_number():
    check("time", float("nan"), at_most=2)

def test_met_after_a_miss():
    check("time", 1, at_most=2)
"""


def test_a_missed_target_fails_its_benchmark_and_every_figure_is_shown(tmp_path):
    for name in "conftest.py", "targets.py":
        shutil.copy(Path(__file__).parents[1] / "benchmarks" / name, tmp_path)
    (tmp_path / "test_it.py").write_text(BENCHMARKS)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "3 failed, 2 passed" in result.stdout) == (1, True), result.stdout
    assert "test_too_low: MISSED speed: 0.89 (target: at least 0.9)" in result.stdout
    assert "test_too_low: met    a later figure: 1 (target: at most 2)" in result.stdout
