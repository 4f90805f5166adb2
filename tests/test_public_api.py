"""docs/public-api.txt lists what is promised. `python tests/test_public_api.py` prints the list as it now stands."""

import ast
import inspect
import re
from enum import Enum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import typer

from kvplug import hookspecs
from kvplug.cli import app
from kvplug.cli.kit import survey
from kvplug.config import Choice
from kvplug.plugins import Kind, Plugins
from kvplug.plugins.discovery import Installed

ROOT = Path(__file__).parents[1]
MODULES = "kvplug kvplug.connector kvplug.segments kvplug.testing kvplug.testing.conformance kvplug_transformers"
MODULES += " kvplug.testing.stateful"
MODULES += " kvplug_storage_disk kvplug_storage_gds kvplug_storage_mooncake kvplug_storage_s3 kvplug_storage_valkey"
# Their engines call them, by these names and with arguments of their own choosing.
ADAPTERS = "kvplug_vllm kvplug_sglang kvplug_trtllm"
# Other modules of kvplug use these, and they are no promise.
UNLISTED = {
    "Batch": {"copies", "fill", "tensors"},
    "LayerFuture": {"when_done"},
    "Rotation": {"pairs"},
    "Job": {"joined_digests", "ranges", "after"},
    "Keys": {"hasher"},
    "Layout": {"blocks_per_chunk", "first_needed_token", "needed_chunks"},
    "WeightFiles": {"folder", "stamps"},
}
NOT_MADE_BY_USERS = {
    "Retained",
    "Model",
    "Hit",
    "Export",
    "Keys",
    "Request",
    "WeightFiles",
    "Job",
    "Batch",
    "LayerFuture",
}


def signature(function):
    def bare(parameter):
        default = parameter.default
        is_plain = default is parameter.empty or (
            isinstance(default, int | float | str | None) and not isinstance(default, Enum)
        )
        return parameter.replace(annotation=parameter.empty, default=default if is_plain else ...)

    parameters = [bare(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def members(path, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("kvplug")]
    # Not those that another public class lists.
    own = [base for base in own if base is kind or base.__name__.startswith("_")]
    names = {name for base in own for name in vars(base)} | set(getattr(kind, "__dataclass_fields__", ()))
    # And those that its constructor sets.
    source = inspect.getsource(kind.__init__) if "__init__" in vars(kind) and not fields(kind) else ""
    names |= set(re.findall(r"self\.(\w+)", " ".join(re.findall(r"(?m)^ *(self\..*?) =", source))))
    names -= UNLISTED.get(kind.__name__, set())
    for name in sorted(name for name in names if not name.startswith(("_", "test_"))):
        value = getattr(kind, name, None)
        must = " (abstract)" * getattr(value, "__isabstractmethod__", False)
        yield f"{path}.{name}{signature(value) if inspect.isfunction(value) or inspect.ismethod(value) else ''}{must}"


def python_names():
    for module in MODULES.split():
        for name in sorted(import_module(module).__all__):
            path, value = f"{module}.{name}", getattr(import_module(module), name)
            if inspect.isfunction(value):
                yield path + signature(value)
            elif not inspect.isclass(value) or value.__module__ in ("kvplug._native", "builtins"):
                yield path
            elif name == "ServiceMachine":
                yield from (path, f"{path}.config")
            elif issubclass(value, Exception):
                yield f"{path}: {value.__base__.__name__}"
            else:
                is_made = (
                    name not in NOT_MADE_BY_USERS and not issubclass(value, int) and "_is_protocol" not in vars(value)
                )
                yield path + (signature(value) if is_made else "")
                yield from (
                    line for line in members(path, value) if not is_made or line.rpartition(".")[2] not in fields(value)
                )
    for module in ADAPTERS.split():
        for node in ast.parse(Path(find_spec(module).origin).read_text()).body:
            if isinstance(node, ast.Assign) and node.targets[0].id == "__all__":
                yield from (f"{module}.{name}" for name in ast.literal_eval(node.value))


def fields(kind):
    """Which its signature shows."""
    return [
        name for each in ("__struct_fields__", "__dataclass_fields__", "_fields") for name in getattr(kind, each, ())
    ]


def hooks():
    yield from (
        f"hook {name}{signature(value)}" for name, value in vars(hookspecs).items() if name.startswith("kvplug_")
    )


def plugins():
    for plugin in survey():
        choice = Choice(plugin["name"], {})
        kinds = [kind for kind in Kind if str(kind) in plugin["offers"]]
        options = Plugins().provider(kinds[0], choice).options if kinds else Installed().load(choice, "").Options
        yield f"{kinds[0] if kinds else 'plugin'} {choice.name}{signature(options)}"


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield " ".join(["command", name, *(parameter.opts[0] for parameter in command.params)])


def listing():
    return [*python_names(), *hooks(), *plugins(), *commands()]


def test_the_public_api_is_as_listed():
    """A line may gain optional arguments, and lines may be added. Nothing else may change."""
    assert listing() == (ROOT / "docs/public-api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*listing(), sep="\n")
