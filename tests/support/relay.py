"""An address on loopback that can be moved to another server, as a DNS name or a load balancer is."""

import select
import socketserver
import threading
from contextlib import suppress
from socket import create_connection


class Relay(socketserver.ThreadingTCPServer):
    """New connections go to `target_port`. Open ones stay where they are."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.target_port = self.server_address[1], target_port
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), create_connection(("127.0.0.1", self.server.target_port)) as target:
            other = {self.request: target, target: self.request}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)
