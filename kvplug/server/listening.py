"""Locks an address for one server, listens on its sockets, and removes them afterwards."""

import fcntl
import grp
import os
import socket
import stat
import time
from contextlib import ExitStack, suppress
from typing import TypeAlias

from kvplug.core.errors import ConfigError
from kvplug.server.address import Address

_RETRY_SECONDS = 0.05
_Files: TypeAlias = dict[str, tuple[int, int] | None]
"""Maps the path of each file that this server has made to its device and inode."""


class AddressInUseError(ConfigError):
    """Another process serves there."""


class Listening:
    """A server's sockets and lock.

    Whoever can open the sockets can map the pool, so their permissions are the trust boundary.
    """

    def __init__(self, address: Address, group: str | int | None, seconds: float = 0) -> None:
        """Takes the address. If another server has it, waits up to `seconds`, since that server may be stopping."""
        self._address = address
        self._draining: int | None = None
        self._group = None if group is None else _group_id(group)
        self._folder_owners: set[int] = set()
        deadline = time.monotonic() + seconds
        while True:
            try:
                self._take()
                return
            except AddressInUseError:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_SECONDS)

    @property
    def is_reachable(self) -> bool:
        """False once a socket or the lock file has been removed, as by a cleaner of temporary files."""
        return bool(self._files) and all(_identity(path) == own for path, own in self._files.items())

    def take_again(self) -> None:
        """Makes both sockets again.

        If another server has taken the address meanwhile, this raises ConfigError and keeps the old sockets.
        """
        _remove_all_own(self._files)
        old = self._cleanup
        self._take()
        old.close()

    def hand_over(self) -> None:
        """Gives up the address, so that the next server may start.

        Existing connections stay open. Until `close`, the next server can tell with `predecessor_drains` that this one
        is still writing.
        """
        with suppress(OSError):
            self._draining = os.open(self._address.draining, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._draining, fcntl.LOCK_SH)
        self._give_up()

    def predecessor_drains(self) -> bool:
        """Whether an earlier server at this address is still finishing its writes."""
        try:
            with open(self._address.draining, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        self._give_up()
        if self._draining is not None:
            os.close(self._draining)
            if not self.predecessor_drains():
                _remove(self._address.draining)

    def _take(self) -> None:
        address, files = self._address, _Files()
        try:
            with ExitStack() as cleanup, ExitStack() as on_failure:
                on_failure.callback(_remove_all_own, files)
                self._make_folder()
                self._lock(cleanup)
                files[address.lock] = _identity(address.lock)
                probes = self._listen(str(address.path), cleanup, files)
                clients = self._listen(address.for_clients, cleanup, files)
                on_failure.pop_all()
                self.probes, self.clients, self._files, self._cleanup = probes, clients, files, cleanup.pop_all()
        except OSError as error:
            raise ConfigError(f"server: cannot listen on {address}: {error}") from None

    def _give_up(self) -> None:
        _remove_all_own(self._files)
        self._cleanup.close()

    def _make_folder(self) -> None:
        for folder in reversed(self._address.path.parents):
            if not folder.exists():
                folder.mkdir(0o700, exist_ok=True)
                self._share(str(folder), 0o750)
        # If the folder was removed and another user has made it again, that user could replace the sockets in it.
        owner = self._address.path.parent.lstat().st_uid
        self._folder_owners = self._folder_owners or {owner, os.geteuid(), 0}
        if owner not in self._folder_owners:
            raise ConfigError(f"server: {self._address.path.parent} now belongs to another user")

    def _lock(self, cleanup: ExitStack) -> None:
        """Locks the address.

        The kernel frees a lock however its holder ends, so a dead server's files block nothing.
        """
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
                # A server that was just leaving may have removed this file, and a lock on a removed file stops nobody.
                if os.fstat(descriptor).st_nlink:
                    cleanup.push(attempt.pop_all())
                    return

    def _listen(self, path: str, cleanup: ExitStack, files: _Files) -> socket.socket:
        _remove_dead_socket(path)
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        listener.bind(path)
        files[path] = _identity(path)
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


def _identity(path: str) -> tuple[int, int] | None:
    """Returns a file's device and inode. They identify the file, since no other gets its inode while it is open."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _remove_all_own(files: _Files) -> None:
    """Removes this server's files, the lock last. A path that now leads to another server's file is left alone."""
    while files:
        path, own = files.popitem()
        if own and _identity(path) == own:
            _remove(path)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
