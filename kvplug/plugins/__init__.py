"""Finds the plugins that a config names, and imports only those."""

from kvplug.plugins.manager import Kind, Plugins, Side

__all__ = ["Kind", "Plugins", "Side"]
