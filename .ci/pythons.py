"""Installs kvplug and every plugin on conda-forge's Pythons, and runs tests/pythons in each environment.

`make test-pythons` runs this. The Python versions and the lower bounds come from the pyproject files.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parents[1]
PROJECTS = {
    path.parent.relative_to(ROOT): tomllib.loads(path.read_text())
    for path in [ROOT / "pyproject.toml", *sorted(ROOT.glob("plugins/*/pyproject.toml"))]
}
# Only this extra needs torch, and CI has a CPU build of torch for only this Python.
TORCH_EXTRA, TORCH_PYTHON = "engine", "3.11"
# transformers and cuda-bindings decide which versions of these work.
WITHOUT_BOUND = {"torch", "numpy"}
WITH_TORCH, WITHOUT_TORCH = "test_with_torch.py", "test_without_torch.py"
CONDA_LOCK = threading.Lock()  # the environments share conda's cache of packages


class Environment(NamedTuple):
    name: str
    python: str
    packages: Sequence[str]
    """What is installed beside kvplug and its plugins."""
    tests: str
    build_pins: Sequence[str] = ()


def declared_pythons():
    """Oldest first. Every package must declare the same ones, since all of them install together."""
    declared = {}
    for folder, settings in PROJECTS.items():
        project = settings["project"]
        versions = re.findall(r"Python :: (3\.\d+)", " ".join(project.get("classifiers", [])))
        declared[str(folder)] = versions = tuple(sorted(versions, key=Version))
        if not versions or project["requires-python"] != f">={versions[0]}":
            sys.exit(f"{folder}/pyproject.toml: requires-python must begin at the oldest Python of the classifiers")
    if len(set(declared.values())) > 1:
        sys.exit(f"the packages declare different Pythons: {declared}")
    return declared["."]


def at_lower_bounds(requirements):
    """Exact pins, because a resolver that only prefers low versions would pass over a bound that cannot install."""
    own = {settings["project"]["name"] for settings in PROJECTS.values()}
    pins = []
    for requirement in map(Requirement, requirements):
        if requirement.name in own | WITHOUT_BOUND:
            continue
        bounds = [specifier.version for specifier in requirement.specifier if specifier.operator == ">="]
        if not bounds:
            sys.exit(f"the requirement {requirement} needs a lower bound")
        pins.append(f"{requirement.name}=={bounds[0]}" + (f"; {requirement.marker}" if requirement.marker else ""))
    return pins


def extras(*, needing_torch):
    return [
        requirement
        for settings in PROJECTS.values()
        for name, requirements in settings["project"].get("optional-dependencies", {}).items()
        if (name == TORCH_EXTRA) == needing_torch
        for requirement in requirements
    ]


def pin_in(path, name):
    return re.search(rf"\b{name}==[\d.]+", (ROOT / path).read_text())[0]


def copy_sources(target):
    """Builds leave files in their source folder, and setuptools would pack stale ones."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)


def install_and_test(environment, conda, pytest_arguments, scratch):
    """Returns whether it passed. Its output is printed in one piece, since the environments run side by side."""
    folder = scratch / environment.name
    prefix, sources, build_pins = folder / "env", folder / "sources", folder / "build-pins.txt"
    copy_sources(sources)
    build_pins.write_text("".join(f"{pin}\n" for pin in environment.build_pins))
    create = [conda, "create", "--quiet", "--yes", "--prefix", prefix, "--override-channels", "--channel=conda-forge"]
    install = ["uv", "pip", "install", "--quiet", "--no-config", "--python", prefix, "--build-constraints", build_pins]
    # As in engines/common.sh: without one of these, torch would be a CUDA build of several GB.
    links = os.environ.get("PIP_FIND_LINKS", "").split()
    install += [f"--find-links={link}" for link in links] or ["--torch-backend=cpu"]
    pytest = [ROOT / "engines/loopback.sh", prefix / "bin/pytest", f"--basetemp={folder / 'tests'}"]
    steps = [
        (CONDA_LOCK, [*create, f"python={environment.python}"]),
        (nullcontext(), [*install, *(sources / path for path in PROJECTS), *environment.packages, "pytest-timeout"]),
        (nullcontext(), [*pytest, environment.tests, *pytest_arguments]),
    ]
    output = f"== {environment.name}: Python {environment.python} with {', '.join(environment.packages)}\n"
    for lock, command in steps:
        with lock:
            ended = subprocess.run(command, cwd=ROOT / "tests/pythons", stdout=PIPE, stderr=STDOUT, errors="replace")
        output += ended.stdout
        if ended.returncode:
            break
    print(output, flush=True)
    return ended.returncode == 0


def all_environments():
    oldest, *_, newest = declared_pythons()
    required = [each for settings in PROJECTS.values() for each in settings["project"]["dependencies"]]
    to_build = [each for settings in PROJECTS.values() for each in settings["build-system"]["requires"]]
    optional = extras(needing_torch=False)
    libcufile = pin_in("plugins/storage_gds/tests/cufile/run", "nvidia-cufile")
    torch = pin_in("requirements-dev.txt", "torch") + "+cpu"
    lowest = at_lower_bounds(required + optional)
    return [
        Environment("oldest", oldest, [libcufile, *optional, *lowest], WITHOUT_TORCH, at_lower_bounds(to_build)),
        Environment("newest", newest, [libcufile, *optional], WITHOUT_TORCH),
        Environment("torch", TORCH_PYTHON, [torch, *at_lower_bounds(extras(needing_torch=True))], WITH_TORCH),
    ]


def main():
    environments = all_environments()
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    parser.add_argument("--conda", required=True, help="micromamba, mamba or conda")
    parser.add_argument("--only", choices=[environment.name for environment in environments])
    arguments, pytest_arguments = parser.parse_known_args()

    os.environ["KVPLUG_CUDA"] = "OFF"
    # Without .pyc files, each of the tests' many processes would compile its imports again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(prefix="kvplug-pythons-") as scratch, ThreadPoolExecutor() as threads:
        passed = {
            each.name: threads.submit(install_and_test, each, arguments.conda, pytest_arguments, Path(scratch))
            for each in environments
            if arguments.only in (None, each.name)
        }
    if failed := [name for name, future in passed.items() if not future.result()]:
        sys.exit(f"These environments failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
