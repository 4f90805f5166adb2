"""Runs tests/gpu on the simulated CUDA runtime, in a process of its own since that replaces the extension."""

import os
import re
import shutil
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
BY_LAYER = "test_layers.py::test_each_layer_is_there_for_the_engines_next_kernel[layer outermost-pinned-dma]"
STORE = "test_executors.py::test_a_store_waits_for_the_engine_and_is_over_when_it_returns[dma]"
# What each of the waits is for, in their order, and the case that shows it.
CASES = {
    "the engine's work, on the host": STORE,
    "the engine's work, in the stream": BY_LAYER,
    "the copies before a failure": "test_faults.py::test_what_was_queued_before_a_failure_does_not_land_later",
    "a slice": STORE,
    "the checksum": "test_executors.py::test_the_checksum_on_the_device_is_the_hosts[1]",
    "a layer": BY_LAYER,
}
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulated build")]


def run(*arguments, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout", "120", *arguments]
    return subprocess.run(
        command, cwd=ROOT / "tests/gpu", env={**os.environ, **environment}, capture_output=True, text=True
    )


def test_all_cases_pass():
    result = run("--simulated")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("wait", "case"), list(zip(WAITS, CASES.values(), strict=True)), ids=list(CASES))
def test_the_bytes_are_wrong_without_the_wait_for(wait, case):
    """A crash, a timeout or any other failure does not show that the wait is needed."""
    result = run("--simulated", "--tb=line", case, KVPLUG_SIM_REMOVE=wait)
    output = result.stdout + result.stderr
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, output
    assert "AssertionError: wrong bytes" in result.stdout, output
    assert re.search(r"^1 failed in ", result.stdout, re.MULTILINE), output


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
