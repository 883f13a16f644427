"""Loads of random tokens from a model's whole vocabulary, so that each chooses its own experts."""

import json
import random
import statistics
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from benchmarks.serving.models import Model
from benchmarks.serving.rig import DIRECT, Server

DEPTH = 8000
PROMPT_TOKENS = 512
LONG_PROMPT_TOKENS = 4000
SHORT_PROMPT_TOKENS = 2
REPLY_TOKENS = 32


def tokens(model: Model, count: int, source: random.Random | None = None) -> list[int]:
    """The first of the vocabulary are left out, since they are often special."""
    return (source or random.Random()).choices(range(300, model.vocabulary), k=count)


def post(server: Server, path: str, body: object) -> Any:
    request = urllib.request.Request(
        server.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with DIRECT.open(request, timeout=1200) as response:
        return json.load(response)


def complete(server: Server, prompt: list[int], reply_tokens: int) -> tuple[float, int]:
    """The seconds that a greedy reply takes, and how many of the prompt's tokens were not in a cache."""
    body = {
        "model": server.model,
        "prompt": prompt,
        "max_tokens": reply_tokens,
        "temperature": 0,
        "ignore_eos": True,
    }
    start_s = time.monotonic()
    usage = post(server, "/v1/completions", body)["usage"]
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), reply_tokens):
        raise RuntimeError(f"{server.url} miscounted its tokens: {usage}")
    return time.monotonic() - start_s, len(prompt) - usage["prompt_tokens_details"]["cached_tokens"]


def decode_rate(model: Model, streams: int, server: Server) -> float:
    reply_tokens = REPLY_TOKENS * (2 if streams == 1 else 1)
    start_s = time.monotonic()
    with ThreadPoolExecutor(streams) as pool:
        list(
            pool.map(
                lambda _: complete(server, tokens(model, SHORT_PROMPT_TOKENS), reply_tokens), range(streams)
            )
        )
    return streams * reply_tokens / (time.monotonic() - start_s)


def prompt_rate(model: Model, server: Server) -> float:
    seconds, computed = complete(server, tokens(model, PROMPT_TOKENS), 1)
    return computed / seconds


def history(model: Model) -> list[int]:
    return tokens(model, DEPTH, random.Random(0))


def deep_prompt_tokens(model: Model) -> int:
    return min(PROMPT_TOKENS, model.key("context_length") - DEPTH - REPLY_TOKENS)


def deep_prompt_rate(model: Model, server: Server) -> float:
    """The server must have the history in its cache."""
    seconds, computed = complete(server, history(model) + tokens(model, deep_prompt_tokens(model)), 1)
    if computed > deep_prompt_tokens(model) + 32:
        raise RuntimeError(f"{server.url} computed {computed} tokens of a prompt that it mostly had")
    return computed / seconds


def deep_decode_rate(model: Model, server: Server) -> float:
    """From the reply's first piece of text to its last."""
    times = [at_s for at_s, _ in server.stream(history(model) + tokens(model, 1), REPLY_TOKENS)]
    if len(times) < REPLY_TOKENS // 2:
        raise RuntimeError(f"{server.url} sent {REPLY_TOKENS} tokens in only {len(times)} pieces")
    return (REPLY_TOKENS - 1) / (times[-1] - times[0])


@dataclass
class Disturbance:
    first_token_s: float
    median_gap_s: float  # Before the prompt.
    p99_gap_s: float  # While it runs.


def prompt_beside_streams(model: Model, server: Server, streams: int = 4) -> Disturbance:
    done = threading.Event()

    def chatter() -> list[tuple[float, float]]:
        times = []
        for at_s, _ in server.stream(tokens(model, SHORT_PROMPT_TOKENS), LONG_PROMPT_TOKENS):
            times.append(at_s)
            if done.is_set():
                break
        return list(pairwise(times))

    with ThreadPoolExecutor(streams) as pool:
        running = [pool.submit(chatter) for _ in range(streams)]
        time.sleep(2)
        start_s = time.monotonic()
        try:
            seconds, _ = complete(server, tokens(model, LONG_PROMPT_TOKENS), 1)
        finally:
            done.set()
    gaps = [gap for stream in running for gap in stream.result()]
    during = [b - a for a, b in gaps if b > start_s and a < start_s + seconds]
    before = statistics.median(b - a for a, b in gaps if b < start_s)
    return Disturbance(seconds, before, statistics.quantiles(during, n=100, method="inclusive")[-1])
