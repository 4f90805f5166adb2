"""What a path in a config means."""

import logging
import os
import re
from pathlib import Path
from urllib.parse import unquote

from kvplug.core.errors import shown

log = logging.getLogger("kvplug")

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_LOCAL_URL = re.compile(r"file://(?:localhost)?(/.*)", re.IGNORECASE)


def resolve_path(raw: object, file: Path | None) -> Path:
    """Resolves a path against the folder of the config `file`. Raises ValueError if it is no local path."""
    if not isinstance(raw, str | os.PathLike) or raw == "":
        raise ValueError(f"{shown(raw)} is not a path")
    path = as_written(raw, file)
    if not isinstance(raw, str) or not _SCHEME.match(raw):
        return path
    if holds_data(path):
        log.warning("%s", kept_as_written(path))
        return path
    if local := _LOCAL_URL.fullmatch(raw):
        return Path(unquote(local[1]))
    raise ValueError(f"{raw!r} is not a local path; write it like '/data/kv' or 'file:///data/kv'")


def as_written(raw: str | os.PathLike[str], file: Path | None) -> Path:
    return (file.parent if file else Path.cwd()) / os.path.expanduser(raw)


def holds_data(path: Path) -> bool:
    """Whether a plugin has stored something there. The first release took every path as it was written."""
    try:
        # The disk tier has a ledger even while it is empty.
        if (chunks := path / "kvplug-chunks").is_dir():
            return any(chunks.glob("*/*.kv"))
        return path.is_file() or any(found.is_file() for found in path.rglob("*"))
    except (OSError, ValueError):
        return False


def kept_as_written(path: Path) -> str:
    return (
        f"{path} already holds chunks or other data under that literal name, so it stays in use. "
        "To use the path that was meant, move the data there or delete it"
    )
