"""Reads and checks a file of prompts. No error repeats a value from the file, since it may be a salt."""

import json
import re
import sys
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from kvplug.core.errors import InputError

_MAX_ERRORS_SHOWN = 10
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LOOKS_LIKE_JSON = re.compile(r"\s*(\[\s*)?\{")
_LINE_END = re.compile(r"\r\n|\r|\n")


class Format(str, Enum):
    AUTO = "auto"
    JSONL = "jsonl"
    TEXT = "text"


@dataclass(frozen=True)
class Prompt:
    line: int
    fields: dict[str, Any] = field(repr=False)
    """The request's body: `prompt` or `messages`, and whatever else the line has."""


def read_prompts(path: Path, file_format: Format) -> list[Prompt]:
    """The path `-` is standard input. Raises InputError with the lines that are wrong."""
    name = "standard input" if str(path) == "-" else str(path)
    lines = {number: text for number, text in enumerate(_LINE_END.split(_read(path, name)), 1) if text.strip()}
    if not lines:
        raise InputError(f"{name} has no prompts")
    advice = ""
    if file_format is Format.AUTO and path.suffix.lower() not in _JSON_SUFFIXES:
        # One line of JSON is enough. Otherwise a title above JSON Lines would make the file text, and send salts as
        # prompts.
        file_format = Format.JSONL if any(map(_LOOKS_LIKE_JSON.match, lines.values())) else Format.TEXT
        advice = "\nIt was read as JSON Lines. If each line is a prompt as it stands, add --format text."
    if file_format is Format.TEXT:
        return [Prompt(number, {"prompt": text}) for number, text in lines.items()]

    prompts, errors = [], []
    for number, text in lines.items():
        try:
            prompts.append(Prompt(number, _parse(text)))
        except InputError as error:
            errors.append(f"\n  line {number}: {error}")
    if errors:
        more = f"\n  and {len(errors) - _MAX_ERRORS_SHOWN:,} more" if len(errors) > _MAX_ERRORS_SHOWN else ""
        raise InputError(f"{name} has errors, so nothing was sent:{''.join(errors[:_MAX_ERRORS_SHOWN])}{more}{advice}")
    return prompts


def _read(path: Path, name: str) -> str:
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{name}: line {line} is not UTF-8; save the file as UTF-8") from None


def _parse(text: str) -> dict[str, Any]:
    try:
        # Files that were joined with `cat` have a byte-order mark in the middle.
        fields = json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise InputError(f"not JSON at column {error.colno} ({error.msg}); put one whole object on each line") from None
    except (ValueError, RecursionError):
        raise InputError("a number is too long, or the nesting too deep") from None
    if not isinstance(fields, dict):
        raise InputError('each line must be one JSON object, such as {"prompt": "..."}')
    # The engine would ignore a misspelt or misplaced salt, and cache the prompt for the wrong tenant.
    if "custom_id" in fields and isinstance(fields.get("body"), dict):  # OpenAI's batch format
        if any("salt" in name.lower() for name in fields):
            raise InputError("in a batch request, `cache_salt` must be inside `body`")
        fields = fields["body"]
    fields = {name: value for name, value in fields.items() if value is not None}
    if any("salt" in name.lower() and name != "cache_salt" for name in fields):
        raise InputError("the salt's field must be named `cache_salt`")
    _check(fields)
    return fields


def _check(fields: dict[str, Any]) -> None:
    if ("prompt" in fields) == ("messages" in fields):
        raise InputError("it must have either `prompt` or `messages`")
    if "prompt" in fields and not (_is_text(fields["prompt"]) or _is_token_ids(fields["prompt"])):
        raise InputError("`prompt` must be text or a list of token ids, and not empty")
    if "messages" in fields and not _is_messages(fields["messages"]):
        raise InputError("`messages` must be a list of objects that each have a `role`, and not empty")
    for name in "cache_salt", "model":
        if name in fields and not _is_text(fields[name]):
            raise InputError(f"`{name}` must be text, and not empty")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int and token >= 0 for token in value)


def _is_messages(value: object) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(message, dict) and _is_text(message.get("role")) for message in value)
