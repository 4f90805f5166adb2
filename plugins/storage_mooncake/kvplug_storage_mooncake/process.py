"""One run of the client process, from its start until its first failure."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import kvplug
from kvplug_storage_mooncake import program
from kvplug_storage_mooncake.channel import Channel
from kvplug_storage_mooncake.options import Options

log = logging.getLogger("kvplug")

# Registering a large pool for RDMA may take minutes.
_LONGEST_START_SECONDS = 600
_MAX_KEPT_STAGING_BYTES = 128 * 1024**2
_DEFAULT_VARIABLES = {
    "MC_STORE_CLIENT_SETUP_RETRIES": "1",
    # A batch from a fragmented pool has thousands of pieces, and what overflows these queues fails.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    # Fewer system calls than with its default of 64 KiB.
    "MC_TCP_SLICE_SIZE": "262144",
}


class ClientProcess:
    def __init__(self, options: Options, pool_descriptor: int | None) -> None:
        self._started_at = time.monotonic()
        self._start_is_over = threading.Event()
        self._start_line = ""
        self._last_output = ""
        self._changed = threading.Condition()
        self._idle: list[Channel] = []
        self._running = 0
        self._is_ending = False
        self._control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(options.timeout_seconds)
        launched: Future[subprocess.Popen[str]] = Future()
        with their_control:
            arguments = options, pool_descriptor, their_control, launched
            try:
                threading.Thread(target=self._supervise, args=arguments, name="kvplug mooncake", daemon=True).start()
                self._process = launched.result()
            except BaseException:
                self._control.close()
                raise

    @property
    def is_usable(self) -> bool:
        """Whether it takes requests, or may once it has started."""
        if not self._start_is_over.is_set():
            return not self._is_ending and time.monotonic() < self._started_at + _LONGEST_START_SECONDS
        return not self._is_ending and self._start_line == program.READY

    def wait_until_ready(self, seconds: float) -> None:
        """Raises ConfigError or OSError unless the process is ready in time. After a timeout, it keeps starting."""
        if not self._start_is_over.wait(seconds):
            raise OSError("the client is still connecting to the master, or registering the pool")
        line = self._start_line
        if line.startswith(program.WRONG_SETTING):
            raise kvplug.ConfigError(line.removeprefix(program.WRONG_SETTING))
        if line != program.READY:
            raise OSError(self.with_last_output(line.removeprefix(program.DOWN) or "the client process has ended"))

    def with_last_output(self, problem: str) -> str:
        return f"{problem}; its last output: {self._last_output}" if self._last_output else problem

    @contextmanager
    def channel(self, staging_bytes: int, seconds: float) -> Iterator[Channel]:
        """Lends a channel. If the block raises, the process is killed first, so that no transfer can continue.

        Before that, other requests get what is left of `seconds` to finish.
        """
        deadline, channel = time.monotonic() + seconds, self._take_channel(staging_bytes)
        try:
            yield channel
        except BaseException:
            self._give_back(channel, has_failed=True)
            self.end(deadline - time.monotonic())
            raise
        self._give_back(channel, has_failed=False)

    def end(self, grace_seconds: float = 0) -> None:
        """Returns once the process is dead."""
        try:
            with self._changed:
                self._is_ending = True
                self._changed.wait_for(lambda: not self._running, grace_seconds)
        finally:
            self._process.kill()
            self._process.wait()
        with self._changed:
            self._control.close()
            while self._idle:
                self._idle.pop().close()

    def _take_channel(self, staging_bytes: int) -> Channel:
        with self._changed:
            if self._is_ending:
                raise OSError("the client process is ending")
            self._idle.sort(key=lambda channel: channel.staging_bytes)
            if fitting := [channel for channel in self._idle if channel.staging_bytes >= staging_bytes]:
                self._idle.remove(channel := fitting[0])
            else:
                # The new channel replaces a smaller one, so there are never more channels than concurrent requests.
                if self._idle:
                    self._idle.pop().close()
                channel = Channel(self._control, staging_bytes)
            self._running += 1
            return channel

    def _give_back(self, channel: Channel, *, has_failed: bool) -> None:
        with self._changed:
            self._running -= 1
            self._is_ending |= has_failed
            # A failed channel is closed only by `end`, since a transfer may still be using its staging memory.
            if has_failed or not (self._is_ending or channel.staging_bytes > _MAX_KEPT_STAGING_BYTES):
                self._idle.append(channel)
            else:
                channel.close()
            self._changed.notify_all()

    def _supervise(
        self,
        options: Options,
        pool_descriptor: int | None,
        control: socket.socket,
        launched: "Future[subprocess.Popen[str]]",
    ) -> None:
        """Launches the process and reads its output.

        The kernel kills it if this thread ends, so the thread stays alive.
        """
        try:
            process = _launch(options, pool_descriptor, control)
        except BaseException as error:  # noqa: BLE001 (the constructor raises it)
            launched.set_exception(error)
            return
        launched.set_result(process)
        assert process.stdout
        with process.stdout:
            for line in filter(None, map(str.strip, process.stdout)):
                if line.startswith((program.READY, program.DOWN, program.WRONG_SETTING)):
                    self._start_line = line
                    if line == program.READY:
                        self._last_output = ""  # a good start logs an error too
                    self._start_is_over.set()
                else:
                    self._last_output = line[:300]
                    log.debug("mooncake: %s", line)
        self._is_ending = True
        self._start_is_over.set()
        process.wait()


def _launch(options: Options, pool_descriptor: int | None, control: socket.socket) -> "subprocess.Popen[str]":
    settings = program.Settings(
        master=options.master,
        local_host=options.local_host,
        metadata_server=options.metadata_server,
        protocol=options.protocol,
        rdma_devices=",".join(options.rdma_devices),
        replicas=options.replicas,
        pool_descriptor=pool_descriptor,
    )
    variables = {**_DEFAULT_VARIABLES, **os.environ}
    if options.python is None:
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    else:
        variables.pop("PYTHONPATH", None)
    try:
        return subprocess.Popen(
            [options.python or sys.executable, program.__file__, json.dumps(settings)],
            stdin=control.fileno(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=variables,
            pass_fds=() if pool_descriptor is None else (pool_descriptor,),
        )
    except (FileNotFoundError, PermissionError) as error:
        raise kvplug.ConfigError(f"python: cannot run {error.filename}: {error.strerror}") from None
