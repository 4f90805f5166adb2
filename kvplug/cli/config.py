"""`kvplug config`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kvplug.cli.from_lmcache import Translation, translate
from kvplug.cli.options import AsJson, ConfigFile, print_json
from kvplug.cli.settings_in_effect import Setting, settings_in_effect
from kvplug.config.loading import merge_sources
from kvplug.core.errors import InputError
from kvplug.core.keys import portable


def show_config(
    config: ConfigFile = None,
    from_lmcache: Annotated[
        Path | None, typer.Option(help="Instead, print this LMCache config file as a kvplug config in TOML.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the settings in effect and where each came from, without secrets."""
    if from_lmcache and config:
        raise InputError("give --config or --from-lmcache, not both")
    if from_lmcache:
        return _print_translation(translate(from_lmcache), as_json)
    loaded = merge_sources(config)
    warnings = list(loaded.warnings)
    settings = settings_in_effect(loaded, warnings)
    file = portable(str(loaded.config.source)) if loaded.config.source else None
    for warning in warnings:
        print(f"kvplug: WARNING: {warning}", file=sys.stderr)
    if as_json:
        print_json({"file": file, "settings": settings, "warnings": list(map(portable, warnings))})
    else:
        _print_table(settings, file)


def _print_table(settings: dict[str, Setting], file: str | None) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, overflow="fold") for heading in ("Key", "Value", "From")), box=None, pad_edge=False)
    for key, setting in settings.items():
        variables = ", ".join(setting.variables)
        origin = (
            variables if setting.source == "environment" else setting.source + f", with {variables}" * bool(variables)
        )
        value = setting.readable or ("none" if setting.value is None else _literal(setting.value))
        table.add_row(_escaped(key), value, origin, style="dim" if setting.source == "default" else None)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # one line for each setting, for grep
    console.print(f"File: {_escaped(file)}" if file else "No file: neither --config nor KVPLUG_CONFIG names one.")
    console.print(table)


def _print_translation(translation: Translation, as_json: bool) -> None:
    if as_json:
        return print_json(translation)
    notes = [f"Not translated: {key}: {advice}" for key, advice in translation.not_translated.items()]
    notes = [_escaped(note) for note in notes + translation.notes]
    lines = ["# Translated from LMCache's config. Save it as kvplug.toml.", *(f"# {note}" for note in notes), ""]
    lists = {key: value for key, value in translation.config.items() if isinstance(value, list)}
    lines += [f"{key} = {_literal(value)}" for key, value in translation.config.items() if key not in lists]
    for name, entries in lists.items():
        for entry in entries:
            lines += ["", f"[[{name}]]", *(f"{key} = {_literal(value)}" for key, value in entry.items())]
    print("\n".join(lines))
    if not sys.stdout.isatty():  # else the comments are on the screen already
        print(*notes, sep="\n", end="\n" * bool(notes), file=sys.stderr)


def _literal(value: Any) -> str:
    """A value in TOML's syntax, which for strings, numbers and lists is the same as JSON's."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_escaped(key)} = {_literal(item)}" for key, item in value.items()) + "}"
    return _escaped(json.dumps(value, ensure_ascii=False))


def _escaped(text: str) -> str:
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in text)
