"""kvplug's exceptions, and the wording that they share."""

import difflib
import operator
from collections.abc import Iterable
from typing import Any


class KVPlugError(Exception):
    """The base of every error that kvplug raises."""


class ConfigError(KVPlugError, ValueError):
    """A setting is unknown, malformed or cannot be met."""


class PluginError(ConfigError):
    """A plugin that the config names is missing or broken."""


class InputError(KVPlugError, ValueError):
    """An argument is wrong. The call changed nothing."""


class LayoutError(InputError):
    """KV memory cannot be described, or disagrees with what is registered."""


class ClosedError(KVPlugError):
    """The cache, model or hit is no longer open."""


def suggestion(word: object, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest valid choice, then all of them."""
    valid = sorted(choices)
    if not valid:
        return "none is valid here"
    (nearest,) = difflib.get_close_matches(str(word).lower(), valid, n=1, cutoff=0)
    return f"the nearest is {nearest!r} (valid: {', '.join(valid)})"


def checked_int(name: str, value: Any, least: int, error: type[InputError] = InputError) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not least <= number < 2**63:
        raise error(f"{name} must be an integer of at least {least}, not {value!r}")
    return number


def checked_str(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {type(value).__name__}")
    return value
