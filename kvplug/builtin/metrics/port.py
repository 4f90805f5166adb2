"""Serves /metrics and /health. prometheus_client's own server has no /health, and cannot answer with a 503."""

import errno
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

import kvplug

_BIND_SECONDS = 1.0  # the previous server may be just about to free the port
_POLL_SECONDS = 0.1


class Port:
    def __init__(self, host: str, port: int, metrics: Collector, status: Callable[[], kvplug.Status]) -> None:
        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                try:
                    code, kind, body = self._answer(self.path.partition("?")[0])
                except kvplug.KVPlugError as error:
                    code, kind, body = HTTPStatus.SERVICE_UNAVAILABLE, "text/plain", f"{error}\n".encode()
                with suppress(OSError):
                    self.send_response(code)
                    self.send_header("Content-Type", kind)
                    self.send_header("Content-Length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                pass

            def _answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
                if path == "/metrics":
                    encode, kind = choose_encoder(self.headers.get("Accept", ""))
                    return HTTPStatus.OK, kind, encode(metrics)
                if path == "/health":
                    failing = [f"tier {tier.name} is failing\n" for tier in status().tiers if not tier.healthy]
                    return HTTPStatus.OK, "text/plain", "".join(["ok\n", *failing]).encode()
                return HTTPStatus.NOT_FOUND, "text/plain", b"try /metrics or /health\n"

        class Server(ThreadingTCPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
            allow_reuse_address = daemon_threads = True

        deadline = time.monotonic() + _BIND_SECONDS
        while True:
            try:
                self._server = Server((host, port), Handler)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                    raise kvplug.ConfigError(f"metrics cannot listen on {host} port {port}: {error}") from None
            time.sleep(_POLL_SECONDS)
        threading.Thread(
            target=self._server.serve_forever, args=[_POLL_SECONDS], name="kvplug metrics", daemon=True
        ).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
