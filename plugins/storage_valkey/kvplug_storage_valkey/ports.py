"""Knows which nodes accept connections. glide does not tell: it tries a closed port until the request's time is up."""

import selectors
import socket
import threading

from kvplug_storage_valkey.options import Address

CONNECT_SECONDS = 1


class Ports:
    """Keeps an idle connection to each node in use, so that a node's death shows without a round trip."""

    def __init__(self) -> None:
        self._watched: dict[Address, socket.socket] = {}
        self._lock = threading.Lock()

    def watch(self, node: Address) -> None:
        """Raises OSError if the node accepts no connection."""
        if node in self._watched and node not in self._ended():
            return
        connection = socket.create_connection(node, timeout=CONNECT_SECONDS)
        with self._lock:
            if replaced := self._watched.get(node):
                replaced.close()
            self._watched[node] = connection

    def has_lost_a_node(self) -> bool:
        """Stays true until the node is back, or `forget_all` is called."""
        try:
            # Servers and proxies also close a connection for being idle.
            for node in self._ended():
                self.watch(node)
        except OSError:
            return True
        return False

    def forget_all(self) -> None:
        with self._lock:
            while self._watched:
                self._watched.popitem()[1].close()

    def _ended(self) -> list[Address]:
        with self._lock, selectors.PollSelector() as selector:
            for node, connection in self._watched.items():
                selector.register(connection, selectors.EVENT_READ, node)
            return [key.data for key, _ in selector.select(0)]
