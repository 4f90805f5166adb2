"""The pool of clients. Each call has a client to itself, so that no probe waits behind megabytes of KV."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import glide_sync as glide

import kvplug
from kvplug_storage_valkey.cluster import is_cluster
from kvplug_storage_valkey.connecting import NO_PRIMARY, Connector
from kvplug_storage_valkey.options import Options
from kvplug_storage_valkey.ports import Ports

T = TypeVar("T")

_IDLE_SECONDS = 30
_WRONG_SETTINGS = {
    "WRONGPASS|NOAUTH|NOPERM|PermissionDenied|[Aa]uthentication": "refuses the credentials, or their rights",
    "DB index|SELECT is not allowed": "has no such database",
}
_FULL = re.compile("OOM|maxmemory")


class Clients:
    def __init__(self, options: Options) -> None:
        self._ports = Ports()
        self._connector = Connector(options, self._ports)
        self._lock = threading.Lock()
        self._idle: deque[tuple[Any, float]] = deque()  # with when each was last used
        self._generation = 0  # a client from an earlier generation is not used again
        self._is_closed = False

    def run(self, work: Callable[[Any], T]) -> T:
        """Calls `work` with a client. If that client's connection was stale, calls it once more with a new client.

        Raises ConfigError if the server refuses the settings, and UnavailableError for any other failure.
        """
        try:
            generation = self._generation
            if self._ports.has_lost_a_node():
                self._retire(generation)
            with self._lock:
                generation, client = self._generation, self._idle.pop()[0] if self._idle else None
            if client:
                try:
                    return self._run_on(client, generation, work)
                except glide.GlideError as error:
                    # After a timeout the caller has no time left.
                    if isinstance(error, glide.TimeoutError) or not _may_be_stale(client, error):
                        raise
            return self._run_on(None, self._generation, work)
        except glide.GlideError as error:
            raise self._explained(error) from None

    def close(self) -> None:
        self._is_closed = True
        self._retire(self._generation)

    def _run_on(self, client: Any, generation: int, work: Callable[[Any], T]) -> T:
        try:
            client = client or self._connector.connect()
            return work(client)
        except glide.GlideError as error:
            if client and _may_be_stale(client, error):
                self._retire(generation)
            raise
        finally:
            if client:
                self._give_back(client, generation)
            if self._is_closed:
                self.close()

    def _give_back(self, client: Any, generation: int) -> None:
        now, unused = time.monotonic(), []
        with self._lock:
            if generation == self._generation:
                self._idle.append((client, now))
            else:
                unused.append(client)
            # Each client has a thread and several descriptors, and a spell of slow calls leaves many clients idle.
            while self._idle and self._idle[0][1] < now - _IDLE_SECONDS:
                unused.append(self._idle.popleft()[0])
        for each in unused:
            each.close()

    def _retire(self, generation: int) -> None:
        """Ends the use of all present clients, so that new ones look up the address and the primary again."""
        with self._lock:
            if generation != self._generation:
                return  # calls that were under way together fail together
            self._generation += 1
            retired, self._idle = self._idle, deque()
            self._ports.forget_all()
        for client, _ in retired:
            client.close()

    def _explained(self, error: glide.GlideError) -> kvplug.KVPlugError:
        target, text = self._connector.target, " ".join(str(error).split())[:300]
        for pattern, problem in _WRONG_SETTINGS.items():
            if found := re.search(pattern, text):
                return kvplug.ConfigError(f"{target} {problem} ({text[found.start() :][:80]})")
        if _FULL.search(text):
            return kvplug.UnavailableError(f"{target} is full and finds nothing to evict; see its maxmemory-policy")
        if NO_PRIMARY in text:
            return kvplug.UnavailableError(f"{target}: no primary answers")
        return kvplug.UnavailableError(f"{target}: {text}")


def _may_be_stale(client: Any, error: glide.GlideError) -> bool:
    """After a failover, a connection may stay open to a node that has become a replica, is cut off, or hangs."""
    if is_cluster(client):
        return isinstance(error, glide.TimeoutError)  # after other errors it asks the cluster for its nodes by itself
    return not (_FULL.search(str(error)) or "NOPERM" in str(error))
