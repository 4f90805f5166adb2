"""The `kvplug` command."""

import logging
import sys
from typing import Annotated

import typer

import kvplug
from kvplug.cli.bench import bench
from kvplug.cli.clear import clear
from kvplug.cli.config import show_config
from kvplug.cli.demo import demo
from kvplug.cli.doctor import doctor
from kvplug.cli.kit import new_plugin, plugins
from kvplug.cli.launch import launch_args
from kvplug.cli.ls import ls
from kvplug.cli.server import serve, status
from kvplug.cli.simulate import simulate
from kvplug.cli.switches import Command, Group
from kvplug.cli.tiers import verify
from kvplug.cli.warm import warm

app = typer.Typer(
    cls=Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    serve,
    status,
    ls,
    clear,
    doctor,
    verify,
    warm,
    simulate,
    launch_args,
    bench,
    plugins,
    new_plugin,
    demo,
):
    app.command(cls=Command)(command)
app.command("config", cls=Command)(show_config)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kvplug {kvplug.__version__} ({'with CUDA' if kvplug.with_cuda else 'CPU-only build'})")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show version and build.")] = False,
) -> None:
    """A KV-cache layer for LLM serving."""


def main() -> None:
    logging.basicConfig(format="%(name)s: %(levelname)s: %(message)s")
    try:
        app()
    except kvplug.KVPlugError as error:
        sys.exit(f"kvplug: {error}")
