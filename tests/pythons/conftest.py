import os
import subprocess
import sys
from pathlib import Path

import pytest
from stores import AWS


@pytest.fixture(autouse=True)
def only_the_tests_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "VALKEY_", "KVPLUG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("COLUMNS", "200")  # so that rich cuts no word short
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    """Runs the installed command, checks its exit status and returns what it printed."""

    def cli(*arguments, status=0):
        command = [Path(sys.executable).with_name("kvplug"), *map(str, arguments)]
        ended = subprocess.run(command, capture_output=True, text=True)
        assert ended.returncode == status, ended.stdout + ended.stderr
        assert "Traceback" not in ended.stderr, ended.stderr
        return ended.stderr if status else ended.stdout

    return cli
