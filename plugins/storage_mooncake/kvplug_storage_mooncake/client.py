"""Mooncake's client, in a process of its own that is killed and replaced after any failure.

A transfer that Mooncake has reported as failed may go on and write into its buffers, and it cannot be cancelled.
Setting up or closing a client also holds the GIL for seconds, which would stall the whole server.
"""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import kvplug
from kvplug_storage_mooncake import codes
from kvplug_storage_mooncake.channel import Placement, Pool
from kvplug_storage_mooncake.options import Options
from kvplug_storage_mooncake.process import ClientProcess


class Client:
    """Its methods raise ConfigError if Mooncake cannot work with the settings, and otherwise UnavailableError."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._process: ClientProcess | None = None
        self._is_closed = False

    def connect(self) -> None:
        with self._explaining():
            self._current().wait_until_ready(self._options.timeout_seconds)

    def use_pool(self, pool: Pool) -> None:
        """Call it before the first request.

        A client process maps the pool when it starts, so the running one is ended.
        """
        with self._lock:
            self._pool = pool
            self._end_process()

    def request(
        self,
        action: str,
        names: Sequence[str],
        values: Sequence[kvplug.Buffers] = (),
        sizes: Sequence[int] = (),
        *,
        harmless: Collection[int] = (),
        timeout_factor: int = 1,
    ) -> list[int]:
        """Returns one number for each name.

        An error code raises, unless it is in `harmless`: those mean that no transfer began.
        """
        if not names:
            return []
        seconds, placement = timeout_factor * self._options.timeout_seconds, Placement(values, sizes, self._pool)
        with self._explaining():
            process = self._current()
            process.wait_until_ready(seconds)
            with process.channel(placement.staging_bytes, seconds) as channel:
                try:
                    results = channel.request(action, names, placement, seconds)
                except TimeoutError:
                    raise OSError(f"no answer to {action!r} within {seconds:g} s") from None
                except ConnectionError:
                    raise OSError(process.with_last_output("the client process has failed")) from None
                if len(results) != len(names):
                    raise OSError(f"it gave {len(results)} answers for {len(names)} keys")
                if failures := [result for result in results if result < 0 and result not in harmless]:
                    raise OSError(codes.describe(failures[0]))
                return results

    def unavailable(self, reason: object) -> kvplug.UnavailableError:
        return kvplug.UnavailableError(f"the Mooncake Store at {self._options.master}: {reason}")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._end_process()

    def _current(self) -> ClientProcess:
        with self._lock:
            if self._is_closed:
                raise OSError("the tier is closed")
            if self._process is None or not self._process.is_usable:
                if self._process:
                    self._process.end(self._options.timeout_seconds)
                self._process = ClientProcess(self._options, self._pool.descriptor if self._pool else None)
            return self._process

    def _end_process(self) -> None:
        if self._process:
            self._process.end()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.unavailable(error) from None
