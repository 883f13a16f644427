"""A Hugging Face hub on loopback: the routes that downloads use, with large files on a second server."""

import contextlib
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class MockHub:
    def __init__(self, port=0):
        self.files = {}  # Of the one repository, acme/tiny.
        self.hashes = {}  # Of those that are too large to hash for each request.
        self.commit = COMMIT
        self.token = None
        self.expired_token = None  # It is refused even if the repository is public.
        self.allowance = None  # Bytes that the storage server sends before it breaks every connection.
        self.break_every = None  # Or: bytes that it sends on each connection.
        self.honour_ranges = True
        self.corrupt = False
        self.claimed_bytes = None  # The size that it gives for a large file, if not the true one.
        self.refusals = []  # The statuses and headers with which the next requests are answered.
        self.times = []  # Of all requests.
        self.hub_requests = 0  # Without those to the storage server.
        self.connections = 0
        self.ranges = []
        self.served = {}  # File name to the bytes sent of it.
        self.tokens_at_storage = []
        self._servers = [self._serve(self._answer_hub, port), self._serve(self._answer_storage, 0)]
        self.url = f"http://127.0.0.1:{self._servers[0].server_port}"
        self._storage_url = f"http://localhost:{self._servers[1].server_port}"  # Another host, to a client.

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def _serve(self, answer, port):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self):
                hub.connections += 1
                with contextlib.suppress(ConnectionError):
                    super().handle()

            def do_GET(self):
                hub.times.append(time.monotonic())
                if hub.refusals and (refusal := hub.refusals.pop(0)):
                    self.reply(refusal[0], headers=refusal[1])
                    return
                answer(self, unquote(urlsplit(self.path).path))

            do_HEAD = do_GET

            def reply(self, status, body=b"", headers=None, sent=None):
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body[:sent])
                    self.close_connection |= len(body[:sent]) < len(body)

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    def _answer_hub(self, request, path):
        self.hub_requests += 1
        if request.headers["Authorization"] == f"Bearer {self.expired_token}":
            return request.reply(401, headers={"X-Error-Message": "User Access Token is expired"})
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return request.reply(401)
        if path in ("/api/models/acme/tiny/revision/main", f"/api/models/acme/tiny/revision/{self.commit}"):
            listing = {"sha": self.commit, "siblings": [{"rfilename": name} for name in self.files]}
            return request.reply(200, json.dumps(listing).encode())
        name = path.split("/", 5)[-1]
        if not path.startswith("/acme/tiny/resolve/") or name not in self.files:
            return request.reply(404)
        data = self.files[name]
        if name.endswith((".safetensors", ".gguf")):
            linked = {
                "X-Linked-Etag": f'"{self.hashes.get(name) or hashlib.sha256(data).hexdigest()}"',
                "X-Linked-Size": self.claimed_bytes or len(data),
            }
            return request.reply(
                302,
                headers=linked
                | {"X-Repo-Commit": self.commit, "Location": f"{self._storage_url}/{quote(name)}"},
            )
        etag = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        return request.reply(200, data, {"ETag": f'W/"{etag}"', "X-Repo-Commit": self.commit})

    def _answer_storage(self, request, path):
        self.tokens_at_storage += request.headers.get_all("Authorization", [])
        name, status = path[1:], 200
        data = self.files[name][:-100] + b"?" + self.files[name][-99:] if self.corrupt else self.files[name]
        if request.headers["Range"] and self.honour_ranges:
            first, last = request.headers["Range"].removeprefix("bytes=").split("-")
            data, status = data[int(first) : int(last) + 1 if last else None], 206
        sent = min(limit for limit in (len(data), self.allowance, self.break_every) if limit is not None)
        if request.command == "GET":
            self.ranges.append(request.headers["Range"])
            self.served[name] = self.served.get(name, 0) + sent
            self.allowance = None if self.allowance is None else self.allowance - sent
        request.reply(status, data, sent=sent)
