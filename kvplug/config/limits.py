"""How large a config may be. No real config comes near these limits; docs/config.md states them."""

from collections.abc import Mapping

MAX_BYTES = 1024**2
MAX_VALUES = 10_000
MAX_LEVELS = 32
MAX_VALUE_CHARACTERS = 65_536

TOO_MANY = f"it has more than {MAX_VALUES:,} keys and values, with each YAML alias counted in full"
TOO_DEEP = f"it is nested more than {MAX_LEVELS} levels deep"
TOO_LONG = f"it has a value of more than {MAX_VALUE_CHARACTERS:,} characters"


def check_limits(settings: object) -> None:
    """Raises ValueError, and stops at the limit even if `settings` contains itself."""
    waiting, values, characters = [(settings, 0)], 1, 0
    while waiting:
        value, level = waiting.pop()
        if isinstance(value, Mapping | list | tuple):
            values += len(value) * (2 if isinstance(value, Mapping) else 1)
            if level >= MAX_LEVELS or values > MAX_VALUES:
                raise ValueError(TOO_DEEP if level >= MAX_LEVELS else TOO_MANY)
            items = [*value, *value.values()] if isinstance(value, Mapping) else value
            waiting += [(item, level + 1) for item in items]
        elif isinstance(value, str | bytes):
            characters += len(value)
            if len(value) > MAX_VALUE_CHARACTERS:
                raise ValueError(TOO_LONG)
            if characters > MAX_BYTES:
                raise ValueError(f"its values have more than {MAX_BYTES:,} characters in all")
        elif isinstance(value, int) and abs(value) >= 10**100:
            raise ValueError("it has a number of more than 100 digits")
