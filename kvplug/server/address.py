"""Where a server is found."""

import os
import socket
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvplug.core.errors import ConfigError
from kvplug.core.keys import fingerprint

_SCHEME = "ipc://"
_MOST_SOCKET_PATH_BYTES = 107
_MOST_FOLDER_BYTES = 64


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

    def place(self) -> str:
        """Equal for all who would reach the same server here, whether or not it runs or its folder exists yet.

        A path alone does not tell hosts apart, or containers with a volume each. The kernel and the mount do.
        """
        path, machine, mounted = Path(os.path.realpath(self.path)), socket.gethostname(), None
        mount = next(folder for folder in (*path.parents, Path("/")) if os.path.ismount(folder) or not folder.name)
        with suppress(OSError):
            machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        with suppress(OSError):
            mounted = (found := mount.stat()).st_dev, found.st_ino
        return fingerprint([machine, mounted, str(path.relative_to(mount))]).hex()[:16]


def user_folder() -> Path:
    """Has the default address, the private servers' sockets, and a record of each server that this user runs."""
    try:
        folder = Path(tempfile.gettempdir(), f"kvplug-{os.getuid()}")
        if len(os.fsencode(folder)) > _MOST_FOLDER_BYTES:  # too long for a socket's path
            folder = Path("/tmp", folder.name)
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise ConfigError(f"cannot make a folder for the server's socket: {error}") from None
    if found.st_uid != os.getuid() or found.st_mode & 0o077 or not stat.S_ISDIR(found.st_mode):
        raise ConfigError(f"{folder} is not private to this user; remove it, or set TMPDIR")
    return folder


def default_address() -> Address:
    return Address(user_folder() / "cache.sock")
