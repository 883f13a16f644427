"""What every case shares: the settings, pinned cores, slow links and the load."""

import json
import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tests.serving.cluster import MILLRACE, Process, import_model

BUILD = MILLRACE.parent.parent
TOOLS = BUILD / "cmake" / "benchmarks" / "serving"
# With what the stops themselves cost, this is about 3 times slower.
SLOWED = [str(TOOLS / "throttle"), "2.5"]
CLOSE_CALL = 3  # Times the rounds, where a target is nearer than one round's noise.
ROUND_TRIP_S = 0.020
LINK_BYTES_PER_S = 125e6
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
T = TypeVar("T")


@dataclass
class Rig:
    """One case's settings, and everything it has started, which `stack` stops."""

    model: str
    llama_cpp: Path
    cores: list[int]
    repeats: int
    stack: ExitStack
    millrace: Path = MILLRACE

    @property
    def gguf(self) -> Path:
        return import_model(self.model, "q8_0")

    def pin(self, index: int) -> list[str]:
        return ["taskset", "-c", str(self.cores[index])]

    def folder(self) -> Path:
        return Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="millrace-bench-")))

    def start(self, *command: object) -> Process:
        log_path = self.folder() / "log"
        with log_path.open("wb") as log:
            process = Process(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log), log_path)
        self.stack.callback(process.kill)
        return process

    def interleave(self, sides: Mapping[str, Callable[[], T]], times: int = 1) -> dict[str, list[T]]:
        """Runs each side once a round, in an order that alternates, for `times` the usual rounds."""
        results: dict[str, list[T]] = {name: [] for name in sides}
        for repeat in range(times * self.repeats):
            for name in list(sides)[:: -1 if repeat % 2 else 1]:
                results[name].append(sides[name]())
        return results


class Link:
    """A relay in front of a port. It forwards at once until slow_down()."""

    def __init__(self, stack: ExitStack, port: int) -> None:
        command = [str(TOOLS / "relay"), str(port)]
        self.relay = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert self.relay.stdout
        self.address = f"127.0.0.1:{int(self.relay.stdout.readline())}"

    def slow_down(self, round_trip_s: float = ROUND_TRIP_S, bytes_per_s: float = LINK_BYTES_PER_S) -> "Link":
        assert self.relay.stdin
        self.relay.stdin.write(f"{round_trip_s / 2} {bytes_per_s}\n".encode())
        self.relay.stdin.flush()
        return self


@dataclass
class Run:
    """What `millrace bench` reported, with the CPU time of the client and of the server's front process."""

    summary: dict[str, Any]
    client_cpu_s: float
    front_cpu_s: float

    @property
    def rate(self) -> float:
        return float(self.summary["decode_tokens_per_s"])


@dataclass
class Server:
    url: str
    model: str
    front: Process
    warm: set[int] = field(default_factory=set)
    prepare: Callable[[], object] = lambda: None  # Puts its cache as a measurement needs it.

    def load(self, streams: int, waves: int = 2, prompt_tokens: int = 64, output_tokens: int = 64) -> Run:
        """`waves` greedy requests on each stream, with random prompts. Every token must arrive."""
        if streams not in self.warm:
            self.warm.add(streams)
            self.load(streams, 1, 2, 2)
        flags = {
            "url": self.url,
            "concurrency": streams,
            "requests": streams * waves,
            "prompt-tokens": prompt_tokens,
            "output-tokens": output_tokens,
            "timeout": "20min",
        }
        command = [str(MILLRACE), "bench", "--json", *(f"--{name}={value}" for name, value in flags.items())]
        before, front_before_s = os.times(), self.front.cpu_s()
        summary = json.loads(subprocess.check_output(command, env=os.environ | {"MILLRACE_LOG": "warning"}))
        after = os.times()
        counted = summary["prompt_tokens"], summary["output_tokens"]
        if counted != (streams * waves * prompt_tokens, streams * waves * output_tokens):
            raise RuntimeError(f"{self.url} miscounted its tokens: {summary}")
        client_s = after.children_user + after.children_system - before.children_user - before.children_system
        return Run(summary, client_s, self.front.cpu_s() - front_before_s)

    def stream(self, prompt: str | list[int], tokens: int) -> Iterator[tuple[float, str]]:
        """Each piece of a greedy reply, with the time it came."""
        body: dict[str, object] = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + "/v1/completions", json.dumps(body).encode(), headers)
        counted = None
        with DIRECT.open(request, timeout=600) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    counted = (event.get("usage") or {}).get("completion_tokens", counted)
                    if event.get("choices") and event["choices"][0]["text"]:
                        yield time.monotonic(), event["choices"][0]["text"]
        if counted != tokens:
            raise RuntimeError(f"{self.url} gave {counted} tokens, not {tokens}")
