"""`kvplug launch-args`."""

import json
import shlex
from typing import Annotated

import typer

from kvplug.cli.options import AsJson, ConfigFile
from kvplug.config import Choice, load_config
from kvplug.core.errors import PluginError
from kvplug.plugins import Kind, Plugins
from kvplug.plugins.discovery import Installed

_WITHOUT_THE_ADAPTER = (
    "That does not install the engine itself, so it also suits a server's machine. "
    "Or run this command in the engine's environment"
)


def launch_args(
    engine: Annotated[str, typer.Argument(help="vllm, sglang, trtllm, or another that is installed.")],
    config: ConfigFile = None,
    as_json: AsJson = False,
    role: Annotated[str | None, typer.Option(help="prefill or decode, for one engine of such a pair.")] = None,
) -> None:
    """Print what turns kvplug on in an engine: its flags, quoted for a shell, or its YAML."""
    try:
        adapter = Plugins().create(Kind.ENGINE, Choice(engine, {}, place="ENGINE"))
    except PluginError as error:
        if (installed := Installed()).is_taken(engine) and all(engine != entry[0] for entry in installed.entries()):
            raise PluginError(f"{error}. {_WITHOUT_THE_ADAPTER}") from None
        raise
    roles = adapter.launch_args_by_role
    if role is not None and role not in roles:
        raise PluginError(f"engine {engine!r} has no role {role!r}" + (f"; it has {' and '.join(roles)}" * bool(roles)))
    describe = adapter.launch_args if role is None else roles[role]
    if describe is None:
        raise PluginError(f"engine {engine!r} is used from Python, and has no flags")
    # The flags name the file instead of copying its settings. So its relative paths still work, and its secrets stay
    # off the command line.
    found = describe(load_config(config).source)
    print(json.dumps(found) if as_json else found.rstrip() if isinstance(found, str) else shlex.join(found))
