"""The records by which commands find this user's servers.

Each server locks its record, so an unlocked record belongs to a dead server.
"""

import fcntl
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

import msgspec

from kvplug.config import Config
from kvplug.core.errors import ConfigError
from kvplug.core.keys import fingerprint
from kvplug.server.address import Address, user_folder

log = logging.getLogger("kvplug")

_SUFFIX = ".server"


class RunningServer(msgspec.Struct, frozen=True):
    path: bytes
    process: int
    is_private: bool
    config_file: bytes
    tiers: bytes
    """A fingerprint of the config's tiers, which may hold passwords."""

    @property
    def address(self) -> Address:
        return Address(Path(os.fsdecode(self.path)))

    @property
    def is_listening(self) -> bool:
        """False while the server finishes its writes before it exits."""
        return os.path.exists(self.address.for_clients)

    def is_started_from(self, config: Config) -> bool:
        if self.config_file and config.source:
            # Links are followed only now, since Kubernetes changes their targets when it updates a file.
            return os.path.realpath(os.fsdecode(self.config_file)) == os.path.realpath(config.source)
        return bool(config.tiers) and self.tiers == _fingerprint_of_tiers(config)

    def __str__(self) -> str:
        kind = "private server" if self.is_private else "server"
        source = f", from {os.fsdecode(self.config_file)}" if self.config_file else ""
        return f"{self.address} ({kind}, process {self.process}{source})"


class Record:
    """The record of the server in this process. A server that cannot write its record still serves."""

    def __init__(self, address: Address, config: Config, is_private: bool) -> None:
        source = os.fsencode(config.source or "")
        server = RunningServer(
            os.fsencode(address.path), os.getpid(), is_private, source, _fingerprint_of_tiers(config)
        )
        self._content = msgspec.msgpack.encode(server)
        self._written: tuple[Path, int] | None = None
        try:
            running_servers()  # removes what killed servers have left
            self._write()
        except (OSError, ConfigError) as error:
            log.warning("commands will find this server only by its address: %s", error)

    def restore(self) -> None:
        """Writes the record again if it was removed, as by a cleaner of temporary files."""
        if self._written and not os.path.exists(self._written[0]):
            with suppress(OSError, ConfigError):
                self._write()

    def close(self) -> None:
        if self._written:
            (path, descriptor), self._written = self._written, None
            with suppress(OSError):
                path.unlink()
            os.close(descriptor)

    def _write(self) -> None:
        """Writes the record under a temporary name, and renames it once it is locked and complete."""
        draft = user_folder() / secrets.token_hex(8)
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, self._content)
            path = draft.rename(draft.with_suffix(_SUFFIX))
        except OSError:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            raise
        self.close()
        self._written = path, descriptor


def running_servers() -> list[RunningServer]:
    """Lists this user's servers, one for each address, and removes the records of dead servers."""
    found = {}
    for path in user_folder().glob(f"*{_SUFFIX}"):
        with suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                server = msgspec.msgpack.decode(file.read(), type=RunningServer)
                found[server] = os.fstat(file.fileno()).st_mtime_ns
            else:
                path.unlink()
    # A server that is shutting down may have a successor already.
    latest = {server.path: server for server in sorted(found, key=found.__getitem__)}
    return sorted(latest.values(), key=lambda server: (server.is_private, server.path))


def _fingerprint_of_tiers(config: Config) -> bytes:
    return fingerprint(msgspec.to_builtins(config.tiers, enc_hook=str))
