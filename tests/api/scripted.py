"""The real API in front of a scripted Service: see scripted_server.cpp."""

import json
import socket
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import openai

from tests import checkpoints

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build" / "cmake" / "tests" / "api" / "scripted_server"
MODEL = "owner/model"
HELLO = [{"role": "user", "content": "Hello"}]

gguf = cache(checkpoints.gguf)


class Scripted:
    """Raises ValueError, with the server's message, if it does not start."""

    def __init__(self, model="qwen3", prefix=(), **options):
        options["gguf"] = str(model if isinstance(model, Path) else gguf(model))
        # A pipe that nobody reads would fill up with the requests' log lines.
        self._log_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log_file}
        self.process = subprocess.Popen(
            [*prefix, PROGRAM, json.dumps(options, default=str)], text=True, **pipes
        )
        self.url = self.process.stdout.readline().strip()
        if not self.url:
            raise ValueError(self._log_at_exit())
        self.http = httpx.Client(
            base_url=self.url, timeout=60, trust_env=False, verify=self.url.startswith("https")
        )
        key = options.get("api_key", "none")
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Returns what the server logged."""
        if self.process.returncode is None:
            try:
                self.log = self._log_at_exit()
            finally:
                self.process.kill()
            assert self.process.returncode == 0, self.log
        return self.log

    def _log_at_exit(self):
        self.process.communicate(timeout=30)
        with self._log_file:
            self._log_file.seek(0)
            return self._log_file.read()

    def _tell(self, script):
        print(json.dumps(script), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def script(self, **script):
        self._tell(script)

    def seen(self):
        """The generations submitted since the last call, and how many are running and were cancelled."""
        return self._tell(None)

    def wait_for_running(self, count):
        deadline = time.monotonic() + 30
        while self.seen()["running"] != count:
            assert time.monotonic() < deadline, f"never had {count} generations running"
            time.sleep(0.01)

    def complete(self, **body):
        return self.http.post("/v1/completions", json={"prompt": "Hello"} | body)

    def chat(self, **body):
        return self.http.post("/v1/chat/completions", json={"messages": HELLO} | body)

    def prompt_of(self, response):
        assert response.status_code == 200, response.text
        return self.seen()["generations"][-1]["prompt"]

    def last_prompt(self):
        """As text, with each added token between « and ». It needs `ids`, as write_model gives them."""
        spellings = {
            index: token if isinstance(token, bytes) else f"«{token}»".encode()
            for token, index in self.ids.items()
        }
        return b"".join(spellings[token] for token in self.seen()["generations"][-1]["prompt"]).decode()

    def connect(self, request=b""):
        address = urlsplit(self.url)
        connection = socket.create_connection((address.hostname, address.port), timeout=30)
        connection.sendall(request)
        return connection


def raw_post(path="/v1/completions", **body):
    content = json.dumps(body if {"messages", "input"} & set(body) else {"prompt": "Hello"} | body).encode()
    return b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (
        path.encode(),
        len(content),
        content,
    )


def read_all(connection):
    with connection:
        return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def chunks(response):
    """The events of a stream that is framed exactly as clients expect."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "text/event-stream"
    *events, done, rest = response.content.decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: {") and "\n" not in event for event in events)
    return [json.loads(event[6:]) for event in events]


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
