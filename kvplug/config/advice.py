"""Advice for error messages about unknown config keys."""

from collections.abc import Sequence

from kvplug.config.lmcache_keys import equivalent_of
from kvplug.config.schema import TOP_LEVEL_KEYS
from kvplug.core.errors import shown, suggestion

OTHER_NAMES = {
    **dict.fromkeys(["expire_seconds", "expire", "expiry", "ttl", "ttl_seconds", "max_age"], "max_age_seconds"),
    **dict.fromkeys(["pool_size", "cache_size", "max_size", "capacity"], "size"),
    **dict.fromkeys(["dir", "directory", "folder", "cache_dir"], "path"),
    **dict.fromkeys(["name", "model"], "model_name"),
    **dict.fromkeys(["address", "socket"], "server"),
    **dict.fromkeys(["chunk_size", "block_size"], "chunk_tokens"),
    "compression": "codec",
    **dict.fromkeys(["policy", "eviction_policy"], "eviction"),
}
"""Other names that people try for kvplug's keys, and that a check of the spelling would not find."""


def about_unknown_keys(keys: Sequence[object], valid: Sequence[str]) -> str:
    """The message for unknown keys.

    If some are LMCache's, it covers every key at once, since such a config has many.
    """
    equivalents = {key: equivalent_of(key) for key in keys if isinstance(key, str)}
    if not any(equivalents.values()):
        return f"unknown key {shown(keys[0])}; {_instead_of(str(keys[0]), valid)}"
    nearest = f"; the nearest is {ours!r}" if (ours := OTHER_NAMES.get(str(keys[0]))) in valid else ""
    lines = [f"unknown key {shown(keys[0])}{nearest}. This config has LMCache's keys. In kvplug:"]
    lines += [f"  {shown(key)}: {equivalents.get(str(key)) or _instead_of(str(key), valid)}" for key in keys]
    return "\n".join([*lines, "`kvplug config --from-lmcache FILE` translates a whole file."])


def _instead_of(key: str, valid: Sequence[str]) -> str:
    meant = OTHER_NAMES.get(key, key)
    if meant == "max_age_seconds" and "expire_seconds" in valid:
        meant = "expire_seconds"
    if meant in valid or meant not in TOP_LEVEL_KEYS:
        return suggestion(meant if meant in valid else key, valid)
    listed = f" (valid: {', '.join(sorted(valid))})" if valid else ""
    return f"set `{meant}` at the config's top level, which in TOML is above the first table{listed}"
