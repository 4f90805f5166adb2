"""A stand-in for S3 on loopback, for what SeaweedFS cannot be made to do: throttle, or tell what it was asked."""

import hashlib
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict

    @property
    def access_key(self):
        found = re.search("Credential=([^/]+)", self.headers.get("authorization", ""))
        return found and found[1]


class MockS3(ThreadingHTTPServer):
    """It checks no signature. `objects` are by their paths, which begin with /BUCKET/."""

    request_queue_size = 256

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.endpoint = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_address[1]}"
        self.objects, self.requests = {}, []
        self.order = sorted
        self.intercept = lambda request: None
        """May give a status, a (status, body), or "cut" to end the connection in the middle of the reply."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def config(self, **options):
        return {"type": "s3", "bucket": "test", "endpoint": self.endpoint, "region": "us-east-1", **options}

    def handle_error(self, request, client_address):
        """Clients hang up."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url, headers = urlsplit(self.path), {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), headers)
        body = self.rfile.read(int(headers.get("content-length", 0)))
        self.server.requests.append(request)
        verdict = self.server.intercept(request)
        if verdict in (None, "cut"):
            status, reply, more = self._answer(request, body)
        else:
            status, reply, more = *(verdict if isinstance(verdict, tuple) else (verdict, b"")), {}
        self.send_response(status)
        for name, value in {"Content-Length": len(reply), **more}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = verdict == "cut"
        if self.command != "HEAD":
            self.wfile.write(reply[: len(reply) // 2] if verdict == "cut" else reply)

    do_HEAD = do_PUT = do_POST = do_GET

    def log_message(self, *_):
        pass

    def _answer(self, request, body):
        objects = self.server.objects
        if "list-type" in request.query:
            return 200, self._listing(request).encode(), {}
        if request.method == "POST":
            names = re.findall("<Key>(.*?)</Key>", body.decode())
            for name in names:
                objects.pop(f"{request.path}/{name}", None)
            deleted = "".join(f"<Deleted><Key>{name}</Key></Deleted>" for name in names)
            return 200, f"<DeleteResult>{deleted}</DeleteResult>".encode(), {}
        if request.method == "PUT":
            objects[request.path] = body
        if (value := objects.get(request.path)) is None:
            return 404, b"", {}
        headers = {"ETag": hashlib.sha1(value[:4096]).hexdigest(), "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if request.method == "PUT" or "range" not in request.headers:
            return 200, b"" if request.method == "PUT" else value, headers
        first, last = map(int, re.findall(r"\d+", request.headers["range"]))
        if not (part := value[first : last + 1]):
            return 416, b"", {}
        return 206, part, {**headers, "Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(value)}"}

    def _listing(self, request):
        query, folder = request.query, f"{request.path}/"
        names = [path.removeprefix(folder) for path in list(self.server.objects) if path.startswith(folder)]
        names = [
            name for name in names if name.startswith(query.get("prefix", "")) and name > query.get("start-after", "")
        ]
        # The last name is the token, so that deleting between two pages skips nothing.
        last = query.get("continuation-token")
        names = self.server.order({*names, last} if last else names)
        names = names[names.index(last) + 1 :] if last else names
        entry = "<Contents><Key>{}</Key><Size>0</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        more = f"<NextContinuationToken>{names[999]}</NextContinuationToken>" if len(names) > 1000 else ""
        return f"<ListBucketResult>{''.join(map(entry.format, names[:1000]))}{more}</ListBucketResult>"
