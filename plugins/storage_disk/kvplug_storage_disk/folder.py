"""The names and places of the tier's files. The tier touches no other files."""

import os
import re
import secrets
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import kvplug

SHARDS = 16
BLOCK_BYTES = 4096

_NAMESPACE_BYTES, _DIGEST_BYTES, _LABEL_BYTES = 24, 32, 16
_LABELLED_BYTES = _NAMESPACE_BYTES + _DIGEST_BYTES + _LABEL_BYTES
_NAMES_BETWEEN_PAUSES, _PAUSE_SECONDS = 128, 50e-6
_NAME = re.compile(r"((?:[0-9a-f]{2})+)\.(?:kv|[0-9a-f]{16}\.(partial))")


class File(NamedTuple):
    used_at: int
    path: str
    room: int
    key: bytes | None
    """None for a partial file, which is still being written."""
    tenant: str


def room_for(size: int) -> int:
    return size + -size % BLOCK_BYTES


def shard_of(key: bytes) -> int:
    """A key's subfolder. It depends on the digest's last byte, so that one tenant's files fill all shards evenly."""
    return key[-1 - _LABEL_BYTES if len(key) == _LABELLED_BYTES else -1] % SHARDS


def _name_of(key: bytes) -> str:
    """The label goes before the digest: the first release sees only files whose names end in their shard's digit."""
    if len(key) == _LABELLED_BYTES:
        key = key[:_NAMESPACE_BYTES] + key[-_LABEL_BYTES:] + key[_NAMESPACE_BYTES:-_LABEL_BYTES]
    return key.hex()


def _key_of(name: str) -> bytes:
    key = bytes.fromhex(name)
    if len(key) == _LABELLED_BYTES:
        return key[:_NAMESPACE_BYTES] + key[-_DIGEST_BYTES:] + key[_NAMESPACE_BYTES:-_DIGEST_BYTES]
    return key


def stat_of(path: str) -> os.stat_result | None:
    """None unless the path is a regular file."""
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found if stat.S_ISREG(found.st_mode) else None


class Folder:
    def __init__(self, path: Path) -> None:
        self.root = path / "kvplug-chunks"
        self.ledger = f"{self.root}/ledger"
        self.shards = [f"{self.root}/{shard:x}" for shard in range(SHARDS)]

    def create(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        # Anyone who can write here could plant KV for a model to read.
        if (found := self.root.stat()).st_mode & 0o002:
            raise PermissionError(f"others can write to {self.root}; remove it")
        if found.st_uid != os.geteuid() and found.st_uid != self._owner_of_new_files():
            raise PermissionError(
                f"{self.root} belongs to another user (uid {found.st_uid}); run as that user, or choose another path"
            )
        if found.st_mode & 0o020:  # as Kubernetes leaves a volume that has an fsGroup
            self.root.chmod(0o700)
        for shard in self.shards:
            os.makedirs(shard, 0o700, exist_ok=True)

    def chunk(self, key: bytes) -> str:
        return f"{self.shards[shard_of(key)]}/{_name_of(key)}.kv"

    def new_partial(self, key: bytes) -> str:
        return f"{self.shards[shard_of(key)]}/{_name_of(key)}.{secrets.token_hex(8)}.partial"

    def keys(self, shard: int, *, pauses: bool = False) -> Iterator[bytes]:
        return (key for _, key, is_partial in self.names(shard, pauses=pauses) if not is_partial)

    def files(self, shard: int) -> Iterator[File]:
        for path, key, is_partial in self.names(shard):
            if found := stat_of(path):
                room, tenant = room_for(found.st_size), kvplug.tenant_of(key)
                yield File(found.st_mtime_ns, path, room, None if is_partial else key, tenant)

    def files_of(self, keys: Iterable[bytes]) -> list[File]:
        """The files of those keys that still have one."""
        return [
            File(found.st_mtime_ns, path, room_for(found.st_size), key, kvplug.tenant_of(key))
            for key in keys
            if (found := stat_of(path := self.chunk(key)))
        ]

    def sync(self, shard: int) -> None:
        """Syncs a shard's folder, so that a power cut cannot bring a deleted file back."""
        try:
            descriptor = os.open(self.shards[shard], os.O_DIRECTORY)
        except FileNotFoundError:
            return
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def has_more_files_than(self, count: int) -> bool:
        names = (name for shard in range(SHARDS) for name in self.names(shard))
        return any(islice(names, count, None))

    def names(self, shard: int, *, containing: str = "", pauses: bool = False) -> Iterator[tuple[str, bytes, bool]]:
        """Each file's path and key, and whether it is partial. Reads the folder only as far as the caller goes.

        With `pauses`, it releases the GIL regularly. Otherwise lookups would wait milliseconds each time that they need
        it.
        """
        try:
            entries = os.scandir(self.shards[shard])
        except FileNotFoundError:
            return
        with entries:
            for count, entry in enumerate(entries, 1):
                if pauses and count % _NAMES_BETWEEN_PAUSES == 0:
                    time.sleep(_PAUSE_SECONDS)
                if containing not in entry.name:
                    continue
                if (match := _NAME.fullmatch(entry.name)) and shard_of(key := _key_of(match[1])) == shard:
                    yield entry.path, key, bool(match[2])

    def _owner_of_new_files(self) -> int | None:
        """The uid that owns files this process creates. A file server may map users, as NFS does with root_squash."""
        try:
            with tempfile.TemporaryFile(dir=self.root) as file:
                return os.fstat(file.fileno()).st_uid
        except OSError:
            return None
