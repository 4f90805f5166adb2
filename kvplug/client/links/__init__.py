"""How a cache reaches its service: in this process, or through a server."""

from kvplug.client.links.base import Backend, Link

__all__ = ["Backend", "Link"]
