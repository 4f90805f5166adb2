"""A server's address, and the files that belong to it."""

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
_MAX_SOCKET_PATH_BYTES = 107
_MAX_FOLDER_BYTES = 64


@dataclass(frozen=True)
class Address:
    path: Path
    """The path of the ZeroMQ socket that answers probes. The server's other files are named after it."""

    def __post_init__(self) -> None:
        if (excess := len(os.fsencode(self.for_clients)) - _MAX_SOCKET_PATH_BYTES) > 0:
            raise ConfigError(f"server: {self.path} is {excess} bytes too long for the path of a Unix socket")

    @classmethod
    def parse(cls, text: str, source: Path | None = None) -> "Address":
        """Parses an address. A relative path starts from the folder of the config file `source`."""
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
        """The socket for clients.

        It carries the pool's descriptors and all calls, and shows at once when a side dies.
        """
        return f"{self.path}.fd"

    @property
    def lock(self) -> str:
        return f"{self.path}.lock"

    @property
    def draining(self) -> str:
        """A file that a server locks while it finishes its writes, after it has given up the address."""
        return f"{self.path}.draining"

    def place(self) -> str:
        """Returns an id that is equal in all processes that would reach the same server at this address.

        The server and its folder need not exist yet. A path alone does not tell apart two hosts, or two containers with
        a volume each, so the id also includes the kernel's boot id and the mount.
        """
        path, machine, mounted = Path(os.path.realpath(self.path)), socket.gethostname(), None
        mount = next(folder for folder in (*path.parents, Path("/")) if os.path.ismount(folder) or not folder.name)
        with suppress(OSError):
            machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        with suppress(OSError):
            mounted = (found := mount.stat()).st_dev, found.st_ino
        return fingerprint([machine, mounted, str(path.relative_to(mount))]).hex()[:16]


def user_folder() -> Path:
    """Returns this user's private folder, for the default address, private servers' sockets and servers' records."""
    try:
        folder = Path(tempfile.gettempdir(), f"kvplug-{os.getuid()}")
        if len(os.fsencode(folder)) > _MAX_FOLDER_BYTES:  # too long for a socket's path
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
