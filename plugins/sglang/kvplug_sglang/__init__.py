"""Prefix reuse for SGLang: the HiCache storage backend `KVPlugStorage`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvplug_sglang.storage import KVPlugStorage

__all__ = ["KVPlugStorage", "register"]


def register() -> None:
    """SGLang calls this in each of its processes, even without kvplug's flags, so it imports as little as possible."""
    from kvplug_sglang.launch import add_hooks

    add_hooks()


def __getattr__(name: str) -> Any:
    # Imported late, so that kvplug's command line needs no SGLang.
    if name == "KVPlugStorage":
        from kvplug_sglang.storage import KVPlugStorage

        return KVPlugStorage
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
