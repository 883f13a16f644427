"""A proxy on loopback that notes what a client asks of the server, and how each request ends."""

import contextlib
import http.client
import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Exchange:
    path: str
    request: str
    status: int = 0
    reply: str = ""
    seconds: float = 0  # Zero unless the client took the whole reply.

    def prompt_tokens(self) -> tuple[int, int]:
        """How many there were in all, and how many of those were cached."""
        events = [json.loads(line[6:]) for line in self.reply.splitlines() if line.startswith("data: {")]
        usage: dict[str, Any] = [
            found for event in events if (found := event.get("response", event).get("usage"))
        ][-1]
        if "input_tokens_details" in usage:
            return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


class Recorder(ThreadingHTTPServer):
    def __init__(self, server_url: str) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = server_url.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts: list[Exchange] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Relay(BaseHTTPRequestHandler):
    server: Recorder

    def do_POST(self) -> None:
        began_s = time.monotonic()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        exchange = Exchange(self.path.partition("?")[0], body.decode())
        if self.command == "POST":
            self.server.posts.append(exchange)
        with (
            contextlib.closing(http.client.HTTPConnection(self.server.target)) as upstream,
            contextlib.suppress(OSError),
        ):
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            exchange.status = response.status
            self.send_response(response.status)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.end_headers()
            while piece := response.read1():
                self.wfile.write(piece)
                exchange.reply += piece.decode(errors="replace")
            exchange.seconds = time.monotonic() - began_s

    do_GET = do_HEAD = do_POST

    def log_message(self, format: str, *arguments: Any) -> None:
        pass
