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
from pathlib import Path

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


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def copy_sources(target):
    """Builds leave files in their source folder, and setuptools would pack stale ones."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)


def install(folder, conda, python, requirements, build_pins):
    prefix = folder / "env"
    channel = ["--override-channels", "--channel", "conda-forge"]
    run(conda, "create", "--quiet", "--yes", "--prefix", prefix, *channel, f"python={python}")
    copy_sources(folder / "sources")
    (folder / "build-pins.txt").write_text("".join(f"{pin}\n" for pin in build_pins))
    options = ["--quiet", "--no-config", "--python", prefix, "--build-constraints", folder / "build-pins.txt"]
    # As in engines/common.sh: without either of these, torch would be a CUDA build of several GB.
    options += [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()] or [
        "--torch-backend=cpu"
    ]
    sources = [folder / "sources" / project for project in PROJECTS]
    run("uv", "pip", "install", *options, *sources, *requirements, env={**os.environ, "KVPLUG_CUDA": "OFF"})
    return prefix


def main():
    oldest, *_, newest = declared_pythons()
    required = [each for settings in PROJECTS.values() for each in settings["project"]["dependencies"]]
    to_build = [each for settings in PROJECTS.values() for each in settings["build-system"]["requires"]]
    optional = extras(needing_torch=False)
    libcufile = pin_in("plugins/storage_gds/tests/cufile/run", "nvidia-cufile")
    torch = pin_in("requirements-dev.txt", "torch") + "+cpu"
    # Each is a Python, what to install beside the packages, the build tools' pins, and the tests.
    environments = {
        "oldest": (
            oldest,
            [libcufile, *optional, *at_lower_bounds(required + optional)],
            at_lower_bounds(to_build),
            "test_without_torch.py",
        ),
        "newest": (newest, [libcufile, *optional], [], "test_without_torch.py"),
        "torch": (TORCH_PYTHON, [torch, *at_lower_bounds(extras(needing_torch=True))], [], "test_with_torch.py"),
    }

    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    parser.add_argument("--conda", required=True, help="micromamba, mamba or conda")
    parser.add_argument("--only", choices=environments)
    arguments, pytest_arguments = parser.parse_known_args()

    # Without .pyc files, each of the tests' many processes would compile its imports again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    failed = []
    for name in [arguments.only] if arguments.only else environments:
        python, requirements, build_pins, tests = environments[name]
        print(f"{name}: Python {python} with {', '.join(requirements)}", flush=True)
        with tempfile.TemporaryDirectory(prefix="kvplug-pythons-") as folder:
            try:
                prefix = install(Path(folder), arguments.conda, python, [*requirements, "pytest-timeout"], build_pins)
                command = [ROOT / "engines/loopback.sh", prefix / "bin/pytest", tests, *pytest_arguments]
                run(*command, cwd=ROOT / "tests/pythons")
            except subprocess.CalledProcessError:
                failed.append(name)
    if failed:
        sys.exit(f"These environments failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
