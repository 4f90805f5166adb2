"""`kvplug demo`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvplug.config import Choice, load_config
from kvplug.config.files import read_text
from kvplug.core.errors import InputError, PluginError
from kvplug.hookspecs import Demo, DemoAnswer
from kvplug.plugins import Kind, Plugins


def demo(
    model: Annotated[str | None, typer.Option(help="A model's name on Hugging Face, or its folder.")] = None,
    document: Annotated[Path | None, typer.Option(help="A text file to ask about, with --question.")] = None,
    question: Annotated[list[str] | None, typer.Option(help="Give it once for each question.")] = None,
    document_tokens: Annotated[int, typer.Option(min=1, help="Cut the document to this many tokens.")] = 2048,
    answer_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 24,
    config: Annotated[Path | None, typer.Option(help="A kvplug config file.")] = None,
    engine: Annotated[str, typer.Option(help="The plugin that runs the model.")] = "transformers",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Ask a real model several questions about one long document, with and without kvplug.

    Exits with 1 if an answer differs.
    """
    if document and not question:
        raise InputError("--document needs questions about it: give --question twice or more")
    text = read_text(document) if document else None
    request = Demo(load_config(config), model, text, question or None, document_tokens, answer_tokens)
    run = Plugins().create(Kind.ENGINE, Choice(engine, {}, place="--engine")).demo
    if run is None:
        raise PluginError(f"engine {engine!r} has no demo")

    progress = Console(stderr=True, markup=False, highlight=False)
    progress.print("Loading the model. Each question is answered twice, and a full prefill is slow on a CPU.")
    answers = []
    for answer in run(request):
        answers.append(answer)
        progress.print(f"\nQ{len(answers)}: {answer.question}\nA{len(answers)}: {answer.answer}")
    if as_json:
        print(json.dumps([asdict(answer) for answer in answers], indent=2))
    else:
        Console().print("", _table(answers))
    raise typer.Exit(0 if all(answer.agrees for answer in answers) else 1)


def _table(answers: Sequence[DemoAnswer]) -> Table:
    table = Table("", title="Time to first token", caption="The first question finds the cache empty, and fills it.")
    for heading in ("Prompt tokens", "Reused tokens", "Without kvplug", "With kvplug", "Sooner", "Same answer"):
        table.add_column(heading, justify="right")
    for number, answer in enumerate(answers, 1):
        table.add_row(
            f"Q{number}",
            f"{answer.prompt_tokens:,}",
            f"{answer.reused_tokens:,}",
            f"{answer.seconds_without:.3f} s",
            f"{answer.seconds_with:.3f} s",
            f"{answer.seconds_without / answer.seconds_with:.1f}x",
            Text("yes", "green") if answer.agrees else Text("NO", "bold red"),
        )
    return table
