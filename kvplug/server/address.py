"""Where a server is found."""

import os
from dataclasses import dataclass
from pathlib import Path

from kvplug.core.errors import ConfigError

_SCHEME = "ipc://"
_MOST_SOCKET_PATH_BYTES = 107


@dataclass(frozen=True)
class Address:
    path: Path
    """The ZeroMQ socket, for probes."""

    def __post_init__(self) -> None:
        if (excess := len(os.fsencode(self.for_clients)) - _MOST_SOCKET_PATH_BYTES) > 0:
            raise ConfigError(f"server: {self.path} is {excess} bytes too long for the path of a Unix socket")

    @classmethod
    def parse(cls, text: str, source: Path | None = None) -> "Address":
        """A relative path starts from the folder of the config file `source`."""
        path = text.removeprefix(_SCHEME)
        if not path or "://" in path or "\0" in path or path.startswith(("@", "*")):
            raise ConfigError(
                f"server: {text!r} is not an address like 'ipc:///run/kvplug/cache.sock'. "
                "The pool is shared memory, so the server is reached through a file on the same machine"
            )
        return cls((source.parent if source else Path.cwd()) / os.path.expanduser(path))

    def __str__(self) -> str:
        return f"{_SCHEME}{self.path}"

    @property
    def for_clients(self) -> str:
        """The socket that passes the pool and all calls, and tells each side at once when the other dies."""
        return f"{self.path}.fd"

    @property
    def lock(self) -> str:
        return f"{self.path}.lock"

    @property
    def draining(self) -> str:
        """Locked by servers that have given up the address and are still writing to their tiers."""
        return f"{self.path}.draining"
