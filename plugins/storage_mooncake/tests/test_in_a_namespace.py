"""Runs the folder `store` in a network namespace, since Mooncake listens on all interfaces."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from mooncake_store import skip_without_mooncake

HERE = Path(__file__).parent
LOOPBACK = HERE.parents[2] / "engines/loopback.sh"


@pytest.mark.slow
def test_the_tier_with_a_real_store():
    skip_without_mooncake()
    if subprocess.run([LOOPBACK, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("engines/loopback.sh cannot make a network namespace")
    command = [LOOPBACK, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout", "120"]
    result = subprocess.run([*command, HERE / "store"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
