"""Runs all the checks in order. Those of the installation are in this file."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from kvplug.assembly import check_plugins
from kvplug.cli.doctor import machine, service
from kvplug.cli.doctor.findings import CheckError, Finding, attempt
from kvplug.cli.kit import survey
from kvplug.config import Choice, Config, load_config
from kvplug.core.errors import KVPlugError
from kvplug.plugins import Kind, Plugins

_REINSTALL = "Reinstall kvplug in this environment, with `pip install -v` to see the build."


def examine(path: Path | None, address: str | None = None) -> Iterator[Finding]:
    yield (settings := attempt("config", lambda: _config(path), "Correct that setting; docs/config.md lists them all."))
    config = Config()
    with suppress(KVPlugError):
        config = load_config(path)

    plugins = survey()
    for plugin in plugins:
        if plugin["error"]:
            remedy = f"Reinstall or upgrade {plugin['distribution']}, or uninstall it if nothing needs it."
            yield Finding(f"plugin {plugin['name']}", "warning", plugin["error"], remedy)
    yield Finding("plugins", "ok", ", ".join(plugin["name"] for plugin in plugins if not plugin["error"]))
    for name in (plugin["name"] for plugin in plugins if "engine" in plugin["offers"]):
        yield attempt(f"engine {name}", partial(_engine, name), "Reinstall its adapter.")

    yield attempt("extension", machine.extension, _REINSTALL)
    yield attempt(
        "gpu", lambda: machine.gpus(config), "Check the driver with nvidia-smi, and that torch was built for it."
    )
    if settings.state == "ok":
        yield from service.examine(config, address)


def _config(path: Path | None) -> str:
    check_plugins(config := load_config(path))
    return str(config.source or "the defaults, since neither --config nor KVPLUG_CONFIG names a file")


def _engine(name: str) -> str:
    engine = Plugins().create(Kind.ENGINE, Choice(name, {}))
    if engine.distribution is None:
        return "its adapter names no package to check"
    try:
        found = version(engine.distribution)
    except PackageNotFoundError:
        return f"{engine.distribution} is not in this environment, so its adapter is idle"
    if any(f"{found}.".replace("+", ".").startswith(f"{tested}.") for tested in engine.tested_versions):
        return f"{engine.distribution} {found}"
    tested = " or ".join(engine.tested_versions)
    remedy = f"Install version {tested}, or compare" if tested else "Compare"
    raise CheckError(
        f"the adapter has not been tested with {engine.distribution} {found}",
        f"{remedy} its answers with and without kvplug before you rely on it.",
        "warning",
    )
