"""Runs tests/gpu on the simulated CUDA runtime, in a process of its own since that replaces the extension."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
WAITS = [
    f"{path.name}:{number}"
    for path in sorted(ROOT.glob("csrc/*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"cuda\w*(Wait\w*|Synchronize)\(", line)
]
pytestmark = pytest.mark.xdist_group("simulated build")


def run(*arguments, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout", "120", *arguments]
    return subprocess.run(
        command, cwd=ROOT / "tests/gpu", env={**os.environ, **environment}, capture_output=True, text=True
    )


def test_all_cases_pass():
    result = run("--simulated")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("wait", WAITS)
def test_a_case_fails_without_this_wait(wait):
    assert len(WAITS) == 6
    cases = "engines_earlier_writes or is_over_when or does_not_land_later or checksum_on_the_device"
    cases += " or each_layer_is_there"
    result = run("--simulated", "-k", cases, "--exitfirst", KVPLUG_SIM_REMOVE=wait)
    # A copy that runs late may also land in memory that has been freed.
    assert "1 failed" in result.stdout or result.returncode == -signal.SIGSEGV, result.stdout + result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_the_real_run_says_so_and_fails():
    result = run()
    assert (bool(result.returncode), "need a GPU" in result.stderr) == (True, True)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_the_kernels_compile_with_wide_accesses_and_no_spills(tmp_path):
    architectures = [80, 86, 89, 90, 100, 120]
    command = ["nvcc", "-std=c++17", "-O3", "-Xptxas", "-v", "--keep", "--fatbin", ROOT / "csrc/kernel.cu"]
    command += [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert re.findall(r"(\d+) bytes spill", report) == ["0"] * 2 * 2 * len(architectures)
    for number in architectures:
        kernels = (tmp_path / f"kernel.compute_{number}.ptx").read_text().split(".entry")[1:]
        wide = [
            set(re.findall(r"\b(ld|st)\.(?:global\.)?(?:nc\.)?(?:v2\.[ub]64|v4\.[ub]32)", text)) for text in kernels
        ]
        assert sorted(map(sorted, wide)) == [["ld"], ["ld", "st"]]
