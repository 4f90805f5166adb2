"""docs/tutorial.md, followed to the letter."""

import os
import re
import site
import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {"kvplug": "kvplug.cli", "pip": "pip", "pytest": "pytest"}


@pytest.mark.slow
def test_from_nothing_to_a_tier_that_an_engine_uses(tmp_path):
    # An environment of its own, which sees this one's packages.
    venv.create(tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    python = tmp_path / "venv/bin/python"
    commands = "".join(f'{name}() {{ {python} -m {module} "$@"; }}; ' for name, module in MODULES.items())
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "COLUMNS": "200"}

    outputs, text = [], (ROOT / "docs/tutorial.md").read_text()
    (_, _, install), *steps = re.findall(r"(?s)(.*?)```(\w+)\n(.*?)```", text)
    # This environment has all that, so it is only checked to name what the steps need.
    folder, extra = re.fullmatch(r'pip install \. "(.*)\[(.*)\]" pytest\n', install).groups()
    assert re.search(f"(?m)^{extra} = .*torch.*transformers", (ROOT / folder / "pyproject.toml").read_text())
    for before, language, code in steps:
        if language not in ("sh", "text"):  # text is sample output
            (tmp_path / re.findall(rf"`(\S+\.{language[:2]}\w*)`", before)[-1]).write_text(code)
        for line in code.splitlines() if language == "sh" else ():
            done = subprocess.run(
                ["bash", "-c", commands + line], cwd=tmp_path, env=os.environ | offline, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            outputs.append(done.stdout)
    assert sum(" passed" in output for output in outputs) == 2
    assert [re.search(r"Q1\W+\d+\W+(\d+)", output)[1] for output in outputs[-2:]] == ["0", "256"]
