"""Every call into libcufile is here. Any of them may hang."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class CuFileError(OSError):
    """A failure in libcufile. It has no errno, since the library's errno is often wrong."""


@contextmanager
def _failing(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an I/O error comes as a ValueError, and a missing library as a RuntimeError
        raise CuFileError(f"{doing} failed: {type(error).__name__}: {error}") from error


class CuFile:
    def __init__(self, *, strict: bool) -> None:
        """If `strict`, the library fails where it would fall back to its compatibility mode."""
        # Its log would go to the working directory.
        os.environ.setdefault("CUFILE_LOGFILE_PATH", str(Path(tempfile.gettempdir(), f"cufile-{os.getuid()}.log")))
        with _failing("opening libcufile"):
            from cuda.bindings import cufile

            settings = cufile.BoolConfigParameter
            if strict:
                with suppress(cufile.cuFileError):  # the driver may be open already; the setting is read back below
                    cufile.set_parameter_bool(settings.PROPERTIES_ALLOW_COMPAT_MODE, False)
            cufile.driver_open()
            lenient = settings.PROPERTIES_ALLOW_COMPAT_MODE, settings.FORCE_COMPAT_MODE
            if strict and any(map(cufile.get_parameter_bool, lenient)):
                raise ValueError("its compatibility mode is forced, or was allowed before kvplug could forbid it")
        self._api = cufile
        self._registered: dict[int, bool] = {}

    def move(self, descriptor: int, address: int, room: int, size: int, offset: int, *, writing: bool) -> None:
        """Moves `size` bytes between the file at `offset` and the buffer of `room` bytes at `address`."""
        self._register(address, room)
        with self.handle(descriptor, writing=writing) as handle, _failing("writing" if writing else "reading"):
            moved = (self._api.write if writing else self._api.read)(handle, address, size, offset, 0)
            if moved not in (size, None):  # older bindings return None, and only the checksum then shows a short read
                raise ValueError(f"it moved {moved} bytes of {size}")

    @contextmanager
    def handle(self, descriptor: int, *, writing: bool) -> Iterator[int]:
        # Open the file again, since libcufile refuses flags such as O_NOFOLLOW, which cannot be removed from a
        # descriptor.
        path, mode = f"/proc/self/fd/{descriptor}", os.O_RDWR if writing else os.O_RDONLY
        try:
            own = os.open(path, mode | os.O_DIRECT)
        except OSError:
            own = os.open(path, mode)
        try:
            with _failing("registering a file"):
                described = self._api.Descr()
                described.type, described.fs_ops = self._api.FileHandleType.OPAQUE_FD, 0
                described.handle.fd = own
                handle = self._api.handle_register(described.ptr)
            try:
                yield handle
            finally:
                self._api.handle_deregister(handle)
        finally:
            os.close(own)

    def forget(self, address: int) -> None:
        if self._registered.pop(address, False):
            with _failing("releasing a buffer"):
                self._api.buf_deregister(address)

    def _register(self, address: int, size: int) -> None:
        if address not in self._registered:
            self._registered[address] = False
            # If the GPU has no room to map the buffer, the library copies through buffers of its own.
            with suppress(CuFileError), _failing("registering a buffer"):
                self._api.buf_register(address, size, 0)
                self._registered[address] = True
