"""The backing-tier contract, over a folder."""

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import msgspec

import kvplug
from kvplug_storage_disk import transfer
from kvplug_storage_disk.folder import SHARDS, Folder, stat_of
from kvplug_storage_disk.free_space import FreeSpace
from kvplug_storage_disk.keeper import Keeper
from kvplug_storage_disk.space import Space
from kvplug_storage_disk.stagger import Stagger
from kvplug_storage_disk.uses import Uses

_MIN_BYTES = 128 * 1024
_MIN_DIRECT_BYTES = 256 * 1024
# Smaller calls are not staggered, since their checksum takes too little time to matter.
_MIN_STAGGERED_BYTES = 4 * 1024**2
_SHOWN_TENANTS = 10
_FULL = (errno.ENOSPC, errno.EDQUOT)


class Options(msgspec.Struct, frozen=True):
    path: Path
    size: kvplug.Size
    direct: bool | None = None
    """Whether to bypass the page cache. By default, for files large enough to gain from it."""
    min_free: kvplug.Size | None = None
    """The room to leave free on the file system. By default 5% of it, and at most 5 GiB."""


class DiskTier(kvplug.BackingTier):
    _damage: tuple[int, ...] = (errno.EIO, errno.EACCES, errno.EBADMSG)

    def __init__(self, options: Options, *, tends: bool = True) -> None:
        """With `tends`, a background thread rescans the folder regularly.

        Without, it scans only when its writes need room.
        """
        if options.size < _MIN_BYTES:
            size = kvplug.format_size(options.size)
            raise kvplug.ConfigError(f"a size of {size} holds nothing; give a unit, as in '200GiB'")
        self._options, self._folder = options, Folder(options.path)
        try:
            self._folder.create()
        except OSError as error:
            if error.errno not in (errno.EROFS, *_FULL):
                raise kvplug.ConfigError(f"cannot keep chunks in {options.path}: {error}") from None
        scan_wanted, free = threading.Event(), FreeSpace(self._folder.root, options.min_free)
        self._uses = Uses(self._folder, options.size)
        self._space = Space(self._folder, options.size, free, self._uses, scan_wanted.set)
        self._keeper = Keeper(self._folder, self._space, self._uses, scan_wanted, tends=tends)
        self._reads, self._writes = Stagger(), Stagger()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [stat_of(self._folder.chunk(key)) is not None for key in keys]

    def read(self, keys: Sequence[bytes], into: Sequence[kvplug.Buffers]) -> list[int | None]:
        with _turn(self._reads, into):
            return [self.read_file(key, partial(self._read, buffers)) for key, buffers in zip(keys, into, strict=True)]

    def write(self, keys: Sequence[bytes], values: Sequence[kvplug.Buffers]) -> list[bool]:
        self._uses.note(keys, unless_known=True)
        files = zip(keys, values, strict=True)
        with _turn(self._writes, values):
            return [self.write_file(key, sum(map(len, value)), partial(self._write, value)) for key, value in files]

    def delete(self, keys: Sequence[bytes]) -> None:
        self._space.remove(list(keys))

    def clear(self, prefix: bytes) -> int:
        return self._space.remove_matching(lambda key: key.startswith(prefix))

    def clear_tenant(self, prefix: bytes, tenant: str) -> int:
        return self._space.remove_matching(
            lambda key: kvplug.tenant_of(key) == tenant and key.startswith(prefix), tenant
        )

    def set_tenant_share(self, share: float | None) -> None:
        self._space.shares.share = share

    def touch(self, keys: Sequence[bytes]) -> None:
        self._uses.note(keys)

    def keys(self) -> Iterator[bytes]:
        for shard in range(SHARDS):
            yield from self._folder.keys(shard, pauses=True)

    def usage(self) -> kvplug.Usage:
        ledger = self._space.ledger.read_unlocked()
        used, chunks = (ledger.used_bytes, ledger.chunks) if ledger else (None, None)
        largest = census.largest(_SHOWN_TENANTS) if (census := self._space.censuses.latest) else {}
        size = int(self._options.size)
        return kvplug.Usage(capacity_bytes=size, used_bytes=used, chunks=chunks, largest_tenants=largest)

    def evicted(self) -> list[bytes]:
        keys = [self._space.evicted.popleft() for _ in range(len(self._space.evicted))]
        return [key for key, is_back in zip(keys, self.contains(keys), strict=True) if not is_back]

    def close(self) -> None:
        """Empties the large tables too, since a server may never collect a tier that a reload has replaced."""
        self._uses.save()
        self._keeper.close()
        self._uses.forget_all()

    def read_file(self, key: bytes, read: Callable[[int, int], int]) -> int | None:
        """Opens a chunk's file, and calls `read` with the descriptor and the file's size. None if the chunk is absent.

        Subclasses use this to move the bytes in their own way.
        """
        descriptor = None
        try:
            # These flags keep a symbolic link or a pipe in a chunk's place from being followed or from blocking.
            descriptor = os.open(self._folder.chunk(key), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            if not stat.S_ISREG((found := os.fstat(descriptor)).st_mode):
                return None
            return read(descriptor, found.st_size)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE):
                return None
            if error.errno in self._damage:
                return 0  # only this file is at fault, so it counts as damaged and is replaced
            raise
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def write_file(self, key: bytes, size: int, write: Callable[[int, int], None], may_retry: bool = True) -> bool:
        """Like `read_file`, for a new file of `size` bytes. It becomes the chunk unless `write` raises an OSError."""
        self._uses.note([key], unless_known=True)
        try:
            with self._space.new_file(key, size) as descriptor:
                if descriptor is not None:
                    write(descriptor, size)
                return descriptor is not None
        except IsADirectoryError:
            return False
        except OSError as error:
            if not (may_retry and error.errno in _FULL):
                raise
        self._space.free_room_on_full_disk(size, key)
        return self.write_file(key, size, write, may_retry=False)

    def _read(self, into: kvplug.Buffers, descriptor: int, size: int) -> int:
        return transfer.read(descriptor, into, size, self._is_direct(size))

    def _write(self, value: kvplug.Buffers, descriptor: int, size: int) -> None:
        transfer.write(descriptor, value, self._is_direct(size))

    def _is_direct(self, size: int) -> bool:
        return size >= _MIN_DIRECT_BYTES if self._options.direct is None else self._options.direct


def _turn(stagger: Stagger, values: Sequence[kvplug.Buffers]) -> AbstractContextManager[None]:
    is_large = sum(len(piece) for value in values for piece in value) >= _MIN_STAGGERED_BYTES
    return stagger.turn() if is_large else nullcontext()


class _TierForCommands(DiskTier):
    _damage = ()

    def write(self, keys: Sequence[bytes], values: Sequence[kvplug.Buffers]) -> list[bool]:
        """Keeps each chunk's time of last use: rewriting a chunk, as with a new encryption key, is not a use."""
        before = {key: stat_of(self._folder.chunk(key)) for key in keys}
        written = super().write(keys, values)
        for key, found in before.items():
            if found:
                self._uses.set_back(key, found.st_mtime_ns)
        return written


def for_commands(options: Options) -> DiskTier:
    """A tier for commands. It creates no folder, evicts nothing, and does not treat an unreadable file as damaged."""
    if not os.path.isdir(Folder(options.path).root):
        raise kvplug.ConfigError(f"{options.path} holds no tier")
    return _TierForCommands(Options(options.path, options.size), tends=False)
