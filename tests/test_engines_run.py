"""engines/run must not pass when an engine went untested. It runs here beside scripts that stand for the real ones."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ENGINES = Path(__file__).parents[1] / "engines"
SCRIPTS = {
    "fit/setup.sh": "true",
    "unfit/setup.sh": f". {ENGINES}/common.sh; unfit 'it needs another CPU'",
    "broken/setup.sh": "exit 3",
    "install": 'exec "engines/$1/setup.sh"',
    "loopback.sh": 'echo "tested $2"; exit "${TESTS_STATUS:-0}"',
}


@pytest.fixture
def run(tmp_path):
    for name, body in SCRIPTS.items():
        path = tmp_path / "engines" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/usr/bin/env bash\n{body}\n")
        path.chmod(0o755)
    script = shutil.copy(ENGINES / "run", tmp_path / "engines")

    def run(**variables):
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **variables}
        return subprocess.run([script], env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("allowed", "status"), [("", 1), ("fit", 1), ("unfit-0.1", 1), ("unfit", 0), ("a unfit", 0)])
def test_a_skip_fails_unless_it_is_allowed_by_name(run, allowed, status):
    result = run(ENGINES="unfit fit", MAY_SKIP=allowed)
    assert (result.returncode, result.stdout) == (status, "tested fit\n")
    assert "SKIPPED: unfit" in result.stderr


def test_only_a_skip_can_be_allowed(run):
    assert run(ENGINES="fit").returncode == 0
    assert run(ENGINES="broken", MAY_SKIP="broken").returncode == 3
    assert run(ENGINES="fit", MAY_SKIP="fit", TESTS_STATUS="1").returncode == 1


def test_the_real_install_passes_a_skip_on(run, tmp_path):
    shutil.copy(ENGINES / "install", tmp_path / "engines")
    assert [run(ENGINES="unfit", MAY_SKIP=allowed).returncode for allowed in ("", "unfit")] == [1, 0]
