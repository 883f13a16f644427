"""Streamed completions that run in the background while something is done to the cluster."""

import json
import threading
import time
from itertools import pairwise

from tests.serving.cluster import Cluster

TOPICS = ("rivers", "bread", "glaciers", "chess", "railways", "bees", "volcanoes", "clocks")


def prompts(count: int, sentences: int = 2) -> list[str]:
    """No two begin alike, so none can use another's KV."""
    return [
        f"Note {index}: "
        + f"A short history of {TOPICS[index % 8]} for the curious reader. " * sentences
        + "In"
        for index in range(count)
    ]


class Stream(threading.Thread):
    def __init__(self, cluster: Cluster, prompt: str | list[int], tokens: int, **parameters: object) -> None:
        super().__init__(daemon=True)
        self.cluster = cluster
        self.tokens = tokens
        streamed = {"stream": True, "ignore_eos": True, "stream_options": {"include_usage": True}}
        self.body = cluster.request(prompt, tokens) | streamed | parameters
        self.text = ""
        self.logprobs: list[float] = []  # Empty unless the request asks for them.
        self.error = "the stream ended without [DONE]"
        self.arrivals_s: list[float] = []
        self.start()

    def run(self) -> None:
        with self.cluster.open("/v1/completions", self.body) as response:
            if response.status != 200:
                self.error = f"{response.status}: {response.read().decode()}"
                return
            counted = None
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    exact = counted == self.tokens or not self.body["ignore_eos"]
                    self.error = "" if exact else f"{counted} tokens came instead of {self.tokens}"
                elif line.startswith(b"data: "):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        self.error = chunk["error"]["message"]
                        return
                    if chunk["choices"]:
                        self.text += chunk["choices"][0]["text"]
                        self.logprobs += (chunk["choices"][0].get("logprobs") or {}).get("token_logprobs", [])
                        self.arrivals_s.append(time.monotonic())
                    else:
                        counted = chunk["usage"]["completion_tokens"]

    def result(self) -> str:
        """Waits for the whole text. Raises if the stream failed."""
        self.join(180)
        if self.error:
            raise RuntimeError(self.error)
        return self.text

    def longest_pause_s(self, since_s: float) -> float:
        """The longest wait for a token after `since_s`, the first token included."""
        times = [since_s, *(arrival for arrival in self.arrivals_s if arrival > since_s)]
        return max((later - earlier for earlier, later in pairwise(times)), default=0)


def stream_all(cluster: Cluster, texts: list[str], tokens: int, **parameters: object) -> list[Stream]:
    return [Stream(cluster, prompt, tokens, **parameters) for prompt in texts]


def results(streams: list[Stream]) -> list[str]:
    return [stream.result() for stream in streams]
