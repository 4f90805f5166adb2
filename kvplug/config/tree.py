"""Settings while their sources are merged: dicts and lists whose every value knows where it came from."""

from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from kvplug.config.schema import POOL_TIER


class Source(IntEnum):
    """In the order of precedence: the higher one wins."""

    FILE = 1
    ENVIRONMENT = 2
    INLINE = 3


class Value(NamedTuple):
    value: Any
    source: Source
    variables: tuple[str, ...] = ()
    """The variable that set it, or those that were expanded in it."""


def to_tree(settings: object, make: Callable[[str, Any], Value], place: str = "") -> Any:
    """`make` gets each value's place, such as `tiers[0].size`, and the value."""
    if isinstance(settings, Mapping):
        return {key: to_tree(item, make, f"{place}.{key}".lstrip(".")) for key, item in settings.items()}
    if isinstance(settings, list | tuple):
        return [to_tree(item, make, f"{place}[{position}]") for position, item in enumerate(settings)]
    return make(place, settings)


def from_tree(tree: Any) -> Any:
    if isinstance(tree, Value):
        return tree.value
    if isinstance(tree, dict):
        return {key: from_tree(item) for key, item in tree.items()}
    return [from_tree(item) for item in tree]


def values_in(tree: Any, place: str = "") -> Iterator[tuple[str, Value]]:
    if isinstance(tree, Value):
        yield place, tree
    elif isinstance(tree, dict):
        for key, item in tree.items():
            yield from values_in(item, f"{place}.{key}".lstrip("."))
    elif isinstance(tree, list):
        for position, item in enumerate(tree):
            yield from values_in(item, f"{place}[{position}]")


def is_within(place: str, outer: str) -> bool:
    return place == outer or place.startswith((f"{outer}.", f"{outer}["))


def type_of(entry: Any) -> str | None:
    """The plugin that an entry of `tiers` or `plugins` names."""
    name = entry.get("type") if isinstance(entry, dict) else entry
    return name.value if isinstance(name, Value) and isinstance(name.value, str) else None


def table_at(parent: Any, key: str | int) -> dict[str, Any]:
    """Makes a table of an entry that is only a plugin's name, so that it can take options."""
    if not isinstance(parent[key], dict):
        parent[key] = {"type": parent[key]}
    table: dict[str, Any] = parent[key]
    return table


def pool_table(tiers: list[Any], cause: Value) -> dict[str, Any]:
    """The pool's table in `tiers`. If there is none, one is inserted at the front, with the same source as `cause`."""
    if POOL_TIER not in map(type_of, tiers):
        tiers.insert(0, cause._replace(value=POOL_TIER))
    return table_at(tiers, [type_of(entry) for entry in tiers].index(POOL_TIER))
