"""`kvplug demo`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kvplug.config import Choice, load_config
from kvplug.config.files import read_text
from kvplug.core.errors import InputError, PluginError
from kvplug.hookspecs import Demo
from kvplug.plugins import Kind, Plugins

_MAX_DOCUMENT_BYTES = 256 * 1024**2


def demo(
    model: Annotated[str | None, typer.Option(help="A model's name on Hugging Face, or its folder.")] = None,
    document: Annotated[Path | None, typer.Option(help="A text file to ask about, with --question.")] = None,
    question: Annotated[list[str] | None, typer.Option(help="Give it once for each question.")] = None,
    document_tokens: Annotated[int, typer.Option(min=1, help="Cut the document to this many tokens.")] = 2048,
    answer_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 24,
    config: Annotated[Path | None, typer.Option(help="A kvplug config file.")] = None,
    engine: Annotated[str, typer.Option(help="The plugin that runs the model.")] = "transformers",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    segments: Annotated[bool, typer.Option("--segments", help="Add a scene with documents in a new order.")] = False,
) -> None:
    """Ask a real model several questions about one long document, with and without kvplug.

    Exits with 1 if an answer differs, unless it was computed from segments, which are approximate.
    """
    if document and not question:
        raise InputError("--document needs questions about it: give --question twice or more")
    text = read_text(document, _MAX_DOCUMENT_BYTES) if document else None
    request = Demo(load_config(config), model, text, question or None, document_tokens, answer_tokens, segments)
    run = Plugins().create(Kind.ENGINE, Choice(engine, {}, place="--engine")).demo
    if run is None:
        raise PluginError(f"engine {engine!r} has no demo")

    print("Each question is answered twice, and a full prefill is slow on a CPU.", file=sys.stderr)
    answers = []
    for answer in run(request):
        answers.append(answer)
        print(f"\nQ{len(answers)}: {answer.question}\nA{len(answers)}: {answer.answer}", file=sys.stderr)
    if as_json:
        print(json.dumps([asdict(answer) for answer in answers], indent=2))
    else:
        from kvplug.cli.tables import print_demo

        print_demo(answers)
    raise typer.Exit(0 if all(answer.agrees or answer.approximate_tokens for answer in answers) else 1)
