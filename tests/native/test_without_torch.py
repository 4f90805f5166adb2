"""One build works beside any torch, and installing it replaces none."""

import re
import subprocess
from importlib.metadata import distributions

from packaging.requirements import Requirement

from kvplug import _native


def test_the_extension_uses_nothing_of_torchs():
    dynamic = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", _native.__file__], text=True)
    assert "PyInit__native" in dynamic
    assert not re.findall(r"\[lib(?:torch|c10)\S*|_ZNK?(?:2at|3c10|5torch)\w*", dynamic)


def test_no_package_asks_for_a_version_of_torch_or_for_torch_outside_an_extra():
    packages = [package for package in distributions() if package.name.startswith("kvplug")]
    requirements = [Requirement(text) for package in packages for text in package.requires or ()]
    torch = [requirement for requirement in requirements if requirement.name == "torch"]
    assert torch, "the transformers plugin has it in an extra"
    assert all("extra" in str(requirement.marker) and not requirement.specifier for requirement in torch)
