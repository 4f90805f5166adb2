"""kvplug's exceptions, and the wording that they share."""

import difflib
import operator
import re
import reprlib
from collections.abc import Iterable
from typing import Any


class KVPlugError(Exception):
    """The base of every error that kvplug raises."""


class ConfigError(KVPlugError, ValueError):
    """A setting is unknown, malformed or cannot be met."""

    def __init__(self, message: object = "") -> None:
        # The message often quotes the setting, which may be a URL with a password.
        super().__init__(re.sub(r"://[^\s'\"]*@", "://***@", str(message)))


class PluginError(ConfigError):
    """A plugin that the config names is missing or broken."""


class InputError(KVPlugError, ValueError):
    """An argument is wrong. The call changed nothing."""


class LayoutError(InputError):
    """KV memory cannot be described, or disagrees with what is registered."""


class ClosedError(KVPlugError):
    """The cache, model or hit is no longer open."""


class UnavailableError(KVPlugError):
    """The server or a tier cannot be reached. Lookups, stores and retrieves miss instead of raising this."""


class ProtocolError(KVPlugError):
    """A message is malformed, too large, or of another version."""


def suggestion(word: object, choices: Iterable[str]) -> str:
    """The end of an error message about an unknown word: the nearest valid choice, if any, and then all the choices."""
    valid = sorted(choices)
    if not valid:
        return "none is valid here"
    by_spelling = {choice.lower(): choice for choice in valid}
    # A choice that shares only a few letters would mislead.
    near = difflib.get_close_matches(str(word).lower()[:1000], by_spelling, n=1, cutoff=0.5)
    nearest = f"the nearest is {by_spelling[near[0]]!r}" if near else "none is near"
    return f"{nearest} (valid: {', '.join(valid)})"


def shown(value: object) -> str:
    """A wrong value for a message: its `repr`, cut short if it is long or deep."""
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxstring, shortener.maxother = 2, 200, 200
    return shortener.repr(value)


def as_int(value: Any) -> int | None:
    """The value as an int, or None if it is no integer. numpy's and torch's integers count, but a bool does not."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def checked_int(name: str, value: Any, minimum: int, error: type[InputError] = InputError) -> int:
    number = as_int(value)
    if number is not None and number >= 2**63:
        raise error(f"{name} must be an integer of at least {minimum}, and below 2**63")
    if number is None or number < minimum:
        raise error(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return number


def checked_seconds(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= 86400:
        raise InputError(f"{name} must be a number of seconds from 0 to 86400, not {value!r}")
    return float(value)


def checked_str(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {type(value).__name__}")
    return value
