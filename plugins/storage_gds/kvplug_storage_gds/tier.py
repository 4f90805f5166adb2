"""The tier. It inherits its files, size limit and crash safety from the disk tier, and adds I/O through cuFile."""

import ctypes
import errno
import logging
import os
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import msgspec

import kvplug
import kvplug_storage_disk as disk
from kvplug_storage_gds.library import CuFile, CuFileError
from kvplug_storage_gds.probe import try_cufile

log = logging.getLogger("kvplug")

_MAX_FAILURES = 3  # in a row
_NO_BUFFERS = "plain file I/O, since it got no buffers on the GPU; the log says why"


class Options(msgspec.Struct, frozen=True):
    path: Path
    size: kvplug.Size
    require_direct: bool = False
    cufile: Literal["auto", "always", "never"] = "auto"
    """Whether to use cuFile. "auto" uses it for KV on a GPU."""
    probe_seconds: Annotated[float, msgspec.Meta(gt=0, le=600)] = 20.0
    min_free: kvplug.Size | None = None


class GdsTier(disk.DiskTier, kvplug.WorkerReadTier):
    def __init__(self, options: Options, *, tends: bool = True) -> None:
        if options.require_direct and options.cufile == "never":
            raise kvplug.ConfigError("require_direct needs cuFile, which this config says never to use")
        super().__init__(disk.Options(options.path, options.size, min_free=options.min_free), tends=tends)
        self._settings = options
        self._library: CuFile | None = None
        self._opening: threading.Thread | None = None
        self._failures, self._lacks_buffers = 0, False
        self._moving: set[int] = set()
        self._uses_cufile, self._io_path = False, "plain file I/O, since no KV is registered yet"

    def prepare(self, device: str) -> None:
        options = self._settings
        if self._opening is None:
            if options.cufile == "never":
                self._fall_back("the config says never to use cuFile", logging.INFO)
            elif options.cufile == "auto" and not device.startswith("cuda"):
                self._fall_back(f"the KV is on {device}, and not on a GPU", logging.INFO)
            else:
                self._io_path = "plain file I/O, since cuFile is still being tried"
                self._opening = threading.Thread(target=self._open, name="kvplug cufile", daemon=True)
                self._opening.start()
        if options.require_direct:
            if self._opening:
                self._opening.join(2 * options.probe_seconds)
            if not self._uses_cufile:
                raise kvplug.ConfigError(f"require_direct is set, but the tier would use {self._io_path}")

    def is_ready(self) -> bool:
        return not (self._opening and self._opening.is_alive())

    def takes_device_memory(self) -> bool:
        return self._uses_cufile

    def describe(self) -> str:
        return _NO_BUFFERS if self._uses_cufile and self._lacks_buffers else self._io_path

    def read_staged(self, key: bytes, header: memoryview, payload: kvplug.Staging, size: int) -> int | None:
        if (view := self._plain_view(payload)) is not None:
            return self.read([key], [[header, view[:size]]])[0]

        def read(descriptor: int, file_size: int) -> int:
            length = os.preadv(descriptor, [header], 0)
            if rest := max(min(file_size - len(header), size), 0):
                self._move(descriptor, payload, rest, len(header), writing=False)
            return length + rest

        return self.read_file(key, read)

    def write_staged(self, key: bytes, header: memoryview, payload: kvplug.Staging, size: int) -> bool:
        if (view := self._plain_view(payload)) is not None:
            return self.write([key], [[header, view[:size]]])[0]

        def write(descriptor: int, file_size: int) -> None:
            # Allocate first, so that a full disk gives a clear error here, and cuFile's write has nothing to allocate.
            os.posix_fallocate(descriptor, 0, file_size)
            os.pwrite(descriptor, header, 0)
            self._move(descriptor, payload, size, len(header), writing=True)

        return self.write_file(key, len(header) + size, write)

    def on_hang(self) -> None:
        if self._moving and self._uses_cufile and not self._settings.require_direct:
            self._fall_back("a call to cuFile hung")

    def forget(self, staging: kvplug.Staging) -> None:
        if self._library:
            self._library.forget(staging.address)

    def _plain_view(self, payload: kvplug.Staging) -> memoryview | None:
        if self._uses_cufile and self._settings.cufile == "always":
            return None
        self._lacks_buffers = self._uses_cufile and payload.view is not None
        if self._lacks_buffers and self._settings.require_direct:
            raise kvplug.UnavailableError(f"require_direct is set, but the tier would use {_NO_BUFFERS}")
        return payload.view

    def _move(self, descriptor: int, payload: kvplug.Staging, size: int, offset: int, *, writing: bool) -> None:
        assert self._library
        self._moving.add(payload.address)
        try:
            self._library.move(descriptor, payload.address, payload.size, size, offset, writing=writing)
        except CuFileError as error:
            if not os.fstat(descriptor).st_nlink:  # it was evicted, and libcufile reopens a file by its name
                raise FileNotFoundError(errno.ENOENT, "the file has gone") from None
            self._failures += 1
            if self._failures >= _MAX_FAILURES and self._uses_cufile and not self._settings.require_direct:
                self._fall_back(f"in cuFile {error}")
            raise
        finally:
            self._moving.discard(payload.address)
        self._failures = 0

    def _open(self) -> None:
        path, seconds, strict = self._settings.path, self._settings.probe_seconds, self._settings.require_direct
        not_direct = try_cufile(path, strict=True, seconds=seconds)
        if not_direct and (reason := not_direct if strict else try_cufile(path, strict=False, seconds=seconds)):
            return self._fall_back(reason)
        try:
            self._library = CuFile(strict=strict)
        except CuFileError as error:
            return self._fall_back(str(error))
        self._io_path = (
            f"cuFile's compatibility mode, since without it {not_direct}" if not_direct else "the direct path"
        )
        self._uses_cufile = True
        return log.log(logging.WARNING if not_direct else logging.INFO, "the gds tier uses %s", self._io_path)

    def _fall_back(self, reason: str, level: int = logging.WARNING) -> None:
        self._uses_cufile, self._io_path = False, f"plain file I/O, since {reason}"
        log.log(level, "the gds tier uses %s", self._io_path)


def in_worker(options: Options) -> GdsTier:
    """Makes a worker's tier. Refuses `require_direct` at once if the machine plainly cannot meet it."""
    if options.require_direct:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise kvplug.ConfigError("require_direct is set, but this machine has no NVIDIA driver") from None
        if not (find_spec("cuda") and find_spec("cuda.bindings")):
            raise kvplug.ConfigError("require_direct is set, but cuda-bindings is not installed")
    return GdsTier(options, tends=False)
