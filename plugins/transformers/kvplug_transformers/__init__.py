"""Prefix reuse for Hugging Face transformers' `generate`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvplug_transformers.generator import CachedGenerator

__all__ = ["CachedGenerator"]


def __getattr__(name: str) -> Any:
    # Imported late, so that the entry point loads where torch and transformers are not installed.
    if name == "CachedGenerator":
        from kvplug_transformers.generator import CachedGenerator

        return CachedGenerator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
