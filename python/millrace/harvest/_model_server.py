"""A private `millrace serve`, for the side tasks that generate and embed."""

from __future__ import annotations

import http.client
import json
import os
import re
import secrets
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

ATTEMPTS = 600


class ModelServer:
    def __init__(self, model: str) -> None:
        self._key = secrets.token_hex()
        self._address: str | None = None
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [
            "millrace",
            "serve",
            "--port",
            "0",
            "--cluster-port",
            "0",
            "--batches",
            self._log.with_name("batches"),
            "--",
            model,
        ]
        variables = os.environ | {"MILLRACE_API_KEY": self._key, "MILLRACE_TOKEN": secrets.token_hex()}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log)

    def __enter__(self) -> ModelServer:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        self._process.wait()
        self._folder.cleanup()

    def _read_address(self) -> str | None:
        found = re.search(r" at http://(\S+);", self._log.read_text(errors="replace"))
        return found[1] if found else None

    def _ask(self, path: str, body: object = None) -> Any:
        """After a long freeze the server takes its worker for lost, and refuses until it is back."""
        for _ in range(ATTEMPTS):
            if self._process.poll() is not None:
                break
            self._address = self._address or self._read_address()
            if self._address:
                connection = http.client.HTTPConnection(self._address)
                headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
                connection.request(
                    "POST" if body else "GET", path, json.dumps(body) if body else None, headers
                )
                response = connection.getresponse()
                reply = json.load(response)
                connection.close()
                if response.status == 200:
                    return reply
                if response.status != 503:
                    raise RuntimeError(reply["error"]["message"])
            time.sleep(0.5)
        raise RuntimeError(f"the model is not being served:\n{self._log.read_text(errors='replace')}")

    def model_hash(self) -> str:
        return str(self._ask("/cluster")["model_hash"])

    def generate(self, prompt: str, max_tokens: int) -> str:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0}
        choice = self._ask("/v1/chat/completions", body)["choices"][0]
        if choice["finish_reason"] == "length":
            raise RuntimeError(
                f"the answer was cut short; run the map again with more --max-tokens than {max_tokens}"
            )
        if not (choice["message"]["content"] or "").strip():
            raise RuntimeError("the model gave an empty answer")
        return str(choice["message"]["content"])

    def embed(self, text: str) -> list[float]:
        return list(self._ask("/v1/embeddings", {"input": text})["data"][0]["embedding"])
