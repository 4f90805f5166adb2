"""Takes an address for one server, and gives it back."""

import fcntl
import grp
import os
import socket
import stat
from contextlib import ExitStack, suppress

from kvplug.core.errors import ConfigError
from kvplug.server.address import Address


class AddressInUseError(ConfigError):
    """Another process serves there."""


class Listening:
    """Whoever can open the sockets can map the pool, so their permissions are the trust boundary."""

    def __init__(self, address: Address, group: str | int | None) -> None:
        self._address = address
        self._draining: int | None = None
        self._group = None if group is None else _group_id(group)
        try:
            with ExitStack() as cleanup:
                self._make_folder()
                self._lock(cleanup)
                self.probes = self._listen(str(address.path), cleanup)
                self.clients = self._listen(address.for_clients, cleanup)
                self._cleanup = cleanup.pop_all()
        except OSError as error:
            raise ConfigError(f"server: cannot listen on {address}: {error}") from None

    def hand_over(self) -> None:
        """Connections that were made stay open, and the next server may start. Until `close`, it knows of this one."""
        with suppress(OSError):
            self._draining = os.open(self._address.draining, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._draining, fcntl.LOCK_SH)
        self._cleanup.close()

    def predecessor_drains(self) -> bool:
        try:
            with open(self._address.draining, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        self._cleanup.close()
        if self._draining is not None:
            os.close(self._draining)
            if not self.predecessor_drains():
                _remove(self._address.draining)

    def _make_folder(self) -> None:
        for folder in reversed(self._address.path.parents):
            if not folder.exists():
                folder.mkdir(0o700, exist_ok=True)
                self._share(str(folder), 0o750)

    def _lock(self, cleanup: ExitStack) -> None:
        """The kernel frees the lock however its holder ends, so it tells a live server from a dead one's files."""
        while True:
            with ExitStack() as attempt:
                descriptor = os.open(self._address.lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                attempt.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise AddressInUseError(f"another kvplug server is already running at {self._address}") from None
                if os.fstat(descriptor).st_size:
                    raise ConfigError(f"server: {self._address.lock} exists and is not kvplug's")
                # A server that was just leaving may have removed this file, and a lock on that excludes nobody.
                if os.fstat(descriptor).st_nlink:
                    cleanup.push(attempt.pop_all())
                    cleanup.callback(_remove, self._address.lock)
                    return

    def _listen(self, path: str, cleanup: ExitStack) -> socket.socket:
        _remove_dead_socket(path)
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        listener.bind(path)
        cleanup.callback(_remove, path)
        # Nobody can connect before `listen`.
        os.chmod(path, 0o600)
        self._share(path, 0o660)
        listener.listen(1024)
        return listener

    def _share(self, path: str, mode: int) -> None:
        if self._group is not None:
            os.chown(path, -1, self._group)
            os.chmod(path, mode)


def _group_id(group: str | int) -> int:
    if isinstance(group, int) or group.isdecimal():
        return int(group)
    try:
        return grp.getgrnam(group).gr_gid
    except KeyError:
        raise ConfigError(f"server_group: this machine has no group {group!r}") from None


def _remove_dead_socket(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise ConfigError(f"server: {path} exists and is not a socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            return _remove(path)
    raise AddressInUseError(f"another program is already listening on {path}")


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
