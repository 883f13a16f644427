"""Serves a small model over two workers, kills one of them in mid-reply, and shows that the reply goes on."""

import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

MILLRACE = Path(__file__).resolve().parent.parent / "build" / "bin" / "millrace"
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
QUANTIZE = ("--quantize", "q8_0")
# A conversation is stored only once it has 512 tokens.
SYSTEM_PROMPT = "You are a miller, and you explain your trade to visitors in plain words. " * 45
QUESTIONS = ("In one sentence, what does a miller do?", "Step by step, how does a water mill work?")
PIECES_BEFORE_THE_KILL = 20

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def choose_model() -> tuple[str, dict[str, Any]]:
    for model in MODELS:
        print(f"Getting {model}", flush=True)
        done = subprocess.run([MILLRACE, "import", model, *QUANTIZE, "--json"], stdout=subprocess.PIPE)
        if done.returncode == 0:
            return model, json.loads(done.stdout)
    sys.exit("No model could be downloaded.")


class Cluster:
    """A coordinator and two workers. Each has a folder of its own, as if it were on its own machine."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.log = self.folder / "log"
        self.token = secrets.token_hex(16)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def run(self, name: str, *arguments: str) -> None:
        variables = os.environ | {"MILLRACE_TOKEN": self.token, "MILLRACE_HOME": str(self.folder / name)}
        with self.log.open("ab") as log:
            process = subprocess.Popen([str(MILLRACE), *arguments], env=variables, stderr=log)
        self.processes[name] = self.stack.enter_context(process)
        self.stack.callback(process.kill)

    def start(self, gguf: str, layers: int) -> None:
        nodes = [
            {"name": "desk", "layers": [0, layers // 2]},
            {"name": "attic", "layers": [layers // 2, layers]},
        ]
        plan = self.folder / "plan.json"
        plan.write_text(json.dumps({"version": 1, "nodes": nodes}))
        self.run(
            "coordinator", "serve", gguf, f"--plan={plan}", "--workers=0", "--port=0", "--cluster-port=0"
        )
        self.url, address = self.wait_for_addresses()
        threads = max(1, (os.cpu_count() or 2) // 4)
        for name in ("desk", "attic"):
            self.run(
                name,
                "worker",
                f"--name={name}",
                f"--join={address}",
                f"--model={gguf}",
                "--device=cpu",
                f"--threads={threads}",
            )

    def wait_for_addresses(self) -> tuple[str, str]:
        for _ in range(1200):
            if found := re.search(r" at (http\S+); cluster port (\S+)", self.log.read_text()):
                return found[1], found[2]
            if self.processes["coordinator"].poll() is not None:
                break
            time.sleep(0.1)
        raise OSError("the server did not start")

    def describe(self) -> dict[str, Any]:
        with direct.open(f"{self.url}/cluster", timeout=10) as response:
            return dict(json.load(response))

    def show_layout(self) -> None:
        serving = [node for node in self.describe()["nodes"] if node["state"] == "serving"]
        for node in sorted(serving, key=lambda node: node["layers"]):
            begin, end = node["layers"]
            print(f"{node['name']} holds layers {begin} to {end - 1} ({node['weight_bytes'] / 1e6:.0f} MB)")
        print(f"Kernels: {serving[0]['kernels']}")

    def ask(self, question: str, max_tokens: int) -> Iterator[str]:
        """Prints the question, and then prints and yields each piece of the reply as it comes."""
        print(f"\n> {question}\n", flush=True)
        messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{self.url}/v1/chat/completions", json.dumps(body).encode(), headers
        )
        with direct.open(request, timeout=120) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    print("\n")
                    return
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise OSError(chunk["error"]["message"])
                if piece := chunk["choices"][0]["delta"].get("content"):
                    print(piece, end="", flush=True)
                    yield piece
        raise OSError("the reply was cut off")


def show_a_kill(cluster: Cluster) -> None:
    arrivals = []
    for _ in cluster.ask(QUESTIONS[1], 160):
        arrivals.append(time.monotonic())
        if len(arrivals) == PIECES_BEFORE_THE_KILL:
            before = cluster.describe()["requests"]
            cluster.processes["attic"].kill()
            print(" [kill -9 attic]", end="", flush=True)
    after = cluster.describe()["requests"]
    if after["resumed"] == 0:
        raise OSError("the reply ended before the worker was killed")
    cluster.show_layout()
    restored, computed = (after[count] - before[count] for count in ("restored_tokens", "computed_tokens"))
    pause_s = max(later - earlier for earlier, later in pairwise(arrivals))
    print(
        f"The reply paused for {pause_s:.1f} s. "
        f"desk read {restored} tokens from its disk, and computed {computed} again."
    )


def main() -> None:
    model, imported = choose_model()
    print("Starting a coordinator and two workers", flush=True)
    with ExitStack() as stack:
        cluster = Cluster(stack)
        try:
            cluster.start(imported["path"], imported["layers"])
            arrivals = [time.monotonic() for _ in cluster.ask(QUESTIONS[0], 64)]
            cluster.show_layout()
            print(f"{(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.0f} tokens/s, one stream")
            time.sleep(2)  # While its user reads, each worker copies the other's part of the conversation.
            show_a_kill(cluster)
        except OSError as error:
            sys.exit(f"{cluster.log.read_text()}\nThe demo failed: {error}")
    print(f"\nTo keep it running: build/bin/millrace serve {model} {' '.join(QUANTIZE)}")


if __name__ == "__main__":
    main()
