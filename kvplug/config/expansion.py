"""Expands `${NAME}` in the values of a config file."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from kvplug.config.paths import as_written, holds_data, kept_as_written
from kvplug.config.tree import Source, Value
from kvplug.core.errors import ConfigError

REFERENCE = re.compile(r"(?P<escape>\$)?\$\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>[^${}]*))?\}")
_URL_WITH_PASSWORD = re.compile(r"([\w+.-]+://(?:\$\{[^{}]*\}|\$(?!\{)|[^:/$])*:)(.*)(@[^@]*)", re.DOTALL)


def expand(place: str, raw: object, file: Path, warnings: list[str]) -> Value:
    """Expands one value. The first release expanded nothing, so a value that worked then is kept, or gets a warning."""
    if not isinstance(raw, str):
        return Value(raw, Source.FILE)
    where = f"{file}: {place}"
    if place.endswith(".path") and (bare := re.search(r"\$(\w+)", raw)) and bare[1] in os.environ:
        warnings.append(f"{where}: {bare[0]} is taken as it is written; for the variable, write ${{{bare[1]}}}")
    if not REFERENCE.search(raw):
        return Value(raw, Source.FILE)
    if holds_data(literal := as_written(raw, file)):
        warnings.append(f"{where}: {kept_as_written(literal)}")
        return Value(raw, Source.FILE)
    names: list[str] = []

    def value_of(reference: re.Match[str]) -> str:
        if reference["escape"]:
            return reference[0][1:]
        names.append(name := reference["name"])
        if reference["default"] is not None:
            return os.environ.get(name) or reference["default"]
        # An empty value would turn "${CACHE_DIR}/kv" into a folder in the root.
        if not os.environ.get(name):
            raise ConfigError(
                f"{where}: the environment variable {name} is {'empty' if name in os.environ else 'not set'}. Set it, "
                f"give a default as in ${{{name}:-default}}, or write $${{{name}}} for the text itself"
            )
        return os.environ[name]

    if url := _URL_WITH_PASSWORD.fullmatch(raw):
        start, password, end = url.groups()
        if (whole := REFERENCE.fullmatch(password)) and not whole["escape"]:
            password = quote(value_of(whole), safe="", errors="surrogateescape")
        elif REFERENCE.search(password):
            warnings.append(
                f"{where}: the password is taken as it is written, since ${{...}} is only a part of it. "
                "Make the whole password one variable, or write its $ as %24"
            )
        text = REFERENCE.sub(value_of, start) + password + REFERENCE.sub(value_of, end)
    else:
        text = REFERENCE.sub(value_of, raw)
    if place == "revision":
        warnings.append(
            f"{where}: it is expanded, so chunks that the first release stored under the literal text no longer hit. "
            "Set KVPLUG_REVISION in its place to end this warning"
        )
    return Value(text, Source.FILE, tuple(dict.fromkeys(names)))
