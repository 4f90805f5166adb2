"""Sets keys from the environment variables that begin with KVPLUG_."""

import difflib
import os
import re
from collections import Counter
from typing import Any

import msgspec

from kvplug.config import limits
from kvplug.config.advice import OTHER_NAMES
from kvplug.config.files import parse_json
from kvplug.config.lmcache_keys import equivalent_of
from kvplug.config.schema import POOL_TIER, TOP_LEVEL_KEYS, Settings
from kvplug.config.tree import Source, Value, pool_table, table_at, to_tree, type_of, values_in
from kvplug.core.errors import ConfigError

PREFIX = "KVPLUG_"
LISTS = ("tiers", "plugins")
_DEFAULTS = msgspec.structs.asdict(Settings())
TABLES = {key: value.__struct_fields__ for key, value in _DEFAULTS.items() if isinstance(value, msgspec.Struct)}
_NESTED_KEYS = {f"{table}_{key}": (table, key) for table, keys in TABLES.items() for key in keys}

_ANY_SPELLING = re.compile(r"KV_?PLUG_+(.+)", re.IGNORECASE)
# What Kubernetes gives every pod for a Service whose name begins with kvplug.
_SERVICE_LINK = re.compile(r".*_(?:SERVICE_HOST=|SERVICE_PORT[_=]|PORT_\d+_(?:TCP|UDP|SCTP)|PORT=(?:tcp|udp|sctp)://)")


def apply_environment(tree: dict[str, Any], warnings: list[str]) -> None:
    """Sets keys in `tree`.

    A variable that names no key is no error, since builds, Kubernetes and users share the prefix.
    """
    expanded = {name for _, value in values_in(tree) for name in value.variables}
    variables = [
        (re.sub("_+", "_", match[1]).lower(), name, text)
        for name, text in os.environ.items()
        if (match := _ANY_SPELLING.fullmatch(name)) and text.strip() and not _SERVICE_LINK.match(f"{name}={text}")
    ]
    for key, name, text in sorted(variables, key=lambda variable: _order(variable[0])):
        if name == f"{PREFIX}CONFIG":
            continue
        found = _find(tree, key, name) if name.startswith(PREFIX) and name.isupper() else None
        if found is None:
            if name not in expanded and (advice := _advice(tree, key)):
                warnings.append(f"the environment variable {name} sets nothing; {advice}")
            continue
        table, option = found
        if any(value.source is Source.INLINE for _, value in values_in(table.get(option))):
            warnings.append(f"the environment variable {name} is not used, since `{option}` is also given inline")
        else:
            table[option] = _parse(name, text, key)


def _order(key: str) -> tuple[int, int, str]:
    """The order in which variables apply. A whole list comes before its entries.

    Entries that are named by number come before those named by type, which may insert the pool and shift the numbers.
    """
    if key in TOP_LEVEL_KEYS:
        return 0, 0, key
    numbered = re.match(r"[a-z]+_([0-9]{1,4})_", key)
    return (1, int(numbered[1]), key) if numbered else (2, 0, key)


def _find(tree: dict[str, Any], key: str, name: str) -> tuple[dict[str, Any], str] | None:
    """The table and the key in it that a variable sets.

    None also if that table or list has the wrong type, which a later check reports.
    """
    if key in TOP_LEVEL_KEYS:
        return tree, key
    if key in _NESTED_KEYS:
        outer, option = _NESTED_KEYS[key]
        return (table, option) if isinstance(table := tree.setdefault(outer, {}), dict) else None
    outer, _, rest = key.partition("_")
    if outer == "eviction" and key not in OTHER_NAMES:
        tree.setdefault(outer, Value(_DEFAULTS[outer], Source.ENVIRONMENT, (name,)))
        return table_at(tree, outer), rest
    if outer not in LISTS or not isinstance(entries := tree.get(outer, []), list):
        return None
    for label, position in _labels(entries):
        if rest.startswith(f"{label}_"):
            return table_at(entries, position), rest.removeprefix(f"{label}_")
    if rest.startswith(f"{len(entries)}_") and f"{PREFIX}{outer.upper()}_{len(entries)}_TYPE" in _set_names():
        tree.setdefault(outer, entries).append({})
        return entries[-1], rest.partition("_")[2]
    if key.startswith(f"tiers_{POOL_TIER}_"):
        cause = Value(None, Source.ENVIRONMENT, (name,))
        return pool_table(tree.setdefault(outer, entries), cause), rest.partition("_")[2]
    return None


def _set_names() -> set[str]:
    return {re.sub("_+", "_", name) for name, text in os.environ.items() if text.strip()}


def _labels(entries: list[Any]) -> list[tuple[str, int]]:
    """The labels by which a variable can name each entry: its number, and its type, as in `disk` and then `disk_2`.

    The longest label comes first, since a shorter one may be its beginning.
    """
    labels, seen = [], Counter[str]()
    for position, entry in enumerate(entries):
        labels.append((str(position), position))
        if kind := re.sub(r"[\W_]+", "_", type_of(entry) or "").lower():
            seen[kind] += 1
            labels.append((kind if seen[kind] == 1 else f"{kind}_{seen[kind]}", position))
    return sorted(labels, key=lambda label: -len(label[0]))


def _parse(name: str, text: str, key: str) -> Any:
    parsed: object = text.strip()
    is_whole_table = key in (*LISTS, *TABLES, "eviction")
    is_plugin_option = key not in TOP_LEVEL_KEYS
    try:
        if (is_whole_table or is_plugin_option) and text.lstrip().startswith(("[", "{")):
            try:
                parsed = parse_json(text)
            except ValueError as error:
                if is_whole_table:  # an option may be text such as [::1]:50051
                    raise ValueError(f"it is not valid JSON: {error}") from None
        elif key in LISTS:
            parsed = [entry.strip() for entry in text.split(",")]
        limits.check_limits(parsed)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name}: {limits.TOO_DEEP if isinstance(error, RecursionError) else error}") from None
    return to_tree(parsed, lambda _, value: Value(value, Source.ENVIRONMENT, (name,)))


def _advice(tree: dict[str, Any], key: str) -> str | None:
    """Advice about a variable that sets nothing. None if its name is not close to any of kvplug's."""
    first, _, rest = key.partition("_")
    label, _, option = rest.partition("_")
    candidates = ["config", *TOP_LEVEL_KEYS, *_NESTED_KEYS]
    for outer in LISTS:
        entries = tree[outer] if isinstance(tree.get(outer), list) else []
        labels = [label for label, _ in _labels(entries)] + [POOL_TIER] * (outer == "tiers")
        if first in labels and rest:
            return f"did you mean {PREFIX}{outer.upper()}_{key.upper()}?"
        if option and difflib.get_close_matches(first, [outer], cutoff=0.75):
            if near := difflib.get_close_matches(label, labels, n=1):
                return f"did you mean {PREFIX}{f'{outer}_{near[0]}_{option}'.upper()}?"
            return f"`{outer}` has no entry {label!r}. Add it in the config, or list it in {PREFIX}{outer.upper()}"
    meant = "config" if key in ("config_file", "config_path") else OTHER_NAMES.get(key, key)
    if meant not in candidates and (equivalent := equivalent_of(key)):
        return f"{key} is LMCache's key. In kvplug: {equivalent}"
    near = difflib.get_close_matches(meant, candidates, n=1, cutoff=0.75)
    return f"did you mean {PREFIX}{near[0].upper()}?" if near else None
