"""The program of the client process, the only one that loads Mooncake.

It needs only the standard library, so that it starts quickly, and under any Python that has Mooncake.
"""

import ctypes
import importlib
import json
import mmap
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

# When the process has started or failed to, it prints a line that begins with one of these.
READY, DOWN, WRONG_SETTING = "kvplug ready", "kvplug down: ", "kvplug wrong setting: "

POOL, STAGING = 0, 1
Piece = tuple[int, int, int]
"""POOL or STAGING, an offset in that memory, and a length."""

_LENGTH_BYTES = 4
_CONNECT_SECONDS = 2
_PR_SET_PDEATHSIG = 1
# At 19, transfers are a tenth quicker on an idle host, but take three times as long on a busy one.
_WAITING_NICENESS = 10


class Settings(NamedTuple):
    master: str
    local_host: str | None
    metadata_server: str
    protocol: str
    rdma_devices: str
    replicas: int
    pool_descriptor: int | None


def send(connection: socket.socket, message: object) -> None:
    body = json.dumps(message).encode()
    connection.sendall(len(body).to_bytes(_LENGTH_BYTES, "little") + body, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> Any:
    length = int.from_bytes(_receive_exactly(connection, _LENGTH_BYTES), "little")
    return json.loads(_receive_exactly(connection, length))


def _receive_exactly(connection: socket.socket, length: int) -> bytearray:
    received = bytearray()
    while len(received) < length:
        if not (more := connection.recv(length - len(received))):
            raise ConnectionResetError("the other process has closed the channel")
        received += more
    return received


class _Store:
    """Answers each request with a list of numbers, of which the negative ones are Mooncake's error codes."""

    def __init__(self, mooncake: Any, settings: Settings) -> None:
        self._store, self._settings = mooncake.MooncakeDistributedStore(), settings
        self._replication = mooncake.ReplicateConfig()
        self._replication.replica_num = settings.replicas
        # A call spins while it waits for its transfer, so it must yield to the threads that move the bytes.
        # On Linux, `nice` applies to one thread.
        self._transfers = ThreadPoolExecutor(initializer=os.nice, initargs=(_WAITING_NICENESS,))
        self._session = threading.Lock()  # Mooncake has one session for each name, which any thread's call would end
        self._pool_address = 0
        self._pool = ExitStack()

    def connect(self) -> None:
        """Raises OSError if the store is down."""
        settings = self._settings
        host, port = settings.master.split(":")
        # Mooncake itself takes seconds to give up on a closed port.
        with socket.socket() as probe:
            probe.settimeout(_CONNECT_SECONDS)
            probe.connect((host, int(port)))
            local_host = settings.local_host or probe.getsockname()[0]
        # This client contributes no memory to the store, so no value is lost when it ends.
        sizes = 0, 0
        if code := self._store.setup(
            local_host, settings.metadata_server, *sizes, settings.protocol, settings.rdma_devices, settings.master
        ):
            raise OSError(f"Mooncake's client could not be set up (error {code})")

    def map_pool(self) -> None:
        if self._settings.pool_descriptor is not None:
            self._pool_address = self._map(self._settings.pool_descriptor, self._pool)

    def serve(self, channel_descriptor: int, staging_descriptor: int) -> None:
        """Answers one channel's requests until it is closed."""
        with socket.socket(fileno=channel_descriptor) as channel, ExitStack() as cleanup, suppress(ConnectionError):
            addresses = self._pool_address, self._map(staging_descriptor, cleanup)
            while True:
                action, names, values = receive(channel)
                pointers = [[addresses[memory] + offset for memory, offset, _ in value] for value in values]
                lengths = [[length for _, _, length in value] for value in values]
                send(channel, self._answer(action, names, pointers, lengths))

    def _answer(self, action: str, names: list[str], pointers: list[list[int]], lengths: list[list[int]]) -> Any:
        store = self._store
        match action:
            case "exist":
                return store.batch_is_exist(names)
            case "sizes":
                return self._sizes(names)
            case "remove":
                return store.batch_remove(names, force=True)  # or it would skip leased values
            case "remove_matches":
                return [store.remove_by_regex(pattern, force=True) for pattern in names]
            case "get":
                return self._transfers.submit(store.batch_get_into_multi_buffers, names, pointers, lengths).result()
            case "get_beginnings":
                return self._transfers.submit(self._get_beginnings, names, pointers, lengths).result()
            case "put":
                put = store.batch_put_from_multi_buffers
                return self._transfers.submit(put, names, pointers, lengths, self._replication).result()
        raise ValueError(f"unknown action {action!r}")

    def _get_beginnings(self, names: list[str], pointers: list[list[int]], lengths: list[list[int]]) -> list[int]:
        """Reads only as much of each value as its pieces take."""
        offsets = [[0, *accumulate(pieces[:-1])] for pieces in lengths]
        with self._session:
            try:
                errors = self._store.batch_get_session_start(names)
                results = self._store.batch_get_into_multi_buffer_ranges(names, pointers, lengths, offsets)
            finally:
                self._store.batch_get_session_end(names)
        return [error or result for error, result in zip(errors, results, strict=True)]

    def _sizes(self, names: list[str]) -> list[int]:
        """0 for a value that no data node has in memory."""
        sizes = {
            name: replica.get_memory_descriptor().buffer_descriptor.size
            for name, replicas in self._store.batch_get_replica_desc(names).items()
            for replica in replicas
            if replica.is_memory_replica()
        }
        # In that call a failure of the master looks like absence, so a second call tells the two apart.
        missing = [name for name in names if name not in sizes]
        error = min(*self._store.batch_is_exist(missing[:1]), 0) if missing else 0
        return [sizes.get(name, error) for name in names]

    def _map(self, descriptor: int, cleanup: ExitStack) -> int:
        """Maps and closes the descriptor, and returns the address of its memory."""
        try:
            memory = cleanup.enter_context(mmap.mmap(descriptor, 0))
        finally:
            os.close(descriptor)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        # TCP needs no registration, which would offer the memory to peers.
        if self._settings.protocol == "rdma":
            if code := self._store.register_buffer(address, len(memory)):
                raise OSError(f"RDMA cannot register {len(memory):,} bytes (error {code}); see `ulimit -l`")
            cleanup.callback(self._store.unregister_buffer, address)
        return address


def _say(line: str) -> None:
    os.write(sys.stdout.fileno(), f"\n{line}\n".encode())


def _give_up(line: str) -> NoReturn:
    _say(line)
    os._exit(1)


def _start(settings: Settings) -> _Store:
    try:
        store = _Store(importlib.import_module("mooncake.store"), settings)
    except ModuleNotFoundError as error:
        remedy = "install mooncake-transfer-engine-non-cuda, or set `python` to a Python that has it"
        _give_up(f"{WRONG_SETTING}{sys.executable} cannot import Mooncake ({error}); {remedy}")
    except ImportError as error:
        remedy = "it needs the system's libibverbs, libnuma and libcurl, and its CUDA build also needs CUDA"
        _give_up(f"{WRONG_SETTING}Mooncake cannot be loaded ({error}); {remedy}")
    try:
        store.connect()
    except OSError as error:
        _give_up(f"{DOWN}{error.strerror or error}")
    try:
        store.map_pool()
    except OSError as error:
        _give_up(f"{WRONG_SETTING}the pool cannot be used: {error}")
    return store


def _main() -> None:
    # Mooncake may hold the GIL for a minute, so it is the kernel that ends this process with its parent.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # Leave the process group, since the last chunks are still to be written after a Ctrl-C. Not a new session: the
    # kernel would schedule that as a separate group, in which `nice` has no effect.
    os.setpgid(0, 0)
    store = _start(Settings(*json.loads(sys.argv[1])))
    _say(READY)
    control = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        threading.Thread(target=store.serve, args=descriptors, daemon=True).start()
    os._exit(0)  # Mooncake's own shutdown waits for its threads


if __name__ == "__main__":
    _main()
