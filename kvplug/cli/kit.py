"""`kvplug plugins` and `kvplug new-plugin`."""

import json
import re
import sys
from contextlib import redirect_stdout
from enum import Enum
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated, Any

import typer

from kvplug.cli.options import AsJson
from kvplug.config import Choice
from kvplug.core.errors import InputError, KVPlugError
from kvplug.hookspecs import PLUGIN_API
from kvplug.plugins import Plugins
from kvplug.plugins.discovery import Installed


class PluginKind(str, Enum):
    """Each has a folder of templates."""

    TIER = "tier"
    EVICTION = "eviction"
    OBSERVER = "observer"


_DESCRIPTIONS = {
    PluginKind.TIER: "A tier for kvplug",
    PluginKind.EVICTION: "An eviction policy for kvplug",
    PluginKind.OBSERVER: "An observer for kvplug",
}


def plugins(as_json: AsJson = False) -> None:
    """List the installed plugins, what each offers, and why a broken one does not load."""
    found = survey()
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        from kvplug.cli.tables import print_plugins

        print_plugins(found)


def survey() -> list[dict[str, Any]]:
    found, manager = [], Plugins()
    for name, distribution, version in Installed().entries():
        offers, error = [], None
        try:
            with redirect_stdout(sys.stderr):  # what a plugin prints would spoil the JSON
                offers = manager.offers(Choice(name, {}))
        except KVPlugError as problem:
            error = str(problem).removeprefix("config: ")
        found.append({"name": name, "distribution": distribution, "version": version, "offers": offers, "error": error})
    return found


def new_plugin(
    name: Annotated[str, typer.Argument(help="The plugin's name in configs, such as my-store.")],
    kind: Annotated[
        PluginKind, typer.Option(help="A backing tier, an eviction policy or an observer.")
    ] = PluginKind.TIER,
) -> None:
    """Write the folder ./NAME: a working plugin that can be installed, with tests."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise InputError(f"{name!r} cannot name a plugin: begin with a letter, and join letters and digits with - or _")
    if Installed().is_taken(name) or Installed().is_taken(re.sub("^storage[-_]", "", name.lower())):
        raise InputError(f"there is a plugin named {name!r} already")
    folder, contents = Path(name), _new_files(name, kind)
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"./{name} exists, and is left alone")
        (folder / "tests").mkdir(parents=True)
        for path, text in contents.items():
            (folder / path).write_text(text)
    except OSError as error:
        raise InputError(f"cannot write ./{name}: {error}") from None
    print(f"Wrote ./{name}. To install and test it:\n\n  pip install pytest --editable ./{name}\n  pytest {name}")


def _new_files(name: str, kind: PluginKind) -> dict[str, str]:
    """The text of each file of the new plugin, by path."""
    words = re.split("[-_]", name.lower())
    module, class_prefix = "_".join(["kvplug", *words]), "".join(map(str.capitalize, words))
    values = {
        "name": name,
        "module": module,
        "distribution": "-".join(["kvplug", *words]),
        "description": _DESCRIPTIONS[kind],
        # Only a class gets options and `close` as an observer, and only a module can offer a provider.
        "entry_point": f"{module}:{class_prefix}Observer" if kind is PluginKind.OBSERVER else module,
        "Name": class_prefix,
        "api": PLUGIN_API,
    }

    def fill(template: str, **more: str) -> str:
        return Template((files("kvplug.cli") / f"template/{template}.in").read_text()).substitute(values, **more)

    return {
        "pyproject.toml": fill("pyproject.toml"),
        "README.md": fill("README.md", config=fill(f"{kind.value}/config.toml")),
        f"{module}.py": fill(f"{kind.value}/plugin.py"),
        f"tests/test_{module}.py": fill(f"{kind.value}/test_plugin.py"),
    }
