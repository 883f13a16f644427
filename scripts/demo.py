"""Serves a small model over two local workers, streams one reply, and shows who held which layers."""

import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

MILLRACE = Path(__file__).resolve().parent.parent / "build" / "bin" / "millrace"
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
QUESTION = "In three sentences, how does a water mill work?"
QUANTIZE = ("--quantize", "q8_0")

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def choose_model() -> str:
    for model in MODELS:
        print(f"Getting {model}", flush=True)
        if subprocess.run([MILLRACE, "import", model, *QUANTIZE], stdout=subprocess.DEVNULL).returncode == 0:
            return model
    sys.exit("No model could be downloaded.")


def wait_for_url(server: subprocess.Popen[bytes], log: Path) -> str:
    for _ in range(1200):
        if found := re.search(r" at (http\S+);", log.read_text()):
            return found[1]
        if server.poll() is not None:
            break
        time.sleep(0.1)
    raise OSError("the server did not start")


def stream_reply(url: str, model: str) -> float:
    """Prints the reply as it comes, and returns its tokens a second."""
    body = {
        "model": model,
        "messages": [{"role": "user", "content": QUESTION}],
        "max_tokens": 128,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    arrivals: list[float] = []
    with direct.open(request, timeout=120) as response:
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line[6:])
            if "error" in chunk:
                raise OSError(chunk["error"]["message"])
            if not chunk["choices"]:
                return float(chunk["usage"]["completion_tokens"] - 1) / (arrivals[-1] - arrivals[0])
            arrivals.append(time.monotonic())
            print(chunk["choices"][0]["delta"].get("content") or "", end="", flush=True)
    raise OSError("the reply was cut off")


def show_cluster(url: str) -> None:
    with direct.open(f"{url}/cluster", timeout=10) as response:
        nodes: list[dict[str, Any]] = json.load(response)["nodes"]
    for node in sorted(nodes, key=lambda node: node["layers"]):
        begin, end = node["layers"]
        print(f"{node['name']} held layers {begin} to {end - 1} ({node['weight_bytes'] / 1e6:.0f} MB)")
    print(f"Kernels: {nodes[0]['kernels']}")


def main() -> None:
    model = choose_model()
    print("Starting a coordinator and two workers", flush=True)
    flags = ["--workers", "2", "--port", "0", "--cluster-port", "0", *QUANTIZE]
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen([MILLRACE, "serve", model, *flags], stderr=log)
        try:
            url = wait_for_url(server, Path(log.name))
            print(f"\n> {QUESTION}\n", flush=True)
            tokens_per_s = stream_reply(url, model)
            print("\n")
            show_cluster(url)
            print(f"{tokens_per_s:.0f} tokens/s, one stream")
            print(f"\nTo keep it running: build/bin/millrace serve {model} {' '.join(QUANTIZE)}")
        except OSError as error:
            sys.exit(f"{Path(log.name).read_text()}\nThe demo failed: {error}")
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
