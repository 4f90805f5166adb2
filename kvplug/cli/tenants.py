"""The options that select a tenant."""

import getpass
import re
import sys
from typing import Annotated

import typer

from kvplug.core.errors import InputError
from kvplug.core.keys import LABEL_BYTES, tenant_label

Salt = Annotated[
    str | None,
    typer.Option(
        "--tenant",
        metavar="SALT",
        help="Only the tenant with this salt. Give - to read it from standard input, where other users cannot see it.",
    ),
]
Label = Annotated[
    str | None, typer.Option("--tenant-label", metavar="LABEL", help="The same, by the label that `kvplug ls` shows.")
]
Unlabelled = Annotated[
    bool,
    typer.Option(
        "--unlabelled", help="Only chunks with no tenant's label: unsalted ones, SGLang's, and the first release's."
    ),
]


def chosen_tenant(salt: str | None, label: str | None, unlabelled: bool) -> str | None:
    """The selected tenant's label. An empty string selects the chunks without a label, and None all chunks."""
    if (salt is not None) + (label is not None) + unlabelled > 1:
        raise InputError("give only one of --tenant, --tenant-label and --unlabelled")
    if label is not None:
        if not re.fullmatch(f"[0-9a-fA-F]{{{2 * LABEL_BYTES}}}", label):
            raise InputError(f"--tenant-label takes the {2 * LABEL_BYTES} hex digits that `kvplug ls` shows")
        return label.lower()
    if salt is None:
        return "" if unlabelled else None
    if not (salt := _read_salt() if salt == "-" else salt):
        raise InputError("--tenant: the salt is empty")
    return tenant_label(salt)


def _read_salt() -> str:
    if sys.stdin.isatty():
        return getpass.getpass("Salt: ")
    try:
        salt = sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise InputError("--tenant: standard input is not UTF-8") from None
    if re.search("[\r\n\0]", salt):
        raise InputError("--tenant: standard input must be one line of UTF-8, with one salt")
    return salt
