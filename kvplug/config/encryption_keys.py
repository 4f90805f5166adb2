"""Reads a tier's encryption keys from the variables that its table names. No message shows a key."""

import os
import re

from kvplug.config.choices import Choice
from kvplug.core.errors import ConfigError

_KEY = re.compile("[0-9a-fA-F]{64}")
_MAKE_ONE = "`openssl rand -hex 32` makes one"


def key_variables(tier: Choice) -> list[str]:
    """The names of the variables that hold the tier's keys. Empty if the tier is not encrypted."""
    if "encryption_key_env" not in tier.table:
        return []
    given = tier.table["encryption_key_env"]
    names = list(given) if isinstance(given, list | tuple) else [given]
    if not names or not all(isinstance(name, str) and re.fullmatch(r"[A-Za-z_][\w.-]{0,199}", name) for name in names):
        raise ConfigError(
            f"{tier}.encryption_key_env: give the name of the variable that holds the key, or a list of such names"
        )
    if any(map(_KEY.search, names)):
        raise ConfigError(f"{tier}.encryption_key_env: give the name of the variable that holds the key, not the key")
    return names


def refuse_encryption(tier: Choice) -> None:
    """For a tier that workers read and write themselves: raises ConfigError if its table asks for encryption."""
    if key_variables(tier):
        raise ConfigError(
            f"{tier}: tier {tier.name!r} cannot be encrypted, since workers move its bytes straight to and "
            "from the GPU; use a `disk` tier, or an encrypted volume"
        )


def read_keys(tier: Choice) -> dict[str, bytes]:
    """The keys, by the name of their variable. The first key is the one that encrypts."""
    keys = {}
    for name in key_variables(tier):
        if not (text := os.environ.get(name, "").strip()):
            raise ConfigError(f"{tier}.encryption_key_env: {name} is not set; it must hold a key, and {_MAKE_ONE}")
        if not _KEY.fullmatch(text):
            problem = "a character that is no hex digit" if len(text) == 64 else f"{len(text)} characters"
            raise ConfigError(
                f"{tier}.encryption_key_env: {name} must hold 64 hex digits, but has {problem}; {_MAKE_ONE}"
            )
        keys[name] = bytes.fromhex(text)
    return keys
